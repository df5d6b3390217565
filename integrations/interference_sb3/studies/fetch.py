"""A pixel task that SB3's own CNN learns in a minute: `interference_sb3.studies.fetch:Fetch-v0`."""

from typing import Any

import gymnasium
import numpy as np

CELLS = 5
CELL_PIXELS = 7
SIDE = 36  # The smallest picture that NatureCNN takes.
MOVES = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])


class Fetch(gymnasium.Env[np.ndarray, int]):
    """Walk the bright square to the dim one. That scores 1, and the dim one moves elsewhere."""

    observation_space = gymnasium.spaces.Box(0, 255, (1, SIDE, SIDE), np.uint8)
    action_space = gymnasium.spaces.Discrete(len(MOVES))  # type: ignore[assignment]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self._walker = self.np_random.integers(CELLS, size=2)
        self._place_goal()
        return self._picture(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Any]:
        self._walker = np.clip(self._walker + MOVES[action], 0, CELLS - 1)
        has_arrived = np.array_equal(self._walker, self._goal)
        if has_arrived:
            self._place_goal()
        return self._picture(), float(has_arrived), False, False, {}

    def _place_goal(self) -> None:
        taken = self._walker[0] * CELLS + self._walker[1]
        cell = (taken + self.np_random.integers(1, CELLS**2)) % CELLS**2
        self._goal = np.array(divmod(cell, CELLS))

    def _picture(self) -> np.ndarray:
        picture = np.zeros((1, SIDE, SIDE), np.uint8)
        for cell, shade in ((self._goal, 128), (self._walker, 255)):
            top, left = cell * CELL_PIXELS
            picture[0, top : top + CELL_PIXELS, left : left + CELL_PIXELS] = shade
        return picture


gymnasium.register("Fetch-v0", f"{__name__}:Fetch", max_episode_steps=50)
