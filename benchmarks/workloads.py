"""The training runs that the benchmarks measure."""

from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium
from sb3_contrib import QRDQN
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from examples import catch


@dataclass(frozen=True)
class Workload:
    algorithm: Any
    env: str
    steps: int
    """For timing: at least 20 seconds on the machine of docs/evidence/performance.md."""
    settings: dict[str, Any] = field(default_factory=dict)
    n_envs: int = 1
    normalised: bool = False
    gain: float = 1.0
    """About how much faster two threads are, so how much longer their run must be."""
    device: str = "cpu"

    def model(self, seed: int = 0, **overrides: Any) -> Any:
        if self.env.startswith("Pong"):
            import ale_py  # noqa: PLC0415

            gymnasium.register_envs(ale_py)
            ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
            policy, env = "CnnPolicy", VecFrameStack(make_atari_env(self.env, seed=seed), 4)
        elif self.env == "Catch":
            policy, env = "CnnPolicy", make_vec_env(catch.Catch, self.n_envs, seed=seed)
        else:
            policy, env = "MlpPolicy", make_vec_env(self.env, self.n_envs, seed=seed)
        if self.normalised:
            env = VecNormalize(env)
        return self.algorithm(
            policy, env, seed=seed, device=self.device, **self.settings | overrides
        )

    def on(self, env: str) -> Workload:
        return replace(self, env=env)


PAPER = {
    "policy_kwargs": {"net_arch": [128, 128]},
    "batch_size": 64,
    "train_freq": 1,
    "target_update_interval": 200,
    "learning_rate": 3e-4,
    "buffer_size": 10_000,
}
ZOO = {
    "policy_kwargs": {"net_arch": [256, 256]},
    "batch_size": 64,
    "train_freq": 256,
    "gradient_steps": 128,
    "target_update_interval": 10,
    "learning_rate": 2.3e-3,
    "buffer_size": 100_000,
    "learning_starts": 1_000,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
}
DEEP = {
    "policy_kwargs": {"net_arch": [96, 96, 96]},
    "batch_size": 128,
    "train_freq": 2,
    "gradient_steps": 4,
    "target_update_interval": 600,
    "learning_rate": 5e-4,
}
SOFT = {
    "policy_kwargs": {"net_arch": [400, 48]},
    "train_freq": 8,
    "gradient_steps": 2,
    "target_update_interval": 1,
    "tau": 0.01,
    "n_steps": 3,
    "learning_rate": 1e-3,
}

NARROW = {"policy_kwargs": {"net_arch": [128, 128]}, "batch_size": 128}
PIXELS = {"policy_kwargs": catch.POLICY, "n_steps": 128}

WORKLOADS = {
    "default": Workload(DQN, "CartPole-v1", 80_000),
    "paper": Workload(DQN, "CartPole-v1", 25_000, PAPER),
    "zoo": Workload(DQN, "CartPole-v1", 40_000, ZOO),
    "atari": Workload(DQN, "PongNoFrameskip-v4", 3_200, {"buffer_size": 10_000}, gain=1.4),
    "deep": Workload(DQN, "Acrobot-v1", 44_000, DEEP, n_envs=4),
    "soft": Workload(DQN, "MountainCar-v0", 63_000, SOFT),
    "sac": Workload(SAC, "Pendulum-v1", 2_600, gain=1.3),
    "td3": Workload(TD3, "Pendulum-v1", 2_400, gain=1.35),
    "ppo": Workload(PPO, "CartPole-v1", 63_488),
    "a2c": Workload(A2C, "CartPole-v1", 54_000),
    "quantile": Workload(QRDQN, "Acrobot-v1", 7_500, {"target_update_interval": 500}, gain=1.45),
    "pixels": Workload(PPO, "Catch", 64_512, PIXELS, n_envs=8),
    # No rule or constant was chosen on these.
    "normalised": Workload(PPO, "Pendulum-v1", 98_304, n_envs=4, normalised=True),
    "ddpg": Workload(DDPG, "MountainCarContinuous-v0", 14_000, NARROW, n_envs=2),
    "taxi": Workload(DQN, "Taxi-v4", 56_000),
}
