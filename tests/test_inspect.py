"""`inspect` on real checkpoints. Their weights are set by hand, so that no test needs luck."""

import itertools
import random
import subprocess
import sys
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import ARS, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    VecNormalize,
)

import interference_sb3
from environments import Noise
from inspecting import contents, inspected, kinds, short_pole
from interference_monitor.cli import main
from interference_monitor.diagnosis import Cause
from interference_sb3 import inspect_checkpoints, steady
from runs import ALGORITHMS, CRITICS, small

pytestmark = pytest.mark.usefixtures("_short_inspections")

OURS = [interference_sb3.DQN, interference_sb3.FQI, interference_sb3.API]
STEADY = [getattr(steady, name) for name in steady.__all__]


def pole_model(skill, timestep=10_000, env=None, **settings):
    """A linear PPO that balances the pole at a skill of 1, and drops it at once at -1."""
    model = small(PPO, env or short_pole(), {"net_arch": []}, **settings).learn(16)
    model.policy.action_net.weight.data[:] = torch.tensor([[0.0] * 4, [0, 1, 10, 3]]) * skill
    model.policy.action_net.bias.data.zero_()
    model.ep_info_buffer.clear()
    model.num_timesteps = timestep
    return model


@pytest.mark.parametrize(
    "algorithm", [*ALGORITHMS, RecurrentPPO, *OURS, *STEADY], ids=lambda cls: cls.__module__[:24]
)
def test_each_algorithm_is_found_and_measured(algorithm):
    def env():
        return Noise(continuous=issubclass(algorithm, tuple(CRITICS)))

    options = ({"lstm_hidden_size": 4}, "MlpLstmPolicy") if algorithm is RecurrentPPO else ()
    small(algorithm, env(), *options).learn(32).save("model")
    [[checkpoint]] = inspect_checkpoints("model.zip", env, progress=False).runs
    assert (checkpoint.algorithm, checkpoint.timestep) == (algorithm, 32)
    assert checkpoint.summary.measured >= 8
    assert np.isfinite(checkpoint.summary.q[0])


def test_images_in_a_dict_with_their_buffer():
    model = small(DQN, Noise("dict"), buffer_size=100).learn(32)
    model.save_replay_buffer("buffer")
    assert inspected(model, lambda: Noise("dict"), buffer="buffer").measured


def test_nothing_is_changed_or_announced(tmp_path, caplog, capsys):
    model = small(DQN, short_pole(), tensorboard_log="runs", verbose=1).learn(40)
    model.q_net.q_net[-1].bias.data += 1e4
    model.save("model")
    capsys.readouterr()

    def state():
        generators = random.getstate(), np.random.get_state()[1], torch.get_rng_state().numpy()
        return contents(tmp_path), generators[0], *(part.tobytes() for part in generators[1:])

    before = state()
    first, second = (str(inspect_checkpoints("model", short_pole)) for _ in range(2))
    assert state() == before
    assert first == second
    assert "Divergence by timestep 40" in first
    output = capsys.readouterr()
    assert (output.out, caplog.records) == ("", [])
    assert "model.zip (1 of 1)" in output.err


def test_a_good_model_has_no_fault_and_the_summary_says_what_it_cannot_tell():
    summary = inspected(pole_model(1))
    assert (summary.status, summary.greedy_return) == ("healthy", 100)
    assert 10 < summary.random_return < 40
    assert "Cannot tell" in dict(summary.rows())


def test_a_model_that_is_no_better_than_chance_has_its_setting_blamed():
    summary = inspected(pole_model(-1, learning_rate=1e-7))
    assert (kinds(summary)[-1], summary.cause) == ("no_learning", Cause.LOW_RATE)
    assert "or has lost all" in summary.findings[-1].evidence
    assert "learning_rate=0.0003" in str(summary)


def test_a_fall_between_checkpoints_is_a_collapse():
    model = pole_model(1, 10_000)
    model.save("best")
    model.learn(16, reset_num_timesteps=False).policy.load_state_dict(
        pole_model(-1).policy.state_dict()
    )
    model.num_timesteps = 20_000
    model.save("final")
    inspection = inspect_checkpoints(["final", "best"], short_pole, progress=False)
    [[best, final]] = inspection.runs
    assert (kinds(best.summary), kinds(final.summary)[-1]) == ([], "collapse")
    assert (best.new_actions, final.new_actions) == (None, 1)
    assert str(inspection).splitlines()[1].split()[:3] == ["best.zip", "10,000", "100"]


def test_checkpoints_of_other_runs_are_kept_apart():
    pole_model(1, 10_000).save("one")
    pole_model(-1, 20_000, seed=1).save("other")
    pole_model(-1, 30_000).save("longer")
    inspection = inspect_checkpoints(".", short_pole, progress=False)
    assert [len(run) for run in inspection.runs] == [1, 1, 1]
    assert "ollapse" not in str(inspection)
    with pytest.raises(ValueError, match="3 runs"):
        _ = inspection.summary


def test_the_saved_episodes_show_a_fall():
    model = pole_model(-1)
    model.ep_info_buffer.extend({"r": length, "l": length} for length in [100] * 60 + [9] * 40)
    assert kinds(inspected(model))[-1] == "collapse"


def test_a_model_that_plays_far_worse_than_it_trained_is_not_called_sound():
    model = pole_model(-1)
    model.ep_info_buffer.extend([{"r": 100, "l": 100}] * 100)
    summary = inspected(model)
    assert summary.status != "healthy"
    assert "not the environment of training" in " ".join(str(summary).split())


