"""A running average of a network's weights, which is free of their jitter from step to step."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn


class WeightAverage:
    """Keeps `average`, a module built like `live`, at the mean of `live`'s recent weights.

    The n-th update moves it `1 / (share × n)` of the way, so it reaches back about `share` of
    the training so far. That needs no knowledge of the run's length, and lags little early on,
    when the agent improves fastest. Buffers, such as batch norm's statistics, are averaged too.

    >>> live, average = nn.Linear(1, 1), nn.Linear(1, 1)
    >>> follower = WeightAverage(live, average, share=1.0)
    >>> for count, bias in enumerate([1.0, 2.0, 6.0], start=1):
    ...     _ = nn.init.constant_(live.bias, bias)
    ...     follower.update(count)
    >>> average.bias.item()
    3.0
    """

    def __init__(self, live: nn.Module, average: nn.Module, share: float) -> None:
        self._share = share
        self._sources, self._means = _tensors(live), _tensors(average)
        self._at_rest: list[torch.Tensor] | None = None

    @torch.no_grad()
    def update(self, count: int) -> None:
        """Take in the present weights as the `count`-th, counted from 1."""
        self._at_rest = None
        weight = 1 / (self._share * count)
        if weight >= 1:
            torch._foreach_copy_(self._means, self._sources)
        else:
            torch._foreach_lerp_(self._means, self._sources, weight)

    @property
    def is_at_rest(self) -> bool:
        return self._at_rest is not None

    def rest(self) -> None:
        """Training has stopped. Any change of the live weights from now on is an edit."""
        self._at_rest = [tensor.detach().clone() for tensor in self._sources]

    def is_stale(self, live: nn.Module) -> bool:
        """Whether somebody has edited the live weights at rest, or replaced some at any time."""
        present = _tensors(live)
        if list(map(id, present)) != list(map(id, self._sources)):
            return True
        pairs = zip(present, self._at_rest or (), strict=False)
        return not all(now.device == then.device and now.equal(then) for now, then in pairs)


def resting_copy(module: nn.Module, acting: nn.Module, shallow: Iterable[object] = ()) -> Any:
    """A copy of `module` that is never trained, with weights of its own only in `acting`.

    :param shallow: objects inside `module` that hold results of its last pass, which `deepcopy`
        would refuse.
    """
    own = {id(tensor) for tensor in (*acting.parameters(), *acting.buffers())}
    memo: dict[int, Any] = {id(each): copy.copy(each) for each in shallow}
    memo |= {id(p): p for p in module.parameters() if id(p) not in own}
    for part in module.modules():
        for value in vars(part).values():
            if isinstance(value, torch.optim.Optimizer):
                memo[id(value)] = None
            elif isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(module, memo).eval()


def _tensors(module: nn.Module) -> list[torch.Tensor]:
    return [t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()]
