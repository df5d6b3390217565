"""The set-ups. The rules were fixed on the first half; the second has other tasks and settings."""
# ruff: noqa: E501 (a table, with a line for each set-up)

from typing import Any

import numpy as np
from stable_baselines3.common.noise import NormalActionNoise
from torch import nn

from benchmarks.findings.recipe import Setup
from benchmarks.workloads import ZOO


def _net(*widths: int, **more: Any) -> dict[str, Any]:
    return {"policy_kwargs": {"net_arch": list(widths), **more}}


def _noise(size: int, sigma: float) -> dict[str, Any]:
    return {"action_noise": NormalActionNoise(np.zeros(size), np.full(size, sigma))}


# fmt: off
_ppo = Setup("PPO", "cartpole", 40_000, 8, {"learning_rate": 1e-3, "n_steps": 64, "batch_size": 256, "n_epochs": 6})
_a2c = Setup("A2C", "cartpole", 60_000, 8)
_dqn = Setup("DQN", "cartpole", 24_000, 4, {"learning_rate": 1e-3, "train_freq": 1, "target_update_interval": 250})
_dqn_point = _dqn.but(task="point-choices", steps=12_000, gamma=0.9, exploration_fraction=0.4)
_critic = {"learning_rate": 2e-3, "batch_size": 64, "gamma": 0.95, "tau": 0.02, **_net(48, 48)}
_sac = Setup("SAC", "point", 5_000, 4, _critic)
_td3 = Setup("TD3", "point", 6_000, 4, _critic | _noise(2, 0.2))
_td3_pendulum = _td3.but(task="pendulum", steps=14_000, learning_rate=3e-3, **_noise(1, 0.2))

TUNING = {
    "ppo-cartpole": _ppo,
    "ppo-cartpole-slow": _ppo.but(learning_rate=1e-4),
    "ppo-acrobot-normalised": _ppo.but(task="acrobot", steps=30_000, normalised=True),
    "ppo-lake": _ppo.but(task="lake"),
    "ppo-hopper": _ppo.but(task="hopper", steps=24_000, normalised=True),
    "ppo-point-frozen": _ppo.but(task="point", steps=24_000, frozen=True),
    "ppo-cartpole-short-rollouts": _ppo.but(n_envs=4, n_steps=32, batch_size=64, n_epochs=4, learning_rate=5e-3),
    "ppo-cartpole-rate-0.03": _ppo.but("HIGH_RATE", learning_rate=0.03),
    "ppo-cartpole-rate-0.1": _ppo.but("HIGH_RATE", learning_rate=0.1, steps=24_000),
    "ppo-point-low-rate": _ppo.but("LOW_RATE", task="point", learning_rate=1e-6, steps=24_000),
    "ppo-acrobot-no-clip": _ppo.but("LOOSE_UPDATES", task="acrobot", clip_range=10.0, n_epochs=20, steps=24_000),
    "ppo-cartpole-nan": _ppo.but("BAD_DATA", gap="observation", steps=24_000),
    "ppo-point-large-inputs": _ppo.but("BAD_SCALE", task="point", inputs=3e3, steps=24_000),
    "ppo-mountain-car": _ppo.but("NO_REWARD", task="mountain-car"),
    "a2c-cartpole": _a2c,
    "a2c-cartpole-two-envs": _a2c.but(n_envs=2, steps=30_000),
    "a2c-cartpole-64-envs": _a2c.but(n_envs=64, steps=150_000),
    "a2c-acrobot": _a2c.but(task="acrobot", steps=40_000),
    "a2c-point": _a2c.but(task="point", steps=30_000, gamma=0.9),
    "a2c-cartpole-high-rate": _a2c.but("HIGH_RATE", learning_rate=2e-2, steps=40_000),
    "a2c-point-entropy-bonus": _a2c.but("TOO_RANDOM", task="point-choices", ent_coef=10.0, steps=30_000),
    "a2c-cartpole-low-gamma": _a2c.but("SHORT_HORIZON", gamma=0.3, steps=40_000),
    "a2c-cartpole-fine-tuned": _a2c.but(earlier=_ppo.but(steps=16_000), n_envs=2, steps=12_000, learning_rate=3e-3),
    "dqn-point": _dqn_point,
    "dqn-point-frozen": _dqn_point.but(frozen=True),
    "dqn-lake": _dqn.but(task="lake", exploration_fraction=0.5),
    "dqn-cartpole-steady": _dqn.but(steady=True),
    "dqn-cartpole": _dqn.but(steps=32_000),
    "dqn-cartpole-zoo": _dqn.but(steps=24_000, learning_rate=2.3e-3, batch_size=64, learning_starts=1_000, target_update_interval=10, train_freq=64, gradient_steps=128, exploration_fraction=0.16, exploration_final_eps=0.04),
    "dqn-acrobot": _dqn.but(task="acrobot", learning_rate=2e-3, buffer_size=10_000),
    "dqn-cartpole-defaults": Setup("DQN", "cartpole", 20_000, 1, fault="SLOW_TARGET"),
    "dqn-cartpole-no-target": _dqn.but("FAST_TARGET", target_update_interval=1, steps=16_000),
    "dqn-cartpole-high-rate": _dqn.but("HIGH_RATE", learning_rate=5e-2, steps=16_000),
    "dqn-cartpole-large-rewards": _dqn.but("BAD_SCALE", rewards=1e4, steps=16_000),
    "dqn-point-restarted": _dqn_point.but("STARTED_OVER", earlier=_dqn_point.but(steps=8_000), loaded=True, steps=4_000),
    "sac-point": _sac,
    "sac-pendulum": _sac.but(task="pendulum", steps=10_000, learning_rate=4e-3),
    "sac-point-large-inputs": _sac.but("BAD_SCALE", inputs=1e6, learning_rate=1e-2),
    "sac-point-high-rate": _sac.but("HIGH_RATE", learning_rate=0.2),
    "sac-point-small-rewards": _sac.but("BAD_SCALE", rewards=1e-4),
    "td3-point": _td3,
    "td3-pendulum": _td3_pendulum,
    "td3-pendulum-high-rate": _td3_pendulum.but("HIGH_RATE", learning_rate=5e-2, steps=10_000),
    "td3-point-inputs-200": _td3.but("BAD_SCALE", inputs=200),
    "td3-point-low-rate": _td3.but("LOW_RATE", learning_rate=2e-6),
}

