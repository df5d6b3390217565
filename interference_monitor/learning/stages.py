"""Algorithms 1 to 4 of "Measuring and Mitigating Interference in Reinforcement Learning".

Each rule makes one update and returns the errors, Q minus target, that it met. A staged rule
works on the head in closed form where the network offers its trunk, and through autograd elsewhere.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn import functional

from interference_monitor.learning.inner_steps import meta_gradient
from interference_monitor.learning.trainer import Minibatch, Trainer
from interference_monitor.settings import whole_number


class UpdateRule(Protocol):
    @property
    def minibatches(self) -> int:
        """How many an update takes."""

    def __call__(self, trainer: Trainer) -> torch.Tensor: ...


@dataclass(frozen=True)
class Joint:
    """One gradient step on the whole network."""

    minibatches = 1

    def __call__(self, trainer: Trainer) -> torch.Tensor:
        errors = _backward(trainer, trainer.sample(1))
        trainer.step()
        return errors


@dataclass(frozen=True)
class ORL:
    """A step on the trunk, then one on the head with the new features, from the same minibatch."""

    minibatches = 1

    def __call__(self, trainer: Trainer) -> torch.Tensor:
        batch = trainer.sample(1)
        if moving := _trunk_parameters(trainer):
            targets = batch.targets(trainer.network)
            trainer.clear_gradients()
            if trainer.network.trunk is None:
                self._backward_by_autograd(trainer, batch, targets, moving)
            else:
                features, backward = _through_trunk(trainer, batch.observations, moving)
                weight, bias = _head_weights(trainer)
                q = functional.linear(features, weight, bias)
                gradient, _ = trainer.gradient(q, batch.actions, targets)
                backward(self.regularise(gradient @ weight, features))
            _step_if_reached(trainer, moving)
        return _step_head(trainer, batch)

    def _backward_by_autograd(
        self, trainer: Trainer, batch: Minibatch, targets: torch.Tensor, moving: list[nn.Parameter]
    ) -> None:
        seen: list[torch.Tensor] = []
        with _head(trainer).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            q, features = trainer.network(batch.observations), seen[-1]
        if features.requires_grad:
            gradient, _ = trainer.gradient(q, batch.actions, targets)
            penalty = self.regularise(torch.zeros_like(features), features.detach())
            torch.autograd.backward([q, features], [gradient, penalty], inputs=moving)

    def regularise(self, gradient: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """The gradient at the features, with that of any penalty added."""
        return gradient


@dataclass(frozen=True)
class SRNN(ORL):
    """ORL with a penalty on each feature whose mean activation m is above `sparsity` β.

    The penalty is a KL divergence: log(m/β) + β/m − 1 for ReLU units, which is that of two
    exponential distributions, and that of two Bernoulli distributions for sigmoid units.
    """

    sparsity: float = 0.1
    penalty_weight: float = 0.01
    sigmoid: bool = False

    def __post_init__(self) -> None:
        _check_range("sparsity", self.sparsity, 1 if self.sigmoid else math.inf)
        _check_range("penalty_weight", self.penalty_weight, math.inf)

    def regularise(self, gradient: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """Adds the penalty's derivative, in closed form."""
        # The slope is zero at `sparsity`, so the clamp also guards against a dead unit's m = 0.
        means = features.mean(dim=0).clamp(self.sparsity, 1 - 1e-6 if self.sigmoid else None)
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

    def __call__(self, trainer: Trainer) -> torch.Tensor:
        batches = trainer.sample(self.minibatches)
        last = batches.part(slice(-len(batches.actions) // self.minibatches, None))
        if moving := _trunk_parameters(trainer):
            trainer.clear_gradients()
            if trainer.network.trunk is None:
                q, targets = self._adapted_by_autograd(trainer, batches)
                if q.requires_grad:
                    q.backward(trainer.gradient(q, last.actions, targets)[0], inputs=moving)
            else:
                # The trunk stands still meanwhile, so one pass gives every minibatch's features.
                features, backward = _through_trunk(trainer, batches.observations, moving)
                if (bootstrap := batches.bootstrap) is not None:
                    following = _features(trainer, bootstrap.observations)
                    bootstrap = bootstrap._replace(observations=following)
                at_head = batches._replace(observations=features, bootstrap=bootstrap)
                head = _head_weights(trainer)
                backward(meta_gradient(trainer, at_head, head, self.inner_steps, self.inner_rate))
            _step_if_reached(trainer, moving)
        return _step_head(trainer, last)

    def _adapted_by_autograd(
        self, trainer: Trainer, batches: Minibatch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Q and targets on the last minibatch, after SGD on the others."""
        module, of_head = trainer.network.module, set(_head(trainer).parameters())
        named = module.named_parameters()
        head = {name: p.detach().requires_grad_() for name, p in named if p in of_head}
        values = partial(torch.func.functional_call, module, head)
        *inner, outer = batches.split(self.minibatches)
        for batch in inner:
            targets = batch.targets(values)
            chosen = values(batch.observations).gather(1, batch.actions)
            slopes = trainer.slope(chosen - targets) / len(chosen)
            gradients = torch.autograd.grad(chosen, [*head.values()], slopes, create_graph=True)
            for name, gradient in zip(head, gradients, strict=True):
                head[name] = head[name] - self.inner_rate * gradient
        targets = outer.targets(values)
        return values(outer.observations), targets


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

    def __call__(self, trainer: Trainer) -> torch.Tensor:
        weights = [p.detach() for p in trainer.network.parameters]
        start = [tensor.clone() for tensor in weights]
        rate = self.rate_scale * trainer.optimizer.param_groups[0]["lr"]
        for batch in trainer.sample(self.inner_steps).split(self.inner_steps):
            errors = _backward(trainer, batch)
            trainer.finish_gradients()
            moving = [p for p in trainer.network.parameters if p.grad is not None]
            with torch.no_grad():
                torch._foreach_add_(moving, [p.grad for p in moving], alpha=-rate)  # type: ignore[arg-type,misc]
        torch._foreach_lerp_(weights, start, 1 - self.meta_rate)
        return errors


def _backward(trainer: Trainer, batch: Minibatch) -> torch.Tensor:
    network = trainer.network
    targets = batch.targets(network)
    trainer.clear_gradients()
    if network.by_hand is not None and isinstance(batch.observations, torch.Tensor):
        with torch.no_grad():
            forward = network.by_hand.forward(batch.observations)
            q = network.by_hand.outputs(forward)
            gradient, errors = trainer.gradient(q, batch.actions, targets)
            network.by_hand.backward(forward, gradient)
        return errors
    q = network(batch.observations)
    gradient, errors = trainer.gradient(q, batch.actions, targets)
    q.backward(gradient)
    return errors


def _step_head(trainer: Trainer, batch: Minibatch) -> torch.Tensor:
    network, head = trainer.network, _head(trainer)
    moving = [parameter for parameter in head.parameters() if parameter.requires_grad]
    targets = batch.targets(network)
    trainer.clear_gradients()
    if network.trunk is None or len(moving) < 2:
        q = network(batch.observations)
        gradient, errors = trainer.gradient(q, batch.actions, targets)
        if not moving:
            return errors
        q.backward(gradient, inputs=moving)
    else:
        features = _features(trainer, batch.observations)
        q = functional.linear(features, *_head_weights(trainer))
        gradient, errors = trainer.gradient(q, batch.actions, targets)
        head.weight.grad, head.bias.grad = gradient.T @ features, gradient.sum(dim=0)
    trainer.step()
    return errors


def _step_if_reached(trainer: Trainer, moving: list[nn.Parameter]) -> None:
    """A parameter may be trainable and yet have no part in the features."""
    if any(parameter.grad is not None for parameter in moving):
        trainer.step()


def _features(trainer: Trainer, observations: Any) -> torch.Tensor:
    """The head's input, with no gradient. The network must offer its trunk."""
    trunk, by_hand = trainer.network.trunk, trainer.network.by_hand
    assert trunk is not None
    with torch.no_grad():
        return trunk(observations) if by_hand is None else by_hand.forward(observations).inputs[-1]


def _through_trunk(
    trainer: Trainer, observations: Any, moving: list[nn.Parameter]
) -> tuple[torch.Tensor, Callable[[torch.Tensor], None]]:
    """As `_features`, with a function that takes a gradient at them back to `moving`."""
    trunk, by_hand = trainer.network.trunk, trainer.network.by_hand
    assert trunk is not None
    if by_hand is None:
        features = trunk(observations)
        if not features.requires_grad:
            return features, lambda _: None
        return features.detach(), partial(features.backward, inputs=moving)
    with torch.no_grad():
        forward = by_hand.forward(observations)

    def backward(gradient: torch.Tensor) -> None:
        with torch.no_grad():
            by_hand.backward_from_features(forward, gradient)

    return forward.inputs[-1], backward


def _head_weights(trainer: Trainer) -> tuple[torch.Tensor, torch.Tensor]:
    head = _head(trainer)
    return head.weight.detach(), head.bias.detach()


def _head(trainer: Trainer) -> nn.Linear:
    if trainer.network.head is None:
        raise ValueError(
            "This update rule trains the last layer apart, so it needs a network that ends in a "
            "plain linear layer and is not compiled as a whole. Use `MlpPolicy` or "
            "`OnlineAwarePolicy` with this network."
        )
    return trainer.network.head


def _trunk_parameters(trainer: Trainer) -> list[nn.Parameter]:
    """Those before the head that are not frozen."""
    of_head = set(_head(trainer).parameters())
    return [p for p in trainer.network.parameters if p.requires_grad and p not in of_head]


def _check_range(option: str, value: float, limit: float) -> None:
    if not (isinstance(value, int | float) and 0 < value < limit):
        span = "above 0" if limit == math.inf else f"between 0 and {limit:g}"
        raise ValueError(f"`{option}` must be a number {span}, but is {value!r}.")
