"""`inspect` on real checkpoints. Their weights are set by hand, so that no test needs luck."""

import itertools
import pickle
import random
import subprocess
import sys
import textwrap
import zipfile
import zlib
from importlib import import_module
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import ARS, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback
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

import interference_sb3
from environments import Noise
from interference_monitor.cli import main
from interference_monitor.diagnosis import Cause
from interference_sb3 import inspect_checkpoints, steady
from interference_sb3.greedy.rollouts import random_actions
from interference_sb3.inspection import trial
from interference_sb3.inspection.files import Skimmed
from runs import ALGORITHMS, CRITICS, small

OURS = [interference_sb3.DQN, interference_sb3.FQI, interference_sb3.API]
STEADY = [getattr(steady, name) for name in steady.__all__]


@pytest.fixture(autouse=True)
def _short_trials(monkeypatch, tmp_path):
    for name, value in {"GATHERED": 120, "_UPDATES": 8, "_PLAYED_STEPS": 100}.items():
        monkeypatch.setattr(trial, name, value)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def short_pole(scale=1.0):
    env = gymnasium.make("CartPole-v1", max_episode_steps=100)
    space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    return gymnasium.wrappers.TransformObservation(env, lambda seen: scale * seen, space)


def pole_model(skill, timestep=10_000, env=None, **settings):
    """A linear PPO that balances the pole at a skill of 1, and drops it at once at -1."""
    model = small(PPO, env or short_pole(), {"net_arch": []}, **settings).learn(16)
    model.policy.action_net.weight.data[:] = torch.tensor([[0.0] * 4, [0, 1, 10, 3]]) * skill
    model.policy.action_net.bias.data.zero_()
    model.ep_info_buffer.clear()
    model.num_timesteps = timestep
    return model


def inspected(model, env=short_pole, **options):
    model.save("model")
    return inspect_checkpoints("model", env, progress=False, **options).summary


def kinds(summary):
    return [finding.kind for finding in summary.findings]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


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


def test_bad_data_is_found_in_a_buffer():
    model = small(DQN, short_pole()).learn(40)
    model.replay_buffer.rewards[7] = np.nan
    model.save_replay_buffer("buffer")
    assert "bad_data" not in kinds(inspected(model))
    assert kinds(inspected(model, buffer="buffer.pkl"))[0] == "bad_data"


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


def test_a_large_buffer_is_checked_without_its_data_and_refused_before_any_episode(monkeypatch):
    model = small(DQN, buffer_size=200_000).learn(32)
    model.replay_buffer.observations[-1] = 7
    model.save_replay_buffer("buffer")
    seen, load = [], DQN.load_replay_buffer

    def noting(model, source):
        load(model, source)
        seen.append(isinstance(source, Skimmed) or model.replay_buffer.observations[-1].mean())

    monkeypatch.setattr(DQN, "load_replay_buffer", noting)
    assert inspected(model, "CartPole-v1", buffer="buffer").measured
    assert seen == [True, 7]
    file = Path("buffer.pkl")
    file.write_bytes(file.read_bytes()[:2_000_000])
    monkeypatch.setattr(trial, "play", None)
    with pytest.raises(ValueError, match="cannot be read as a replay buffer"):
        inspected(model, "CartPole-v1", buffer="buffer")


def test_skimming_reads_all_but_large_arrays():
    array, few = np.random.default_rng(0).random(500_000), np.arange(50_000)
    with Path("arrays").open("wb") as file:  # `dumps` would leave a copy in freed memory.
        pickle.dump([array, few], file, pickle.HIGHEST_PROTOCOL)
    with Skimmed(Path("arrays")) as file:
        skimmed, kept = pickle.load(file)
    assert skimmed.shape == array.shape
    assert (skimmed == array).mean() < 0.5
    np.testing.assert_array_equal(kept, few)


class Compressed(ReplayBuffer):
    def __getstate__(self):
        return zlib.compress(pickle.dumps(vars(self)), level=0)

    def __setstate__(self, state):
        vars(self).update(pickle.loads(zlib.decompress(state)))


def test_a_buffer_that_cannot_be_skimmed_is_not_refused():
    model = small(DQN, buffer_size=100_000, replay_buffer_class=Compressed).learn(32)
    model.save_replay_buffer("buffer")
    assert inspected(model, "CartPole-v1", buffer="buffer").measured


def test_a_checkpoints_own_statistics_and_buffer_are_found():
    def env():
        return short_pole(1e5)

    saver = CheckpointCallback(64, "saved", save_replay_buffer=True, save_vecnormalize=True)
    model = small(DQN, VecNormalize(make_vec_env(env, 2))).learn(130, saver)
    summary = inspect_checkpoints("saved", env, progress=False).summary
    assert summary.buffer.name == "rl_model_replay_buffer_128_steps.pkl"
    assert "bad_scale" not in kinds(summary)
    assert "bad_scale" in kinds(inspected(model, env))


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


@pytest.fixture
def _files(tmp_path):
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


def test_the_help_warns_of_pickles_and_does_not_wait_for_torch():
    code = "from interference_monitor.cli import main; main(['inspect', '--help'])"
    command = [sys.executable, "-X", "importtime", "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "only those that you trust" in " ".join(result.stdout.split())
    assert "argparse" in result.stderr
    assert "torch" not in result.stderr
    assert "numpy" not in result.stderr
