"""Algorithms 1 to 4 of "Measuring and Mitigating Interference in Reinforcement Learning".

Each rule makes one update and returns the errors, Q minus target, that it met.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import nn
from torch.nn import functional

from interference_monitor.learning.problem import ALL_ROWS, Minibatch, Problem
from interference_monitor.settings import whole_number


class UpdateRule(Protocol):
    @property
    def minibatches(self) -> int:
        """How many an update takes."""

    def __call__(self, problem: Problem) -> torch.Tensor: ...


@dataclass(frozen=True)
class Joint:
    """One gradient step on the whole network."""

    minibatches = 1

    def __call__(self, problem: Problem) -> torch.Tensor:
        errors = _backward(problem, problem.sample(1))
        problem.step()
        return errors


@dataclass(frozen=True)
class ORL:
    """A step on the trunk, then one on the head with the new features, from the same minibatch."""

    minibatches = 1

    def __call__(self, problem: Problem) -> torch.Tensor:
        batch, (weight, bias) = problem.sample(1), _head_weights(problem)
        features = problem.trunk(batch.observations)
        if features.requires_grad:
            q = functional.linear(features.detach(), weight, bias)
            targets = problem.target_rule(batch)(problem.q, ALL_ROWS)
            gradient, _ = problem.gradient(q, batch.actions, targets)
            problem.clear_gradients()
            features.backward(self.regularise(gradient @ weight, features.detach()))
            problem.step()
        return _step_head(problem, batch)

    def regularise(self, gradient: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """The gradient at the features, with that of any penalty added."""
        return gradient


@dataclass(frozen=True)
class SRNN(ORL):
    """ORL with a penalty on each feature whose mean activation is above `sparsity`."""

    sparsity: float = 0.1
    penalty_weight: float = 0.01
    sigmoid: bool = False

    def __post_init__(self) -> None:
        _check_range("sparsity", self.sparsity, 1 if self.sigmoid else math.inf)
        _check_range("penalty_weight", self.penalty_weight, math.inf)

    def regularise(self, gradient: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """The derivative of `sparsity_penalty`, in closed form."""
        means = _above(features.mean(dim=0), self.sparsity, self.sigmoid)
        slopes = (means - self.sparsity) / (means * (1 - means if self.sigmoid else means))
        return gradient.add_(slopes, alpha=self.penalty_weight / len(features))


@dataclass(frozen=True)
class OML:
    """Moves the trunk so that `inner_steps` of SGD on the head would end well, then the head."""

    inner_steps: int = 10
    inner_rate: float = 1e-3

    def __post_init__(self) -> None:
        object.__setattr__(self, "inner_steps", whole_number("inner_steps", self.inner_steps, 1))
        _check_range("inner_rate", self.inner_rate, math.inf)

    @property
    def minibatches(self) -> int:
        return self.inner_steps + 1

    def __call__(self, problem: Problem) -> torch.Tensor:
        batches = problem.sample(self.minibatches)
        size = len(batches.actions) // self.minibatches
        last = slice(-size, None)
        problem.clear_gradients()
        q, targets = self.adapted_values(problem, batches)
        if q.requires_grad:
            q.backward(problem.gradient(q, batches.actions[last], targets)[0])
            problem.step()
        return _step_head(problem, batches.rows(last))

    def adapted_values(
        self, problem: Problem, batches: Minibatch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Q and targets on the last minibatch, after SGD on the others, as a function of the trunk.

        The trunk stands still meanwhile, so one pass gives the features of every minibatch.
        """
        weight, bias = _head_weights(problem)
        size = len(batches.actions) // self.minibatches
        targets_under = problem.target_rule(batches)
        steps = functional.one_hot(batches.actions[:, 0], len(weight)) * (-self.inner_rate / size)
        *inner, outer = problem.trunk(batches.observations).split(size)
        for index, features in enumerate(inner):
            rows = slice(index * size, (index + 1) * size)
            head = partial(functional.linear, weight=weight, bias=bias)
            descent = problem.slope(head(features) - targets_under(head, rows)) * steps[rows]
            weight, bias = weight.addmm(descent.T, features), bias + descent.sum(dim=0)
        head = partial(functional.linear, weight=weight, bias=bias)
        return head(outer), targets_under(head, slice(-size, None))


