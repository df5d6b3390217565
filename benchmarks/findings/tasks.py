"""The tasks, with episodes cut short so that a run takes seconds. The two halves share none."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import FlattenObservation, TransformAction

Env = gymnasium.Env[Any, Any]


class Point(Env):
    """Bring a point to the origin in 25 steps. With `inertia`, actions push it."""

    observation_space = Box(-np.inf, np.inf, (4,))
    action_space = Box(-1, 1, (2,))

    def __init__(self, inertia: float = 0.0) -> None:
        self._inertia = inertia

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._state, self._steps = np.append(self.np_random.uniform(-1, 1, 2), [0, 0]), 0
        return self._state.astype(np.float32), {}

    def step(self, action: np.ndarray) -> Any:
        speed = self._inertia * self._state[2:] + (1 - self._inertia) * action
        self._state = np.append((self._state[:2] + 0.25 * speed).clip(-1.5, 1.5), speed)
        self._steps += 1
        distance = float(np.abs(self._state[:2]).mean())
        reward = float(np.exp(-4 * distance)) if self._inertia else -distance
        return self._state.astype(np.float32), reward, False, self._steps >= 25, {}


def _with_choices(make: Callable[[], Env], choices: list[list[float]]) -> Env:
    table = np.array(choices, dtype=np.float32)
    return TransformAction(make(), table.__getitem__, Discrete(len(table)))


def _gym(name: str, steps: int | None = None, **options: Any) -> Callable[[], Env]:
    return partial(gymnasium.make, name, max_episode_steps=steps, **options)


@dataclass(frozen=True)
class Task:
    make: Callable[[], Env]
    floor: float
    """About the return of random actions, or of doing nothing if that is better."""
    good: float
    """What working settings reach in a run of this length."""
    episodes: int = 5
    """In each greedy evaluation."""


_COMPASS = [[0.0, 0.0], [0.7, 0.0], [-0.7, 0.0], [0.0, 0.7], [0.0, -0.7]]
_POLE = _gym("InvertedPendulum-v5", 150)

TUNING = {
    "cartpole": Task(_gym("CartPole-v1", 300), 22, 300),
    "acrobot": Task(_gym("Acrobot-v1", 300), -300, -90),
    "mountain-car": Task(_gym("MountainCar-v0"), -200, -120, 3),
    "pendulum": Task(_gym("Pendulum-v1"), -1_200, -200),
    "lake": Task(_gym("FrozenLake-v1"), 0.02, 0.7, 30),
    "hopper": Task(_gym("Hopper-v5", 200), 130, 450, 3),
    "point": Task(Point, -12.5, -1.5, 20),
    "point-choices": Task(partial(_with_choices, Point, _COMPASS), -12.5, -2.5, 20),
}
HELD_OUT = {
    "pole": Task(_POLE, 23, 150),
    "pole-choices": Task(partial(_with_choices, _POLE, [[-1.0], [0.0], [1.0]]), 23, 150),
    "double-pole": Task(_gym("InvertedDoublePendulum-v5", 100), 85, 700),
    "lander": Task(_gym("LunarLander-v3", 250), -135, 50),
    "walker": Task(_gym("Walker2d-v5", 200), 90, 350, 3),
    "hill": Task(_gym("MountainCarContinuous-v0", 400), 0, 90, 3),
    "blackjack": Task(
        lambda: FlattenObservation(gymnasium.make("Blackjack-v1")), -0.39, -0.05, 200
    ),
    "cliff": Task(_gym("CliffWalking-v1", 60), -60, -15, 1),
    "puck": Task(partial(Point, 0.7), 5.3, 18, 20),
    "puck-choices": Task(partial(_with_choices, partial(Point, 0.7), _COMPASS), 5.3, 15, 20),
}
TASKS = TUNING | HELD_OUT | {"whole-cartpole": Task(_gym("CartPole-v1"), 22, 500)}
