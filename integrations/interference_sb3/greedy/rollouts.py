"""Greedy episodes on an evaluation environment, many at once."""

import copy
import inspect
from annotationlib import Format
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecMonitor,
    unwrap_vec_normalize,
    unwrap_vec_wrapper,
)

from interference_sb3.environments import as_vector_env
from interference_sb3.greedy.acrobot import BatchedAcrobot
from interference_sb3.greedy.resting import resting_copies

_Step = tuple[np.ndarray, np.ndarray, Any]
"""The rewards, the ends of episodes and the infos."""


def evaluation_env(name: str, count: int, **options: Any) -> VecEnv | VectorEnv[Any, Any, Any]:
    """`count` copies of a task. Only the first episodes may be used.

    Two tasks are stepped on arrays, which is faster. In general an id's own vector environment
    is another task: ALE's clips rewards and stacks frames.
    """
    if name == "Acrobot-v1":
        return BatchedAcrobot(gymnasium.make_vec(name, count, **options))
    if name == "CartPole-v1":
        return gymnasium.make_vec(name, count, **options)
    return as_vector_env(name, count, **options)


class GreedyRollouts:
    """Takes the first episode of each sub-environment in each round, so long ones count fully."""

    def __init__(self, env: Any, episodes: int) -> None:
        if isinstance(env, str):
            env = evaluation_env(env, episodes)
        elif not isinstance(env, VectorEnv):
            env = as_vector_env(env)
        self._env: Any = env
        self._episodes = episodes
        self._is_sb3 = isinstance(env, VecEnv)
        self._normaliser = unwrap_vec_normalize(env) if isinstance(env, VecEnv) else None
        self._vec_monitor = unwrap_vec_wrapper(env, VecMonitor) if self._is_sb3 else None
        self._is_monitored = self._is_sb3 and (
            self._vec_monitor is not None or env.env_is_wrapped(Monitor)[0]
        )
        self._counts_lives = self._has("was_real_done")
        self._actions = getattr(env, "action_space" if self._is_sb3 else "single_action_space")

    def check(self, model: Any, random_first: bool) -> None:
        """Refuse an environment that is the model's own, or that does not fit it."""
        if not _instances(self._env).isdisjoint(_instances(model.get_env())):
            raise ValueError("`eval_env` is the training environment. Make a separate one.")
        space = self._env.observation_space if self._is_sb3 else self._env.single_observation_space
        if self._actions != model.action_space or _sizes(space) != _sizes(model.observation_space):
            raise ValueError(
                f"`eval_env` has the spaces {space} and {self._actions}, but the model has "
                f"{model.observation_space} and {model.action_space}. Wrap both in the same way: "
                "an id stands for the bare `gymnasium.make(id)`, also in Atari."
            )
        if takes_masks(model):
            if not self._has("action_masks"):
                raise ValueError("`eval_env` needs an `action_masks` method, as in training.")
            if random_first and not isinstance(self._actions, gymnasium.spaces.Discrete):
                raise ValueError("A random first action with masks needs a Discrete action space.")
        training = model.get_vec_normalize_env()
        if self._normaliser is not None and training is None:
            raise ValueError(
                "`eval_env` has a VecNormalize, but the training environment has none."
            )
        normalised = self._normaliser.observation_space if self._normaliser else space
        if training and training.observation_space.shape != normalised.shape:
            raise ValueError("`eval_env` needs a VecNormalize in the same place as in training.")

    def returns(
        self, model: Any, seed: int, gamma: float, random_first: bool, max_steps: int
    ) -> np.ndarray:
        """One discounted return per episode. The same seed starts the same episodes."""
        training = model.get_vec_normalize_env()
        if self._normaliser is not None:
            self._normaliser.training = False
            for setting in ("obs_rms", "norm_obs", "norm_obs_keys", "clip_obs", "epsilon"):
                setattr(self._normaliser, setting, copy.deepcopy(getattr(training, setting, None)))
        first_actions = copy.deepcopy(self._actions)
        first_actions.seed(seed)
        count, returns = self._env.num_envs, []
        for first in range(0, self._episodes, count):
            observations = self._reset(seed + first)
            counted = np.arange(first, first + count) < self._episodes
            opening = first_actions if random_first else None
            with resting_copies(self._env) as rest:
                rest(~counted)
                steps = islice(self._steps(model, observations, opening), max_steps)
                returns.append(self._totals(steps, counted, gamma, rest))
        return np.concatenate(returns)[: self._episodes]

    def _steps(self, model: Any, observations: Any, opening: Any) -> Iterator[_Step]:
        """Greedy ones without end. The first action is drawn from `opening`, if that is a space."""
        training = model.get_vec_normalize_env() if self._normaliser is None else None
        masked, state = takes_masks(model), None
        while True:
            if training is not None:
                observations = training.normalize_obs(observations)
            options = {"action_masks": self._action_masks()} if masked else {}
            actions, state = model.predict(observations, state, deterministic=True, **options)
            if opening is not None:
                actions = random_actions(opening, self._env.num_envs, options.get("action_masks"))
                opening = None
            observations, rewards, done, infos = self._step(actions)
            yield rewards, done, infos

    def _totals(
        self,
        steps: Iterator[_Step],
        running: np.ndarray,
        gamma: float,
        rest: Callable[[np.ndarray], None],
    ) -> np.ndarray:
        """The return of the first episode of each copy that is `running`."""
        totals, is_scored = np.zeros(len(running)), self._is_monitored and gamma == 1
        for step, (rewards, done, infos) in enumerate(steps):
            totals += np.where(running, gamma**step * rewards, 0)
            # As in `evaluate_policy`: the whole game's score, before any reward wrapper.
            ended = running & (["episode" in info for info in infos] if is_scored else done)
            if not ended.any():
                continue
            if is_scored:
                totals[ended] = [infos[env]["episode"]["r"] for env in np.flatnonzero(ended)]
            running = running & ~ended
            if not running.any():
                return totals
            rest(ended)
        if is_scored:
            totals[running] = self._unfinished_scores()[running]
        return totals

    def _unfinished_scores(self) -> np.ndarray:
        if self._vec_monitor is not None:
            return np.array(self._vec_monitor.episode_returns)
        return np.array([sum(rewards) for rewards in self._env.get_attr("rewards")])

    def _reset(self, seed: int) -> Any:
        # SB3's Atari wrapper goes on with the last game, unless it takes that to be over.
        if self._counts_lives:
            self._call("set_wrapper_attr", "was_real_done", True)
        if self._is_sb3:
            self._env.seed(seed)
            return self._env.reset()
        return self._env.reset(seed=seed)[0]

    def _step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Any]:
        if self._is_sb3:
            observations, rewards, done, infos = self._env.step(actions)
            raw = rewards if self._normaliser is None else self._normaliser.get_original_reward()
            return observations, raw, done, infos
        observations, rewards, terminated, truncated, infos = self._env.step(actions)
        done = terminated | truncated
        if done.any() and self._env.metadata.get("autoreset_mode") is AutoresetMode.DISABLED:
            observations, _ = self._env.reset(options={"reset_mask": done})
        return observations, rewards, done, infos

    def _action_masks(self) -> np.ndarray:
        return np.stack(self._call("action_masks"))

    def _has(self, attribute: str) -> bool:
        if self._is_sb3:
            with suppress(NotImplementedError):  # as in adapters of EnvPool
                return bool(self._env.has_attr(attribute))
            return False
        return any(self._call("has_wrapper_attr", attribute))

    def _call(self, method: str, *args: Any) -> Any:
        """On each sub-environment. A task that is stepped on arrays has none."""
        if self._is_sb3:
            return self._env.env_method(method, *args)
        inner = self._env.unwrapped
        return inner.call(method, *args) if hasattr(inner, "call") else []


def takes_masks(model: Any) -> bool:
    return (
        "action_masks"
        in inspect.signature(model.predict, annotation_format=Format.FORWARDREF).parameters
    )


def random_actions(space: Any, count: int, masks: np.ndarray | None) -> np.ndarray:
    if masks is None:
        return np.array([space.sample() for _ in range(count)])
    flags: Any = masks.astype(np.int8)
    if isinstance(space, gymnasium.spaces.MultiDiscrete):
        flags = [tuple(np.split(mask, np.cumsum(space.nvec)[:-1])) for mask in flags]
    elif isinstance(space, gymnasium.spaces.MultiBinary):  # There 2 stands for a free choice.
        flags = (flags[:, 0::2] + 1) * flags[:, 1::2]
    return np.array([space.sample(mask) for mask in flags])


def _instances(env: Any) -> set[int]:
    inner = env.unwrapped
    return {id(inner), *(id(single.unwrapped) for single in getattr(inner, "envs", []))}


def _sizes(space: Any) -> Any:
    """Shapes, whichever axis holds an image's channels."""
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _sizes(part) for key, part in space.items()}
    return sorted(space.shape), getattr(space, "n", None)