_ppo = Setup("PPO", "pole", 30_000, 6, {"learning_rate": 6e-4, "n_steps": 128, "batch_size": 128, "n_epochs": 5})
_a2c = Setup("A2C", "pole", 40_000, 10, {"n_steps": 8, "learning_rate": 1e-3})
_dqn = Setup("DQN", "pole-choices", 20_000, 5, {"learning_rate": 1.5e-3, "train_freq": 1, "batch_size": 48, "target_update_interval": 400, "exploration_fraction": 0.25})
_dqn_puck = _dqn.but(task="puck-choices", steps=15_000, gamma=0.92)
_critic = {"learning_rate": 3e-3, "batch_size": 96, "gamma": 0.93, "tau": 0.03, **_net(40, 40)}
_sac = Setup("SAC", "puck", 6_000, 5, _critic)
_td3 = Setup("TD3", "puck", 8_000, 5, _critic | _noise(2, 0.15))
_td3_pole = _td3.but(task="pole", steps=15_000, gamma=0.98, learning_starts=500, **_noise(1, 0.15))

HELD_OUT = {
    "ppo-pole": _ppo,
    "ppo-double-pole-slow": _ppo.but(task="double-pole", learning_rate=3e-4),
    "ppo-blackjack": _ppo.but(task="blackjack", steps=20_000),
    "ppo-walker": _ppo.but(task="walker", steps=24_000, normalised=True),
    "ppo-puck-frozen": _ppo.but(task="puck", steps=24_000, frozen=True),
    "ppo-puck-slow": _ppo.but(task="puck", steps=24_000, learning_rate=5e-5),
    "ppo-puck-32-envs": _ppo.but(task="puck-choices", n_envs=32, n_steps=32, steps=40_000),
    "ppo-double-pole-eager": _ppo.but(task="double-pole", learning_rate=6e-3, n_steps=32, batch_size=64, steps=36_000),
    "ppo-pole-rate-0.05": _ppo.but("HIGH_RATE", learning_rate=0.05, steps=24_000),
    "ppo-lander-relu-high-rate": _ppo.but("HIGH_RATE", task="lander", learning_rate=0.06, steps=24_000, **_net(64, 64, activation_fn=nn.ReLU)),
    "ppo-pole-low-rate": _ppo.but("LOW_RATE", learning_rate=3e-6, steps=24_000),
    "ppo-pole-wide-clip": _ppo.but("LOOSE_UPDATES", clip_range=3.0, n_epochs=15, learning_rate=2e-3, steps=24_000),
    "ppo-puck-entropy-bonus": _ppo.but("TOO_RANDOM", task="puck", ent_coef=2.0, steps=24_000),
    "ppo-double-pole-large-inputs": _ppo.but("BAD_SCALE", task="double-pole", inputs=500),
    "ppo-hill": _ppo.but("NO_REWARD", task="hill"),
    "a2c-pole": _a2c,
    "a2c-pole-two-envs": _a2c.but(task="pole-choices", n_envs=2, n_steps=5, learning_rate=1.5e-3, steps=24_000),
    "a2c-puck-48-envs": _a2c.but(task="puck", n_envs=48, steps=80_000, gamma=0.92),
    "a2c-puck-slow": _a2c.but(task="puck-choices", steps=30_000, learning_rate=2e-4, gamma=0.92),
    "a2c-blackjack": _a2c.but(task="blackjack", steps=24_000),
    "a2c-lander": _a2c.but(task="lander", learning_rate=2e-3),
    "a2c-cliff": _a2c.but(task="cliff", steps=30_000),
    "a2c-pole-high-rate": _a2c.but("HIGH_RATE", task="pole-choices", learning_rate=3e-2, steps=30_000),
    "a2c-puck-nan-reward": _a2c.but("BAD_DATA", task="puck", gap="reward", steps=30_000),
    "a2c-puck-small-inputs": _a2c.but("BAD_SCALE", task="puck", inputs=1e-3, steps=30_000),
    "a2c-pole-fine-tuned": _a2c.but(earlier=_ppo.but(steps=18_000), n_envs=2, n_steps=3, steps=10_000, learning_rate=4e-3),
    "dqn-puck": _dqn_puck,
    "dqn-puck-frozen": _dqn_puck.but(frozen=True),
    "dqn-blackjack": _dqn.but(task="blackjack", steps=15_000, learning_rate=5e-4),
    "dqn-pole-steady": _dqn.but(steady=True),
    "dqn-pole": _dqn.but(steps=30_000),
    "dqn-pole-bursts": _dqn.but(train_freq=32, gradient_steps=48, target_update_interval=100, learning_rate=3e-3, steps=24_000),
    "dqn-lander": _dqn.but(task="lander", steps=25_000, buffer_size=5_000),
    "dqn-pole-slow-target": _dqn.but("SLOW_TARGET", target_update_interval=15_000),
    "dqn-pole-no-target": _dqn.but("FAST_TARGET", target_update_interval=5, gamma=0.995, steps=15_000),
    "dqn-puck-high-rate": _dqn_puck.but("HIGH_RATE", learning_rate=0.1),
    "dqn-puck-nan": _dqn_puck.but("BAD_DATA", gap="observation"),
    "dqn-pole-low-gamma": _dqn.but("SHORT_HORIZON", gamma=0.2),
    "dqn-puck-restarted": _dqn_puck.but("STARTED_OVER", earlier=_dqn_puck.but(steps=10_000), loaded=True, steps=5_000),
    "sac-puck": _sac,
    "sac-puck-20-envs": _sac.but(n_envs=20, steps=16_000),
    "sac-pole": _sac.but(task="pole", steps=12_000, gamma=0.98),
    "sac-puck-large-inputs": _sac.but("BAD_SCALE", inputs=2e4),
    "sac-puck-fixed-entropy": _sac.but("TOO_RANDOM", ent_coef=50.0),
    "sac-puck-low-rate": _sac.but("LOW_RATE", learning_rate=5e-6),
    "td3-puck": _td3,
    "td3-puck-frozen": _td3.but(frozen=True, n_envs=10),
    "td3-pole": _td3_pole,
    "td3-pole-high-rate": _td3_pole.but("HIGH_RATE", learning_rate=4e-2, steps=10_000),
    "td3-puck-large-rewards": _td3.but("BAD_SCALE", rewards=3e4),
    "td3-hill": _td3.but("NO_REWARD", task="hill", steps=12_000, gamma=0.99, **_noise(1, 0.1)),
}

_zoo = Setup("DQN", "whole-cartpole", 90_000, 1, ZOO | _net(128, 128))
FULL_LENGTH = {"dqn-zoo": _zoo, "dqn-zoo-lower-rate": _zoo.but(learning_rate=7e-4)}
# fmt: on
SETUPS = TUNING | HELD_OUT | FULL_LENGTH
