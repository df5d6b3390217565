"""A penalty on changing the policy at past states, which the present rollout says nothing about.

Each remembered state has an anchor: a running average of what the policy did there. The penalty
is the KL divergence from the anchor to the policy, so it needs no second network.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from interference_monitor.transitions import map_observations

_WEIGHT = 0.4
_STATES_PER_STEP = 32
_CAPACITY = 1_024
_ANCHOR_RATE = 0.5
_SOFTENING = 0.025


class Family(Protocol):
    """A kind of action distribution, described by its mean. Tensors have one row per state."""

    def mean(self, outputs: torch.Tensor) -> torch.Tensor: ...

    def softened(self, means: torch.Tensor) -> torch.Tensor:
        """A little nearer to where the policy still explores, so that it never gets stuck."""


@dataclass(frozen=True)
class Choices:
    """Logits of independent choices, each among as many actions as `sizes` says."""

    sizes: Sequence[int]

    def mean(self, outputs: torch.Tensor) -> torch.Tensor:
        if len(self.sizes) == 1:
            return outputs.softmax(dim=1)
        return torch.cat([part.softmax(dim=1) for part in outputs.split(self.sizes, dim=1)], dim=1)

    def softened(self, means: torch.Tensor) -> torch.Tensor:
        if len(self.sizes) == 1:
            return means.mul(1 - _SOFTENING).add_(_SOFTENING / self.sizes[0])
        uniform = [1 / size for size in self.sizes for _ in range(size)]
        return means.lerp(means.new_tensor(uniform), _SOFTENING)


@dataclass(frozen=True)
class Switches:
    """A logit for each binary action."""

    def mean(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs.sigmoid()

    def softened(self, means: torch.Tensor) -> torch.Tensor:
        return means + _SOFTENING * (0.5 - means)


@dataclass(frozen=True)
class Gaussians:
    """The means of actions that are clipped to the range from `low` to `high`."""

    low: torch.Tensor
    high: torch.Tensor

    def mean(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs

    def softened(self, means: torch.Tensor) -> torch.Tensor:
        return means.lerp(means.clamp(self.low, self.high), _SOFTENING)


class Outputs(NamedTuple):
    """A policy's, at some states."""

    values: torch.Tensor
    variances: torch.Tensor | None
    """Of Gaussians."""
    backward: Callable[[torch.Tensor], object]
    """Adds to the parameters' gradients, given the gradient at `values`."""


class Hold:
    """A uniform sample of all past states, and their anchors."""

    def __init__(self, family: Family, rng: np.random.Generator) -> None:
        self._family, self._rng = family, rng
        self._seen = 0
        self._states: Any = None
        self._anchors: torch.Tensor | None = None
        self._is_new = np.ones(_CAPACITY, dtype=bool)

    def remember(self, states: Any, count: int) -> None:
        """Offer `count` states, as an array or a dict of arrays (Vitter's Algorithm R)."""
        if self._states is None:
            self._states = map_observations(
                lambda part: np.zeros((_CAPACITY, *part.shape[1:]), part.dtype), states
            )
        arrivals = np.arange(self._seen, self._seen + count)
        drawn = (self._rng.random(count) * (arrivals + 1)).astype(np.int64)
        slots = np.where(arrivals < _CAPACITY, arrivals, drawn)
        kept = np.flatnonzero(slots < _CAPACITY)
        slots = slots[kept]
        map_observations(lambda old, new: old.__setitem__(slots, new[kept]), self._states, states)
        self._is_new[slots] = True
        self._seen += count

    def add_gradient(self, forward: Callable[[Any], Outputs | None], advantage_size: float) -> None:
        """Add the gradient of the mean KL on a few states, and move their anchors.

        At the outputs that gradient is the policy's mean minus the anchor, over any variance.

        :param forward: gives None for a frozen actor.
        :param advantage_size: the root mean square of the advantages in the policy's loss.
        """
        held = min(self._seen, _CAPACITY)
        slots = self._rng.choice(held, min(held, _STATES_PER_STEP), replace=False)
        outputs = forward(map_observations(itemgetter(slots), self._states))
        if outputs is None:
            return
        means, variances = self._family.mean(outputs.values), outputs.variances
        if self._anchors is None:
            self._anchors = means.new_zeros((_CAPACITY, means.shape[1]))
        rows = torch.as_tensor(slots, device=means.device)
        anchors, is_new = self._anchors.index_select(0, rows), self._is_new[slots, None]
        if is_new.any():
            anchors = torch.where(torch.as_tensor(is_new, device=means.device), means, anchors)
            self._is_new[slots] = False
        self._anchors.index_copy_(0, rows, anchors.lerp(means, _ANCHOR_RATE))
        weight = _WEIGHT * advantage_size / len(slots)
        slopes = (means - self._family.softened(anchors)).mul_(weight)
        outputs.backward(slopes if variances is None else slopes / variances)
