"""Which updates are measured."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from interference_monitor.settings import MAX_ONE_IN
from interference_monitor.td import Normaliser

# This much of the share goes to all updates alike, since a small step can do harm too.
_EVEN_PART = 0.25
# Both are counted in measured updates.
_MEMORY, _DEBT_THAT_DAMPS = 30, 20
_INFINITE = float("inf")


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


class Schedule:
    """Gives each update a chance that grows with the square of the step before it.

    The worst updates overshoot, carried by the momentum of a large step. Over a run the chances
    average `share`. They are laid end to end, and the update at a random place in each unit is
    taken. That spreads the sample evenly, and unlike a fixed stride it cannot alias with syncs.
    """

    __slots__ = (
        *("_damping", "_filled", "_last", "_mark", "_rng", "_seen", "_updates", "_usual"),
        *("certain", "read_weights", "share"),
    )

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._usual, self._seen, self._damping = 0.0, 0.0, 1.0
        self._filled, self._mark = 0.0, rng.random()
        self._updates = 0
        self._last: list[float] = []
        self.read_weights: Callable[[], list[float]] = list
        """Gives a few live weights. A poor reading costs precision, and never biases a result."""
        self.share = 1.0
        self.certain = 0
        """How many of the next updates are taken in any case."""

    def stands_for(self) -> int:
        """For how many updates the next one stands: 0 if it is not to be measured.

        Every update comes through here on cold caches, where a call such as `min` or `math.dist`
        costs as much as ten lines of plain arithmetic.
        """
        chance = share = self.share
        if share == 1:
            return 1
        last, self._last, square = self._last, self.read_weights(), 0.0
        for before, now in zip(last, self._last):  # noqa: B905
            square += (now - before) * (now - before)
        if 0 < square < _INFINITE:
            if usual := self._usual:
                square = square if square * share < usual else usual / share
                chance *= _EVEN_PART + (1 - _EVEN_PART) * square / usual
            self._seen = self._seen + 1 if self._seen * share < _MEMORY else _MEMORY / share
            self._usual += (square - usual) / self._seen
        if self.certain:
            self.certain, self._updates = self.certain - 1, self._updates + 1
            return 1
        one_in = int(self._damping / chance + 0.5) or 1
        # A run's first steps are its largest, and there is no usual size to tell that by.
        self._updates += self._updates < MAX_ONE_IN
        one_in = one_in if one_in < self._updates else self._updates
        self._damping *= 1 + (1 / one_in - share) / _DEBT_THAT_DAMPS
        if one_in > 1:
            start = self._filled
            self._filled = start + 1 / one_in
            is_taken = start <= self._mark < self._filled
            if not (self._cross_seam(start, is_taken) if self._filled >= 1 else is_taken):
                return 0
        return one_in

    def _cross_seam(self, start: float, is_taken: bool) -> bool:
        """Deville's rule, which keeps the chance of an update that lies in two units exact."""
        spill = self._filled = self._filled - 1
        if not is_taken and self._rng.random() * start < spill:
            self._mark = -1.0
            return True
        self._mark = self._rng.uniform(spill, 1)
        return is_taken
