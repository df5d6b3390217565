"""The examples, RL Zoo, TorchRL, Tianshou and SBX, each the real library."""

import subprocess
import sys

import numpy as np
import torch

from interference_monitor import Batch, QLearner, read_record
from interference_sb3 import FQI
from runs import EXAMPLES, curve


def python(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_demo(example, tmp_path, capsys):
    names = example("demo", 600)
    assert f"tensorboard --logdir {tmp_path}" in capsys.readouterr().out
    assert ["remedies" in names[run].info.setup for run in ("before", "after")] == [False, True]
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    for run in ("stock_1", "steady_1"):
        assert curve(tmp_path / run, "interference/tail")
        assert run in report
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_fine_tuning(example, tmp_path):
    example("fine_tuning", 400)
    assert read_record(tmp_path / "fine_tuning_1", "old_task").info.rows == "all 400 of eval_set"


def test_comparing_policies(example, tmp_path):
    example("compare_policies", 400)
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")
    assert len(read_record(tmp_path / "OMLPolicy_1", "forgetting").evaluations["return"]) == 3


def test_a_plain_loop(example, tmp_path):
    example("plain_loop", 1_100)["monitor"].close()
    assert list(read_record(tmp_path).iterations["timestep"] // 501) == [0, 1, 2]
    assert curve(tmp_path, "interference/q")


def targets_of(learner, *columns):
    observations, actions, rewards, following, terminated = map(torch.as_tensor, columns)
    batch = Batch(observations, actions, rewards.float(), 0.99 * ~terminated, following)
    return learner.targets(learner.target, batch).detach()


def test_torchrl(example):
    names = example("torchrl_dqn", 600)
    loss, data = names["loss"], names["buffer"].sample()
    after = data["next"]
    columns = data["observation"], data["action"], after["reward"][:, 0], after["observation"]
    ours = targets_of(QLearner(names["q"], names["target"]), *columns, after["terminated"][:, 0])
    hosts = loss.value_estimator.value_estimate(
        data.clone(), target_params=loss.target_value_network_params
    )
    torch.testing.assert_close(ours, hosts[:, 0])
    assert names["monitor"].summary().iterations == 2


def test_tianshou(example):
    names = example("tianshou_dqn", 800)
    data, indices = names["buffer"].sample(64)
    hosts = names["algorithm"]._preprocess_batch(data, names["buffer"], indices).returns
    ours = targets_of(
        names["learner"], data.obs, data.act, data.rew, data.obs_next, data.terminated
    )
    torch.testing.assert_close(ours, hosts.flatten())
    assert len(names["monitor"].transitions) == 800
    assert names["monitor"].history.info.updates == 150


ZOO_OPTIONS = ["--env", "CartPole-v1", "-n", "600", "-tb", "runs", "--eval-freq", "300"]


def test_the_callback_in_a_zoo_yaml_file(tmp_path):
    python(
        tmp_path, "-m", "rl_zoo3.train", "--algo", "dqn", "-c", EXAMPLES / "zoo.yml", *ZOO_OPTIONS
    )
    record = read_record(tmp_path / "runs" / "CartPole-v1" / "DQN_1")
    assert record.info.blocks == ["q_net.0", "q_net.2", "q_net.4"]
    assert record.info.updates == 100
    assert np.isfinite(record.windows["tail"]).all()


def test_the_zoo_launcher(tmp_path):
    launcher = ["-m", "interference_sb3.zoo"]
    overrides = [
        "-params",
        "policy:'ORLPolicy'",
        "callback:'interference_sb3.InterferenceCallback'",
    ]
    python(tmp_path, *launcher, "train", "--algo", "api", *ZOO_OPTIONS, *overrides)
    (folder,) = (tmp_path / "runs" / "CartPole-v1").iterdir()
    setup = read_record(folder).info.setup
    assert (setup["algorithm"], setup["policy"]) == ("API", "ORLPolicy")
    options = ["--algo", "api", "--env", "CartPole-v1", "-f", "logs", "-n", "600", "--no-render"]
    assert "Mean reward" in python(tmp_path, *launcher, "enjoy", *options)


def test_the_zoo_launcher_on_atari(tmp_path):
    options = ["--algo", "fqi", "--env", "PongNoFrameskip-v4", "-n", "12", "--eval-freq", "-1"]
    overrides = ["-params", "buffer_size:20", "learning_starts:10", "batch_size:2"]
    python(tmp_path, "-m", "interference_sb3.zoo", "train", *options, *overrides)
    model = FQI.load(next(tmp_path.glob("logs/fqi/*/*.zip")))
    assert model.observation_space.shape == (4, 84, 84)
    assert (type(model.policy).__name__, model._n_updates) == ("CnnPolicy", 2)


def test_sbx_is_refused(tmp_path):
    code = """
import pytest, sbx, interference_sb3
with pytest.raises(ValueError, match="DQN cannot be measured: SBX trains in JAX") as refusal:
    sbx.DQN("MlpPolicy", "CartPole-v1").learn(10, callback=interference_sb3.InterferenceCallback())
print(refusal.value)
"""
    assert "Stable-Baselines3" in python(tmp_path, "-c", code)
