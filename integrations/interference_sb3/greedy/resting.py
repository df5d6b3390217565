"""Spares a `DummyVecEnv` the steps of copies whose episode has been counted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv


class _Resting(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Takes one real step and repeats it, so that the wrappers around it get what they expect."""

    _outcome: Any = None

    def step(self, action: Any) -> Any:
        self._outcome = self._outcome or self.env.step(action)
        observation, reward, *_, info = self._outcome
        return observation, reward, False, False, dict(info)


@contextmanager
def resting_copies(env: Any) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that puts the copies at a mask to rest. On the way out they all wake."""
    inner = env.unwrapped
    if type(inner) is not DummyVecEnv:
        yield lambda _: None
        return
    copies = list(inner.envs)

    def rest(mask: np.ndarray) -> None:
        for index in np.flatnonzero(mask):
            inner.envs[index] = _Resting(copies[index])

    try:
        yield rest
    finally:
        inner.envs[:] = copies
