"""What an update rule works with. It never learns which algorithm set the targets."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from interference_monitor.learning import shortcuts
from interference_monitor.td import Inputs
from interference_monitor.transitions import map_observations

Head = Callable[[torch.Tensor], torch.Tensor]
ALL_ROWS = slice(None)


class Bootstrap(NamedTuple):
    """The part of a target that comes from the moving network, at fixed next actions."""

    observations: Inputs
    actions: torch.Tensor
    discounts: torch.Tensor


class Minibatch(NamedTuple):
    """Columns have the shape (rows, 1). `returns` includes any value from a frozen network."""

    observations: Inputs
    actions: torch.Tensor
    returns: torch.Tensor
    bootstrap: Bootstrap | None = None

    def rows(self, rows: slice | torch.Tensor) -> "Minibatch":
        def cut(columns: Iterable[Any]) -> list[Any]:
            return [map_observations(itemgetter(rows), column) for column in columns]

        observations, actions, returns = cut(self[:3])
        bootstrap = None if self.bootstrap is None else Bootstrap(*cut(self.bootstrap))
        return Minibatch(observations, actions, returns, bootstrap)


@dataclass
class Problem:
    """A Q-network as `head(trunk(observations))`, its data, its loss and its optimizer.

    The loss is the mean of ½δ², or Huber's. Targets never pass gradients on.
    """

    trunk: Callable[[Inputs], torch.Tensor]
    head: nn.Linear | None
    """None if `trunk` is the whole network. Only the joint rule works then."""
    parameters: list[nn.Parameter]
    optimizer: torch.optim.Optimizer
    sample: Callable[[int], Minibatch]
    """Gives that many fresh minibatches, one after the other in the same tensors."""
    huber: bool = False
    max_grad_norm: float = math.inf
    plain: shortcuts.ReluNetwork | None = None
    """The same network, if it is that simple."""
    gradient_hooks: Iterable[Callable[[], object]] = ()
    """Called before each step. They may add to the gradients."""

    def q(self, features: torch.Tensor) -> torch.Tensor:
        head = self.head
        return features if head is None else functional.linear(features, head.weight, head.bias)

    def target_rule(self, batch: Minibatch) -> Callable[[Head, slice], torch.Tensor]:
        """Targets of some rows under a given head, with the trunk as it is now."""
        bootstrap = batch.bootstrap
        if bootstrap is None:
            return lambda _, rows: batch.returns if rows is ALL_ROWS else batch.returns[rows]
        with torch.no_grad():
            features = self.trunk(bootstrap.observations)

        def targets(head: Head, rows: slice) -> torch.Tensor:
            with torch.no_grad():
                values = head(features[rows]).gather(1, bootstrap.actions[rows])
                return batch.returns[rows].addcmul(bootstrap.discounts[rows], values)

        return targets

    def slope(self, errors: torch.Tensor) -> torch.Tensor:
        """The derivative of the loss of each Q minus its target."""
        return errors.clamp(-1, 1) if self.huber else errors

    def gradient(
        self, q: torch.Tensor, actions: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss's gradient at `q`, in closed form, and the errors that it came from."""
        q = q.detach()
        errors = q.gather(1, actions).sub_(targets)
        return torch.zeros_like(q).scatter_(1, actions, self.slope(errors) / len(q)), errors

    def loss(self, errors: torch.Tensor) -> float:
        values = errors.numpy(force=True).ravel()
        slopes = values.clip(-1, 1) if self.huber else values
        with np.errstate(all="ignore"):
            return float(slopes @ (values - slopes / 2)) / len(values)

    def clear_gradients(self) -> None:
        """To None: the optimizer then leaves an idle block and its moments alone."""
        for parameter in self.parameters:
            parameter.grad = None

    def finish_gradients(self) -> None:
        """Clip as `clip_grad_norm_`, without its sorting by device and type. Then run the hooks."""
        if self.max_grad_norm < math.inf:
            gradients = [p.grad for p in self.parameters if p.grad is not None]
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            if not norm.is_cpu or norm.item() > self.max_grad_norm:
                torch._foreach_mul_(gradients, (self.max_grad_norm / (norm + 1e-6)).clamp(max=1))
        for hook in self.gradient_hooks:
            hook()

    def step(self) -> None:
        self.finish_gradients()
        shortcuts.step(self.optimizer)
