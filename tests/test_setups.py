"""The set-ups that users bring, each briefly: all must give curves."""

import gymnasium
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from interference_sb3 import InterferenceCallback
from runs import curve

NARROW = {"policy_kwargs": {"net_arch": [32, 32]}, "batch_size": 32}
# As RL Zoo trains on CartPole: bursts of updates, with many target syncs between them.
BURSTS = {"train_freq": 256, "gradient_steps": 128, "target_update_interval": 10}


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "steps"),
    [
        (DQN, "CartPole-v1", BURSTS | {"learning_starts": 1_000}, 2_000),
        (DQN, "CartPole-v1", {"target_update_interval": 1, "learning_rate": 1e-3}, 1_000),
        (PPO, "CartPole-v1", {"n_steps": 256}, 1_024),
        (SAC, "Pendulum-v1", NARROW | {"learning_rate": 1e-2}, 400),
        (SAC, gymnasium.make("Pendulum-v1", max_episode_steps=100_000), NARROW, 400),
    ],
    ids=["zoo", "no target", "PPO", "SAC at a high rate", "endless episodes"],
)
def test_curves_appear(algorithm, env, settings, steps, tmp_path):
    model = algorithm("MlpPolicy", env, seed=0, tensorboard_log=tmp_path, **settings)
    model.learn(steps, callback=InterferenceCallback())
    points = curve(model.logger.dir, "interference/squared_td_error")
    assert len(points) >= 4
    assert all(0 < value < np.inf for value in points.values())


def test_real_pong():
    callback = InterferenceCallback(measure_every=1, blocks="layers", probe_size=16)
    env = VecFrameStack(make_atari_env("ale_py:PongNoFrameskip-v4", seed=0), 4)
    DQN("CnnPolicy", env, buffer_size=200, seed=0, device="cpu").learn(116, callback=callback)
    convolutions = [f"features_extractor.cnn.{index}" for index in (0, 2, 4)]
    assert callback.history.info.blocks == [*convolutions, "features_extractor.linear.0", "q_net.0"]
    assert callback.history.updates["accuracy_change"].all()
    assert callback.transitions.observations.dtype == np.uint8
