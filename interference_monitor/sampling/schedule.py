"""Which updates are measured."""

import math
from typing import NamedTuple

import numpy as np

from interference_monitor.settings import MAX_ONE_IN
from interference_monitor.td import Normaliser

# This much of the share goes to all updates alike, since a small step can do harm too.
_EVEN_PART = 0.25
# Both are counted in measured updates.
_MEMORY, _DEBT_THAT_DAMPS = 30, 20


class Update(NamedTuple):
    """What held when a measured update began."""

    number: int
    timestep: int
    iteration: int
    one_in: int
    """How many updates this one stands for."""
    transitions: int
    """How many came before it."""
    gamma: float
    normaliser: Normaliser | None


class Odds:
    """Gives an update a chance that grows with the square of the step before it.

    The worst updates overshoot, carried by the momentum of a large step.
    """

    def __init__(self) -> None:
        self._usual, self._seen, self._debt = 0.0, 0, 0.0

    def one_in(self, share: float, step: float) -> int:
        """Over a run, the chances average `share`. A `step` of 0 or NaN says nothing."""
        chance, square = share, step * step
        if 0 < square < math.inf:
            if usual := self._usual:
                square = min(square, usual / share)
                chance *= _EVEN_PART + (1 - _EVEN_PART) * square / usual
            self._seen += 1
            self._usual += (square - usual) * max(1 / self._seen, share / _MEMORY)
        one_in = min(round(math.exp(self._debt / _DEBT_THAT_DAMPS) / chance) or 1, MAX_ONE_IN)
        self._debt += 1 / one_in - share
        return one_in


class Schedule:
    """Lays the chances end to end, and takes the update at a random place in each unit.

    That spreads the sample evenly, and unlike a fixed stride it cannot alias with target syncs.
    The rule at the seams is Deville's, which keeps each chance exact.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._filled, self._mark = 0.0, rng.random()

    def takes(self, one_in: int) -> bool:
        if one_in == 1:
            return True
        start = self._filled
        end = self._filled = start + 1 / one_in
        is_taken = start <= self._mark < end
        if end >= 1:
            spill = self._filled = end - 1
            if not is_taken and self._rng.random() * start < spill:
                is_taken, self._mark = True, -1.0
            else:
                self._mark = self._rng.uniform(spill, 1)
        return is_taken
