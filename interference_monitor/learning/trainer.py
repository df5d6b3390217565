"""What an update rule works with. It never learns which algorithm set the targets."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import nn

from interference_monitor.learning import shortcuts
from interference_monitor.td import Inputs
from interference_monitor.transitions import map_observations

Values = Callable[[Any], torch.Tensor]


class Bootstrap(NamedTuple):
    """The part of a target that comes from the moving network, at fixed next actions."""

    observations: Inputs
    actions: torch.Tensor
    discounts: torch.Tensor


class Minibatch(NamedTuple):
    """Columns have the shape (n, 1). `returns` includes any value from a frozen network."""

    observations: Inputs
    actions: torch.Tensor
    returns: torch.Tensor
    bootstrap: Bootstrap | None = None
    value_range: tuple[float, float] | None = None
    """The bootstrap's values are clipped to it."""

    def part(self, indices: slice | torch.Tensor) -> Minibatch:
        def cut(columns: Iterable[Any]) -> list[Any]:
            return [map_observations(itemgetter(indices), column) for column in columns]

        observations, actions, returns = cut(self[:3])
        bootstrap = None if self.bootstrap is None else Bootstrap(*cut(self.bootstrap))
        return Minibatch(observations, actions, returns, bootstrap, self.value_range)

    def split(self, count: int) -> list[Minibatch]:
        """That many minibatches of equal size."""

        def cut(column: Any) -> Any:
            if isinstance(column, dict):
                parts = zip(*map(cut, column.values()), strict=True)
                return [dict(zip(column, part, strict=True)) for part in parts]
            return column.chunk(count)  # whose backward pass is one join, unlike that of slices

        columns = list(map(cut, self[:3]))
        if self.bootstrap is not None:
            columns.append(map(Bootstrap, *map(cut, self.bootstrap)))
        return list(map(partial(Minibatch, value_range=self.value_range), *columns))

    def targets(self, values: Values) -> torch.Tensor:
        """The TD targets, where `values` gives the moving network's Q. They pass no gradient."""
        if self.bootstrap is None:
            return self.returns
        observations, actions, discounts = self.bootstrap
        with torch.no_grad():
            following = self.clipped(values(observations).gather(1, actions))
            return self.returns.addcmul(discounts, following)

    def clipped(self, values: torch.Tensor) -> torch.Tensor:
        return values if self.value_range is None else values.clamp(*self.value_range)


class Network(Protocol):
    """A Q-network, and the shortcuts through it that skip nothing at present."""

    module: nn.Module
    parameters: list[nn.Parameter]
    head: nn.Linear | None
    """The last layer. Without one, only rules that move the whole network work."""
    trunk: Values | None
    """Gives the head's input. None if the network must be called whole, as one with hooks must."""
    by_hand: shortcuts.Perceptron | None
    """The same network, if it is simple enough to do without autograd."""

    def __call__(self, observations: Inputs) -> torch.Tensor: ...


@dataclass
class Trainer:
    """A Q-network with its data, its loss and its optimizer. The loss is ½δ² or Huber's."""

    network: Network
    optimizer: torch.optim.Optimizer
    sample: Callable[[int], Minibatch]
    """Gives that many fresh minibatches, one after the other in the same tensors."""
    huber: bool = False
    max_grad_norm: float = math.inf
    gradient_hooks: Iterable[Callable[[], object]] = ()
    """Called before each step. They may add to the gradients."""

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
        if not self.huber:
            length: float = torch.linalg.vector_norm(errors.detach()).item()
            return length * length / (2 * len(errors))
        values = errors.numpy(force=True).ravel()
        slopes = values.clip(-1, 1)
        with np.errstate(all="ignore"):
            return float(slopes @ (values - slopes / 2)) / len(values)

    def clear_gradients(self) -> None:
        """To None: the optimizer then leaves an idle block and its moments alone."""
        shortcuts.zero_grad(self.optimizer)
        for parameter in self.network.parameters:  # The optimizer may hold only some of them.
            parameter.grad = None

    def finish_gradients(self) -> None:
        """Clip, then run the hooks."""
        shortcuts.clip_gradients(self.network.parameters, self.max_grad_norm)
        for hook in self.gradient_hooks:
            hook()

    def step(self) -> None:
        self.finish_gradients()
        shortcuts.step(self.optimizer)
