"""Which updates are measured."""

from typing import NamedTuple

import numpy as np

from interference_monitor.td import Normaliser

RUN_LENGTH = 4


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
    """One run of consecutive updates in each period, at a random place.

    A run shares passes between its updates, and a fixed stride would alias with target syncs.
    Runs wrap around the period's end, so every update has the same chance.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self.one_in = 1
        self._left = self._offset = 0

    def measures_next(self, one_in: int) -> bool:
        """A new `one_in` takes effect with the next period."""
        if one_in == self.one_in == 1:
            return True
        if not self._left:
            self.one_in, self._left = one_in, one_in * RUN_LENGTH
            self._offset = int(self._rng.integers(self._left)) if one_in > 1 else 0
        self._left -= 1
        return (self._offset - self._left) % (self.one_in * RUN_LENGTH) < RUN_LENGTH
