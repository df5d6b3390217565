"""The forms in which users give an environment, as one."""

from functools import partial
from typing import Any

import gymnasium
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv


def as_vector_env(env: Any, copies: int = 1, **options: Any) -> VecEnv:
    """An id becomes `copies` of what `gymnasium.make(id, **options)` gives. No wrapper is added."""
    if isinstance(env, str):
        return DummyVecEnv([partial(gymnasium.make, env, **options)] * copies)
    if isinstance(env, gymnasium.Env):
        return DummyVecEnv([lambda: env])
    if not isinstance(env, VecEnv):
        raise TypeError(
            f"Expected an id, an environment or a vector environment, not a {type(env).__name__}."
        )
    return env
