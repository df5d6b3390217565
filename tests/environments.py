"""Tiny environments for each kind of space. Episodes both terminate and run out of time."""

import gymnasium
import numpy as np
from gymnasium import spaces

IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
VECTOR = spaces.Box(-3, 5, (3,), np.float64)
OBSERVATIONS = {
    "vector": VECTOR,
    "image": IMAGE,
    "discrete": spaces.Discrete(5),
    "multi-discrete": spaces.MultiDiscrete([3, 4]),
    "multi-binary": spaces.MultiBinary(3),
    "dict": spaces.Dict({"image": IMAGE, "vector": VECTOR, "id": spaces.Discrete(4)}),
}


class Noise(gymnasium.Env):
    def __init__(self, observations="vector", continuous=False):
        self.observation_space = OBSERVATIONS[observations]
        self.action_space = spaces.Box(-2, 6, (2,)) if continuous else spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._draw(self.observation_space), {}

    def step(self, action):
        self._steps += 1
        terminated = self.np_random.random() < 0.08
        reward = self.np_random.normal(1.0)
        return self._draw(self.observation_space), reward, terminated, self._steps >= 9, {}

    def action_masks(self):
        return np.array([True, self._steps % 2 == 0, True])

    def _draw(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self._draw(part) for key, part in space.items()}
        if isinstance(space, spaces.Box):
            return self.np_random.uniform(space.low, space.high).astype(space.dtype)
        if isinstance(space, spaces.MultiBinary):
            return self.np_random.integers(2, size=space.shape, dtype=space.dtype)
        return self.np_random.integers(getattr(space, "nvec", getattr(space, "n", None)))


class Logged(gymnasium.Wrapper):
    """Keeps every transition as the environment gave it."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def reset(self, **kwargs):
        self._observation, info = super().reset(**kwargs)
        return self._observation, info

    def step(self, action):
        following, reward, terminated, truncated, info = super().step(action)
        self.steps.append((self._observation, action, reward, following, terminated))
        self._observation = following
        return following, reward, terminated, truncated, info
