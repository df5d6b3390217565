"""How `inspect` finds and treats the environment."""

import sys
import textwrap
from importlib import import_module

import gymnasium
import numpy as np
import pytest
from stable_baselines3 import A2C, PPO, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)

from environments import Noise
from inspecting import contents, inspected, kinds, short_pole
from interference_monitor.cli import main
from interference_sb3 import inspect_checkpoints
from interference_sb3.greedy.rollouts import random_actions
from runs import small

pytestmark = pytest.mark.usefixtures("_short_inspections")


def test_a_function_with_its_own_vecnormalize_gets_the_saved_statistics():
    def env():
        return VecFrameStack(VecNormalize(make_vec_env(lambda: short_pole(1e5), 2)), 2)

    model = small(PPO, env()).learn(64)
    statistics = model.get_vec_normalize_env()
    statistics.obs_rms.var /= 1e8
    statistics.clip_obs = 1e9
    statistics.save("statistics.pkl")
    assert "bad_scale" in kinds(inspected(model, env, vecnormalize="statistics"))
    with pytest.raises(ValueError, match="no statistics yet"):
        inspected(model, env)


@pytest.mark.parametrize("kind", ["function", "vector", "workers", "ready"])
def test_the_logs_of_training_are_kept(kind, tmp_path):
    workers = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    make = {
        "vector": lambda: VecMonitor(DummyVecEnv([short_pole]), "logs/all"),
        "workers": lambda: make_vec_env(short_pole, monitor_dir="logs", **workers),
    }.get(kind, lambda: Monitor(short_pole(), "logs/one"))
    env = make()
    model = small(A2C, env).learn(128)
    logs = contents(tmp_path / "logs")
    assert inspected(model, env if kind == "ready" else make).measured
    assert contents(tmp_path / "logs") == logs
    model.learn(128).env.close()
    assert contents(tmp_path / "logs") != logs


def test_action_noise_follows_the_number_of_environments_and_episodes_may_be_left_out():
    noise = NormalActionNoise(np.zeros(2), np.ones(2))
    model = small(TD3, make_vec_env(lambda: Noise(continuous=True), 2), action_noise=noise)
    model.learn(32).save("model", exclude=["ep_info_buffer"])
    summary = inspect_checkpoints("model", Noise(continuous=True), progress=False).summary
    assert summary.measured
    assert "Training had 2 environments" in summary.info.notes[0]


def test_a_ready_environment_is_left_as_it_was():
    env = VecNormalize(make_vec_env(short_pole, 2))
    model = small(A2C, env).learn(32)
    count = env.obs_rms.count
    assert inspected(model, env).measured
    assert (env.training, env.obs_rms.count) == (True, count)


def test_rl_zoos_folder(tmp_path, monkeypatch, capsys):
    (tmp_path / "config.yml").write_text(
        "CartPole-v1: {policy: MlpPolicy, n_timesteps: 64, n_steps: 16, n_envs: 2, normalize: true,"
        " frame_stack: 2, env_wrapper: sb3_contrib.common.wrappers.TimeFeatureWrapper}"
    )
    options = "--algo a2c --env CartPole-v1 -c config.yml --save-freq 32 --eval-freq 32"
    options += " --env-kwargs sutton_barto_reward:True"
    monkeypatch.setattr(sys, "argv", ["train", *options.split()])
    import_module("rl_zoo3.train").train()
    before = contents(tmp_path)
    capsys.readouterr()
    main(["inspect", "logs/a2c/CartPole-v1_1"])
    lines = capsys.readouterr().out.splitlines()
    assert contents(tmp_path) == before
    assert {line.split()[0] for line in lines[1:5]} == {
        *("best_model.zip", "rl_model_32_steps.zip", "rl_model_64_steps.zip", "CartPole-v1.zip")
    }
    assert lines[6].endswith("CartPole-v1.zip (A2C)")
    assert "-1 with random actions" in " ".join(" ".join(lines).split())


@pytest.mark.parametrize("env", ["own_task:make", "own_task:OwnPole-v0"])
def test_a_users_own_environment_and_class(env, tmp_path, capsys):
    module = """
        import gymnasium, stable_baselines3

        def make():
            return gymnasium.make("CartPole-v1", max_episode_steps=5)

        class Mine(stable_baselines3.PPO):
            pass

        gymnasium.register("OwnPole-v0", make)
    """
    (tmp_path / "own_task.py").write_text(textwrap.dedent(module))
    small(PPO).learn(16).save("model")
    main(["inspect", "model.zip", "--env", env, "--algo", "own_task:Mine"])
    output = capsys.readouterr().out
    assert "model.zip (Mine)" in output
    assert "5 with random actions" in output


@pytest.mark.parametrize(
    ("space", "mask", "allowed"),
    [
        (gymnasium.spaces.MultiDiscrete([2, 3]), [0, 1, 1, 0, 1], {(1, 0), (1, 2)}),
        (gymnasium.spaces.MultiBinary(3), [1, 0, 0, 1, 1, 1], {(0, 1, 0), (0, 1, 1)}),
    ],
)
def test_random_play_keeps_to_the_masks(space, mask, allowed):
    space.seed(0)
    assert set(map(tuple, random_actions(space, 60, np.array([mask] * 60)))) == allowed
