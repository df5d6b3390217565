"""Gymnasium's Acrobot, stepped as one batch. Evaluating it one by one outlasts training."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper


class BatchedAcrobot(VectorWrapper):
    """Uses Gymnasium's own start states and equations. An episode that ends is not restarted."""

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(env)
        self._singles = env.unwrapped.envs  # type: ignore[attr-defined]
        self._task = self._singles[0].unwrapped
        self._limit = self._singles[0].spec.max_episode_steps or np.inf
        self._torques = np.array(self._task.AVAIL_TORQUE)
        self._top_speeds = np.array([[self._task.MAX_VEL_1], [self._task.MAX_VEL_2]])

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observations, infos = self.env.reset(**arguments)
        # Rows: two angles, their speeds, and the torque.
        self._state = np.array([[*single.unwrapped.state, 0.0] for single in self._singles]).T
        self._steps = 0
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        state, dt = self._state, self._task.dt
        state[4] = self._torques[actions]
        k1 = self._slope(state)
        k2 = self._slope(state + dt / 2 * k1)
        k3 = self._slope(state + dt / 2 * k2)
        k4 = self._slope(state + dt * k3)
        state += dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        angles, speeds = state[:2], state[2:4]
        angles -= 2 * np.pi * np.round(angles / (2 * np.pi))
        speeds.clip(-self._top_speeds, self._top_speeds, out=speeds)
        self._steps += 1
        cos, sin = np.cos(angles), np.sin(angles)
        observations = np.array([cos[0], sin[0], cos[1], sin[1], *speeds], dtype=np.float32).T
        terminated = -cos[0] - np.cos(angles[0] + angles[1]) > 1
        truncated = np.full(self.num_envs, self._steps >= self._limit)
        return observations, terminated - 1.0, terminated, truncated, {}

    def _slope(self, state: np.ndarray) -> np.ndarray:
        slope = np.zeros_like(state)
        slope[:4] = self._task._dsdt(state)[:4]
        return slope
