"""The tasks and agents on which advice and pre-training are measured. A run takes seconds."""

from functools import partial
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env

from examples.catch import POLICY, Catch, ppo
from interference_monitor import Transitions
from interference_sb3 import DQN
from interference_sb3.greedy.rollouts import GreedyRollouts, evaluation_env

TASKS = {
    "Catch": Catch,
    **{name: partial(gymnasium.make, f"{name}-v1") for name in ("Acrobot", "Pendulum")},
}
EXPLORING_STEPS = 4_000


def agent(task: str, algorithm: str, seed: int, steps: float = 1e5) -> Any:
    """`steps` is the length of its run."""
    shared = {"device": "cpu", "seed": seed}
    exploring = {"exploration_fraction": EXPLORING_STEPS / steps, "train_freq": 1}
    if task == "Catch":
        if algorithm == "PPO":
            return ppo(seed=seed)
        envs = make_vec_env(Catch, 16)
        shared |= {"gamma": 0.95, "policy_kwargs": dict(POLICY)}
        settings = {"gradient_steps": 2, "target_update_interval": 160, **exploring}
        return DQN("CnnPolicy", envs, 2e-3, 50_000, 1_000, 64, **settings, **shared)
    envs = make_vec_env(TASKS[task], 4)
    if algorithm == "DQN":
        settings = {"target_update_interval": 250, "n_steps": 3, **exploring}
        return DQN("MlpPolicy", envs, 1e-3, 50_000, 1_000, 64, **settings, **shared)
    if algorithm == "SAC":
        envs = make_vec_env(TASKS[task], 3)
        settings = {
            "train_freq": 3,
            "ent_coef": "auto_0.1",
            "policy_kwargs": {"net_arch": [64, 64]},
        }
        return SAC("MlpPolicy", envs, 3e-3, 50_000, 400, 64, 0.05, 0.95, **settings, **shared)
    if task == "Pendulum":
        envs = make_vec_env(TASKS[task], 8)
        return PPO("MlpPolicy", envs, 3e-3, 128, 256, 6, 0.9, 0.9, **shared)
    return PPO("MlpPolicy", envs, 1e-3, 128, 128, 4, **shared)


def greedy_return(model: Any, task: str) -> float:
    episodes = 200 if task == "Catch" else 20
    env = make_vec_env(Catch, episodes) if task == "Catch" else f"{task}-v1"
    env = evaluation_env(env, episodes) if isinstance(env, str) else env
    return float(GreedyRollouts(env, episodes).returns(model, 10_000, 1.0, False, 1_000).mean())


def record(player: Any, task: str, steps: int, seed: int, noise: float = 0.2) -> Transitions:
    """A model's greedy play, with a share `noise` of random actions, or as much jitter."""
    envs, generator, rows = make_vec_env(TASKS[task], 5, seed), np.random.default_rng(seed), []
    observations, space = envs.reset(), envs.action_space
    for _ in range(steps // envs.num_envs):
        actions = player.predict(observations, deterministic=True)[0]
        if isinstance(space, gymnasium.spaces.Box):
            jitter = generator.normal(0, noise * space.high, actions.shape)
            actions = (actions + jitter).clip(space.low, space.high)
        else:
            slips = generator.random(len(actions)) < noise
            actions = np.where(slips, generator.integers(space.n, size=len(actions)), actions)
        following, rewards, dones, infos = envs.step(actions)
        reached = [i.get("terminal_observation", o) for i, o in zip(infos, following, strict=True)]
        terminated = dones & ~np.array([info["TimeLimit.truncated"] for info in infos])
        rows.append(Transitions(observations, actions, rewards, reached, terminated))
        observations = following
    by_env = np.arange(len(rows) * envs.num_envs).reshape(len(rows), -1).T.ravel()
    return Transitions.concatenate(rows)[by_env]
