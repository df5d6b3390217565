"""The pairs of task and settings on which the steady algorithms are compared with SB3's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import LinearSchedule


@dataclass(frozen=True)
class Pair:
    algorithm: str
    env: str
    timesteps: int
    settings: dict[str, Any]
    """For `Setup`. The learning rate is always given, since the controls change it."""
    episodes: int = 10
    """In each evaluation."""
    is_held_out: bool = False
    """No remedy or constant was chosen by its result on this task."""


_SMALL: dict[str, Any] = {"n_envs": 2, "batch_size": 128, "policy_kwargs": {"net_arch": [64, 64]}}
_FOUR_ENVS: dict[str, Any] = {"n_envs": 4, "train_freq": 1, "target_update_interval": 250}
_NOISE = NormalActionNoise(np.zeros(1), np.full(1, 0.1))
_DOUBLE_PENDULUM = "InvertedDoublePendulum-v5"

# fmt: off
PAIRS = {
    # RL Zoo's settings, or SB3's defaults.
    "dqn-cartpole-zoo": Pair("DQN", "CartPole-v1", 50_000, {
        "learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000,
        "learning_starts": 1_000, "target_update_interval": 10, "train_freq": 256,
        "gradient_steps": 128, "exploration_fraction": 0.16, "exploration_final_eps": 0.04,
        "policy_kwargs": {"net_arch": [256, 256]},
    }),
    "a2c-cartpole-defaults": Pair("A2C", "CartPole-v1", 50_000, {"learning_rate": 7e-4}),
    "a2c-cartpole-zoo": Pair("A2C", "CartPole-v1", 200_000, {"learning_rate": 7e-4, "n_envs": 8}),
    "a2c-double-pendulum-defaults": Pair("A2C", _DOUBLE_PENDULUM, 120_000, {
        "learning_rate": 7e-4, "n_envs": 8,
    }, episodes=5, is_held_out=True),
    "a2c-lander-zoo": Pair("A2C", "LunarLander-v3", 200_000, {
        "learning_rate": LinearSchedule(8.3e-4, 0, 1), "n_envs": 8, "gamma": 0.995,
        "ent_coef": 1e-5,
    }, episodes=5, is_held_out=True),
    "ppo-cartpole-zoo": Pair("PPO", "CartPole-v1", 100_000, {
        "learning_rate": LinearSchedule(1e-3, 0, 1), "clip_range": LinearSchedule(0.2, 0, 1),
        "n_envs": 8, "n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98,
        "n_epochs": 20,
    }),
    "ppo-pendulum-zoo": Pair("PPO", "Pendulum-v1", 100_000, {
        "learning_rate": 1e-3, "n_envs": 4, "n_steps": 1_024, "gamma": 0.9, "use_sde": True,
        "sde_sample_freq": 4,
    }),
    "ppo-hopper-defaults": Pair("PPO", "Hopper-v5", 150_000, {
        "learning_rate": 3e-4, "normalize": True,
    }, episodes=5, is_held_out=True),
    "sac-pendulum-zoo": Pair("SAC", "Pendulum-v1", 8_000, {"learning_rate": 1e-3}),
    # Plausible, but untuned.
    "dqn-acrobot": Pair("DQN", "Acrobot-v1", 50_000, {
        "learning_rate": 2e-3, "buffer_size": 10_000, **_FOUR_ENVS,
    }),
    "dqn-lander-low-rate": Pair("DQN", "LunarLander-v3", 60_000, {
        "learning_rate": 1e-4, **_FOUR_ENVS,
    }, episodes=5, is_held_out=True),
    "dqn-pixels": Pair("DQN", "interference_sb3.studies.fetch:Fetch-v0", 32_000, {
        "learning_rate": 1e-3, "policy": "CnnPolicy", "gamma": 0.9, "buffer_size": 10_000,
        **_FOUR_ENVS, "target_update_interval": 500,
    }, is_held_out=True),
    "a2c-acrobot": Pair("A2C", "Acrobot-v1", 100_000, {"learning_rate": 2e-3, "n_envs": 8}),
    "ppo-cartpole": Pair("PPO", "CartPole-v1", 60_000, {
        "learning_rate": 5e-3, "n_envs": 4, "n_steps": 32, "n_epochs": 4,
    }),
    "ppo-double-pendulum": Pair("PPO", _DOUBLE_PENDULUM, 120_000, {
        "learning_rate": 5e-3, "n_envs": 8, "n_steps": 64, "batch_size": 128, "n_epochs": 5,
    }, episodes=5, is_held_out=True),
    "sac-inverted-pendulum": Pair("SAC", "InvertedPendulum-v5", 24_000, {
        "learning_rate": 3e-3, **_SMALL,
    }, episodes=5),
    "td3-inverted-pendulum": Pair("TD3", "InvertedPendulum-v5", 24_000, {
        "learning_rate": 3e-3, "tau": 0.02, "learning_starts": 1_000, **_SMALL,
        "action_noise": _NOISE,
    }, episodes=5),
    "sac-double-pendulum": Pair("SAC", _DOUBLE_PENDULUM, 40_000, {
        "learning_rate": 5e-3, "tau": 0.02, **_SMALL, "n_envs": 4,
    }, episodes=5, is_held_out=True),
    "td3-cheetah": Pair("TD3", "HalfCheetah-v5", 60_000, {
        "learning_rate": 1e-3, "learning_starts": 2_000, **_SMALL, "n_envs": 4,
        "action_noise": NormalActionNoise(np.zeros(6), np.full(6, 0.1)),
    }, episodes=2, is_held_out=True),
    "td3-pendulum": Pair("TD3", "Pendulum-v1", 16_000, {
        "learning_rate": 5e-3, "learning_starts": 1_000, "action_noise": _NOISE, **_SMALL,
    }),
}
# fmt: on