@pytest.mark.parametrize("algorithm", [DQN, PPO, TD3])
def test_nan_weights_are_reported(algorithm):
    def env():
        return Noise(continuous=algorithm is TD3)

    model = small(algorithm, env()).learn(32)
    next(model.policy.parameters()).data.fill_(np.nan)
    summary = inspected(model, env)
    assert (kinds(summary)[0], summary.cause) == ("divergence", Cause.BAD_DATA)
    assert summary.greedy_return is None


@pytest.mark.parametrize("field", ["observations", "rewards"])
def test_bad_data_is_found_in_the_environment(field):
    steps = itertools.count()

    class Broken(gymnasium.Wrapper):
        def step(self, action):
            step = list(super().step(action))
            step[field == "rewards"] *= np.nan if next(steps) == 7 else 1
            return tuple(step)

    [first, *_] = inspected(pole_model(1), lambda: Broken(short_pole())).findings
    assert (first.kind, first.evidence.split()[-1]) == ("bad_data", f"{field}.")


def test_schedules_stay_where_they_were_saved(monkeypatch):
    rates = []

    def step(optimizer, *_, real=torch.optim.Adam.step):
        rates.append(optimizer.param_groups[0]["lr"])
        return real(optimizer)

    model = small(DQN, short_pole(), learning_rate=lambda left: 1e-3 * left)
    model.learn(80, CheckpointCallback(40, "."))
    monkeypatch.setattr(torch.optim.Adam, "step", step)
    inspect_checkpoints("rl_model_40_steps", short_pole, progress=False)
    np.testing.assert_allclose(rates, [1e-3 * 41 / 80] * 8)
    rates.clear()
    assert "nearly run out" in " ".join(inspected(model).info.notes)
    np.testing.assert_allclose(rates, [1e-4] * 8)


@pytest.fixture
def _files(tmp_path, _short_inspections):
    small(PPO).learn(16).save("ppo")
    ARS("MlpPolicy", "Pendulum-v1").save("ars")
    for name, model in {
        "dqn": small(DQN),
        "sac": small(SAC, VecNormalize(make_vec_env("Pendulum-v1"))),
        "normalised": small(PPO, VecNormalize(make_vec_env("CartPole-v1"))),
    }.items():
        model.learn(16).save(name)
        if statistics := model.get_vec_normalize_env():
            statistics.save(f"{name}_statistics.pkl")
        if name != "normalised":
            model.save_replay_buffer(f"{name}_buffer")
    small(interference_sb3.FQI).save("unmarked", exclude=["saved_as"])
    for name in ("dqn.zip", "dqn_buffer.pkl", "normalised_statistics.pkl"):
        (tmp_path / f"cut_{name}").write_bytes((tmp_path / name).read_bytes()[:300])
    with zipfile.ZipFile("other.zip", "w") as archive:
        archive.writestr("notes.txt", "")
    (tmp_path / "logs" / "run").mkdir(parents=True)
    (tmp_path / "logs" / "run" / "model.zip").touch()


@pytest.mark.usefixtures("_files")
def test_bad_input_gets_one_line(capsys):
    for arguments, message in {
        "ppo.zip gone.zip": "no file gone.zip",
        "logs": "such as logs/run",
        "cut_dqn.zip": "cut_dqn.zip is cut off",
        "other.zip": "other.zip cannot be read as a model",
        "ars.zip": "no value network",
        "unmarked.zip": "--algo dqn, fqi or api",
        "ppo.zip --algo nothing": "no module:Class",
        "ppo.zip --env CartPol-v1": "Did you mean: `CartPole`",
        "ppo.zip --env gone:make": "No module named 'gone'",
        "ppo.zip --env ./task.py:make": "is no module's name",
        "ppo.zip --env gymnasium:make": "needs no arguments",
        "ppo.zip --env math:pi": "needs no arguments",
        "dqn.zip --algo stable_baselines3:PPO": "not saved by a PPO",
        "ppo.zip --env Acrobot-v1": "shape (4,), but the environment has Box of the shape (6,)",
        "ppo.zip --buffer dqn_buffer.pkl": "has no replay buffer",
        "dqn.zip --buffer gone.pkl": "no file gone.pkl",
        "dqn.zip --buffer cut_dqn_buffer.pkl": "cannot be read as a replay buffer",
        "dqn.zip --buffer sac_buffer.pkl": "is not the buffer of dqn.zip",
        "dqn.zip --vecnormalize dqn_buffer.pkl": "it holds a ReplayBuffer",
        "normalised.zip": "Give its file with --vecnormalize",
        "normalised.zip --vecnormalize cut_normalised_statistics.pkl": "cannot be read",
        "normalised.zip --vecnormalize sac_statistics.pkl": "this environment's VecNormalize",
        "ppo.zip --vecnormalize normalised_statistics.pkl": "trained without VecNormalize",
    }.items():
        with pytest.raises(SystemExit, match="1"):
            main(["inspect", "--env", "CartPole-v1", *arguments.split()])
        [line] = capsys.readouterr().err.splitlines()
        assert message in line
    with pytest.raises(ValueError, match="Name it with --env"):
        inspect_checkpoints("ppo.zip")
    assert inspect_checkpoints("unmarked", "CartPole-v1", algorithm="fqi").summary


def test_the_help_warns_of_pickles_and_does_not_wait_for_torch():
    code = "from interference_monitor.cli import main; main(['inspect', '--help'])"
    command = [sys.executable, "-X", "importtime", "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "only those that you trust" in " ".join(result.stdout.split())
    assert "argparse" in result.stderr
    assert "torch" not in result.stderr
    assert "numpy" not in result.stderr