@dataclass(frozen=True)
class OnlineAware:
    """Reptile: `inner_steps` of SGD on the whole network, then `meta_rate` of the way there.

    SGD's rate is `rate_scale` times the optimizer's, so it follows a schedule.
    """

    inner_steps: int = 5
    rate_scale: float = 3.0
    meta_rate: float = 0.1

    def __post_init__(self) -> None:
        object.__setattr__(self, "inner_steps", whole_number("inner_steps", self.inner_steps, 1))
        _check_range("rate_scale", self.rate_scale, math.inf)
        _check_range("meta_rate", self.meta_rate, math.nextafter(1, 2))

    @property
    def minibatches(self) -> int:
        return self.inner_steps

    def __call__(self, problem: Problem) -> torch.Tensor:
        weights = [p.detach() for p in problem.parameters]
        start = [tensor.clone() for tensor in weights]
        rate = self.rate_scale * problem.optimizer.param_groups[0]["lr"]
        batches = problem.sample(self.inner_steps)
        size = len(batches.actions) // self.inner_steps
        for first in range(0, len(batches.actions), size):
            errors = _backward(problem, batches.rows(slice(first, first + size)))
            problem.finish_gradients()
            moving = [p for p in problem.parameters if p.grad is not None]
            with torch.no_grad():
                torch._foreach_add_(moving, [p.grad for p in moving], alpha=-rate)  # type: ignore[arg-type,misc]
        torch._foreach_lerp_(weights, start, 1 - self.meta_rate)
        return errors


def sparsity_penalty(
    features: torch.Tensor, sparsity: float, sigmoid: bool = False
) -> torch.Tensor:
    """Σ over units of the KL divergence of `sparsity` β from their mean activation m, where m > β.

    Exponential for ReLU units, log(m/β) + β/m - 1, and Bernoulli for sigmoid ones.

    >>> round(sparsity_penalty(torch.tensor([[0.0, 0.1, 0.2]]), 0.1).item(), 4)
    0.1931
    """
    means = _above(features.mean(dim=0), sparsity, sigmoid)
    if sigmoid:
        off = (1 - sparsity) * torch.log((1 - sparsity) / (1 - means))
        return (sparsity * torch.log(sparsity / means) + off).sum()
    return (torch.log(means / sparsity) + sparsity / means - 1).sum()


def _above(means: torch.Tensor, sparsity: float, sigmoid: bool) -> torch.Tensor:
    """The penalty and its slope are zero at `sparsity`, so this also guards against m = 0."""
    return means.clamp(sparsity, 1 - 1e-6 if sigmoid else None)


def _backward(problem: Problem, batch: Minibatch) -> torch.Tensor:
    targets = problem.target_rule(batch)(problem.q, ALL_ROWS)
    if problem.plain is not None and isinstance(batch.observations, torch.Tensor):
        with torch.no_grad():
            values = problem.plain.forward(batch.observations.float())
            gradient, errors = problem.gradient(values[-1], batch.actions, targets)
            problem.plain.backward(values, gradient)
        return errors
    q = problem.q(problem.trunk(batch.observations))
    gradient, errors = problem.gradient(q, batch.actions, targets)
    problem.clear_gradients()
    q.backward(gradient)
    return errors


def _step_head(problem: Problem, batch: Minibatch) -> torch.Tensor:
    head = _head(problem)
    with torch.no_grad():
        features = problem.trunk(batch.observations)
        targets = problem.target_rule(batch)(problem.q, ALL_ROWS)
        gradient, errors = problem.gradient(problem.q(features), batch.actions, targets)
    if head.weight.requires_grad:
        problem.clear_gradients()
        head.weight.grad, head.bias.grad = gradient.T @ features, gradient.sum(dim=0)
        problem.step()
    return errors


def _head(problem: Problem) -> nn.Linear:
    if problem.head is None:
        raise ValueError("This update rule needs a network that ends in a plain linear layer.")
    return problem.head


def _head_weights(problem: Problem) -> tuple[torch.Tensor, torch.Tensor]:
    head = _head(problem)
    return head.weight.detach(), head.bias.detach()


def _check_range(option: str, value: float, limit: float) -> None:
    if not (isinstance(value, int | float) and 0 < value < limit):
        span = "above 0" if limit == math.inf else f"between 0 and {limit:g}"
        raise ValueError(f"`{option}` must be a number {span}, but is {value!r}.")
