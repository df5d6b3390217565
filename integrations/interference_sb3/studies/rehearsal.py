"""A trial that fine-tunes one checkpoint on a new task twice: plainly, and with rehearsal."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import gymnasium
import numpy as np
import stable_baselines3
from gymnasium import spaces
from pydantic import Field
from stable_baselines3.common.vec_env import DummyVecEnv

from interference_sb3.greedy.callback import ForgettingCallback
from interference_sb3.greedy.rollouts import GreedyRollouts
from interference_sb3.monitoring.callback import InterferenceCallback
from interference_sb3.transfer import RehearsalCallback, pretrain

type Change = Literal["none", "reversed actions", "reversed observations"]

EVALUATIONS = 8
EPISODES = 10
RANDOM_EPISODES = 20
DEMONSTRATED_STEPS = 2_000
RANDOM_PUSHES = 0.2


class SharedTask(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A task in spaces that fit `other` too. Observations are padded with 0, and end in `flag`.

    A discrete action that the task lacks counts as its last one.
    """

    def __init__(self, name: str, other: str, flag: float, change: Change = "none") -> None:
        super().__init__(gymnasium.make(name))
        tasks: Any = self.env, gymnasium.make(other)
        width = 1 + max(task.observation_space.shape[0] for task in tasks)
        self.observation_space = spaces.Box(-np.inf, np.inf, (width,))
        if isinstance(self.env.action_space, spaces.Discrete):
            self.action_space = spaces.Discrete(max(task.action_space.n for task in tasks))
        self._flag, self._change = flag, change

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        return self._padded(observation), info

    def step(self, action: Any) -> Any:
        space, is_reversed = self.env.action_space, self._change == "reversed actions"
        if isinstance(space, spaces.Discrete):
            action = min(action, space.n - 1)
            action = space.n - 1 - action if is_reversed else action
        elif is_reversed:
            action = -action
        observation, *rest = self.env.step(action)
        return self._padded(observation), *rest

    def _padded(self, observation: np.ndarray) -> np.ndarray:
        padded = np.zeros(self.observation_space.shape or (), np.float32)
        order = -1 if self._change == "reversed observations" else 1
        padded[: len(observation)], padded[-1] = observation[::order], self._flag
        return padded


def fine_tune(
    *,
    seed: int,
    folder: Path,
    algorithm: Literal["A2C", "DQN", "PPO", "SAC", "TD3"],
    old: str,
    new: str,
    timesteps: Annotated[int, Field(ge=EVALUATIONS)],
    change: Change = "none",
    flag: float = 1.0,
    cloned: bool = False,
    n_envs: Annotated[int, Field(gt=0, le=4_096)] = 1,
    scored_share: Annotated[float, Field(gt=0, le=1)] = 0.5,
    hyperparameters: dict[str, Any] | None = None,
    rehearsal: dict[str, Any] | None = None,
) -> dict[str, float]:
    """Greedy returns on both tasks. docs/evidence/rehearsal.md has the settings and the figures."""
    tasks = {
        "old": partial(SharedTask, old, new, 0.0),
        "new": partial(SharedTask, new, old, flag, change),
    }
    cls = getattr(stable_baselines3, algorithm)
    options = {"device": "cpu"} | (hyperparameters or {})
    model = cls("MlpPolicy", _copies(tasks["old"], n_envs), seed=seed, **options)
    model.get_env().seed(seed * n_envs)  # SB3's `seed + index` would give two runs the same starts.
    past = _clone_a_script(model, tasks["old"], seed) if cloned else _train(model, timesteps)
    model.save(folder / "before.zip")

    figures = {f"{name}/random": _random_return(task()) for name, task in tasks.items()}
    figures["old/before"] = _greedy_return(model, tasks["old"])
    rehearsing = RehearsalCallback(past, seed=seed, **rehearsal or {})
    for arm, remedies in (("plain", []), ("rehearsed", [rehearsing])):
        model = cls.load(folder / "before.zip", _copies(tasks["new"], n_envs), "cpu")
        model.get_env().seed(seed * n_envs)
        period = timesteps // EVALUATIONS
        greedy = {
            name: ForgettingCallback(_copies(task, EPISODES), eval_freq=period, name=name)
            for name, task in tasks.items()
        }
        model.learn(timesteps, [*remedies, *greedy.values()])
        for name, callback in greedy.items():
            late = callback.history.since(round(timesteps * (1 - scored_share)))
            figures[f"{name}/{arm}"] = float(late.evaluations["return"].mean())
    return figures


def _copies(task: Any, count: int) -> DummyVecEnv:
    return DummyVecEnv([task] * count)


def _train(model: Any, timesteps: int) -> Any:
    monitor = InterferenceCallback()
    model.learn(timesteps, monitor)
    return monitor.transitions


def _clone_a_script(model: Any, task: Any, seed: int) -> Any:
    """The script pushes CartPole's cart the way the pole falls. Random pushes vary its states."""
    env, generator, observations, actions = task(), np.random.default_rng(seed), [], []
    observation, _ = env.reset(seed=seed)
    for _ in range(DEMONSTRATED_STEPS):
        observations.append(observation)
        actions.append(int(observation[:4] @ [0, 0.1, 2, 1] > 0))
        push = generator.integers(2) if generator.random() < RANDOM_PUSHES else actions[-1]
        observation, _, terminated, truncated, _ = env.step(push)
        if terminated or truncated:
            observation, _ = env.reset()
    demonstrations = np.array(observations), np.array(actions)
    pretrain(model, demonstrations, q_scale=0.2, progress=False)  # The actions alone, no values.
    return demonstrations


def _greedy_return(model: Any, task: Any) -> float:
    rollouts = GreedyRollouts(_copies(task, EPISODES), EPISODES)
    return float(rollouts.returns(model, 0, 1.0, False, 27_000).mean())


def _random_return(env: Any) -> float:
    env.action_space.seed(0)
    total = 0.0
    for episode in range(RANDOM_EPISODES):
        env.reset(seed=episode)
        has_ended = False
        while not has_ended:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, has_ended = total + reward, terminated or truncated
    return float(total / RANDOM_EPISODES)
