"""Each call and command beside the least that its job takes, on an input and on ten times that."""

import io
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor

from benchmarks import long_runs, tables
from interference_monitor import History, read_record
from interference_monitor.diagnosis import plot, summarise
from interference_monitor.diagnosis.alarms import new_findings
from interference_sb3 import ForgettingCallback

_COMMAND = "from interference_monitor.cli import main; main()"
_PLAIN_REPORT = """
import io, json, pathlib, sys
from matplotlib.figure import Figure
folder = pathlib.Path(sys.argv[1])
for path in folder.rglob("*.jsonl"):
    entries = [json.loads(line) for line in path.open("rb")]
for _ in range((folder / "report.html").read_text("utf-8").count('<g id="figure_1">')):
    figure = Figure(figsize=(3.7, 2.3))
    figure.subplots().plot([entry["window"]["tail"] for entry in entries[1:]])
    figure.savefig(io.StringIO(), format="svg")
"""
_PLAIN_INSPECTION = """
import pathlib, sys, stable_baselines3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
folder, algorithm, task = sys.argv[1:]
for path in pathlib.Path(folder).glob("*.zip"):
    model = getattr(stable_baselines3, algorithm).load(path, make_vec_env(task))
    for buffer in path.parent.glob("*.pkl"):
        model.load_replay_buffer(buffer)
    evaluate_policy(model, model.env)
    model.learn(3_000 if algorithm != "SAC" else 128, reset_num_timesteps=False)
"""
_PLAIN_STUDY = """
import sys, pathlib
from interference_sb3.studies import train
for seed in range(int(sys.argv[2])):
    folder = pathlib.Path(sys.argv[1], str(seed))
    train(seed=seed, folder=folder, env="CartPole-v1", algorithm="FQI", timesteps=200)
"""
_SPEC = 'seeds = {}\n[settings]\nenv = "CartPole-v1"\nalgorithm = "FQI"\ntimesteps = 200\n'


class Pair(NamedTuple):
    interface: str
    size: str
    ours: Callable[[], object]
    baseline: Callable[[], object]
    rounds: int = 3


def run(_workloads: list[str], _scale: float) -> None:
    torch.set_num_threads(1)
    tables.header("Interfaces, 1 thread", "Interface", "Input", "Milliseconds", "Over the baseline")
    with tempfile.TemporaryDirectory() as name:
        folder, short = Path(name), long_runs.short_run()
        for pairs in (
            _starts(),
            _histories(folder / "histories", short),
            _reports(folder / "reports", short),
            _inspections(folder / "models"),
            _studies(folder),
            _evaluations(),
        ):
            for pair in pairs:
                _show(pair)


def _show(pair: Pair) -> None:
    """The two take turns, and the quickest round of each counts."""
    rounds = [[_seconds(pair.ours), _seconds(pair.baseline)] for _ in range(pair.rounds)]
    ours, baseline = np.min(rounds, axis=0)
    milliseconds = float(f"{1e3 * ours:.2g}")
    tables.row(pair.interface, pair.size, f"{milliseconds:,g}", f"{ours / baseline:.2f}")


def _seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def _python(code: str, *arguments: object) -> Callable[[], object]:
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return partial(subprocess.run, command, check=True, capture_output=True)


def _starts() -> Iterator[Pair]:
    yield Pair("`--help`", "", _python(_COMMAND, "--help"), _python("import argparse"))
    for ours, theirs in (
        ("import interference_sb3", "import stable_baselines3"),
        ("from interference_monitor import read_record", "import numpy"),
    ):
        yield Pair(f"`{ours}`", "", _python(ours), _python(theirs), rounds=2)


def _histories(root: Path, short: History) -> Iterator[Pair]:
    update = partial(DQN("MlpPolicy", "CartPole-v1").learn(200).train, 1, 32)
    for windows in (100, 1_000):
        folder, size = root / str(windows), f"{windows:,} windows"
        long_runs.write_record(short, folder, windows, updates=500)
        history = read_record(folder)
        yield Pair("`read_record`", size, partial(read_record, folder), partial(_parse, folder))
        summary = partial(_printed_summary, history)
        yield Pair("`summary()`", size, summary, partial(_sort_updates, history))
        yield Pair("`plot()`", size, partial(_plot, history), partial(_plain_plot, history), 2)
        yield Pair("a live look", size, partial(new_findings, history, None, False), update, 20)


def _parse(folder: Path) -> None:
    for path in folder.glob("*.jsonl"):
        with path.open("rb") as lines:
            list(map(json.loads, lines))


def _printed_summary(history: History) -> str:
    return str(summarise(history))


def _sort_updates(history: History) -> None:
    np.sort(history.updates["interference"])


def _plot(history: History) -> None:
    plot(history).savefig(io.BytesIO(), format="png")


def _plain_plot(history: History) -> None:
    figure, windows = Figure(figsize=(9, 5.6), layout="constrained"), history.windows
    for axis, name in zip(figure.subplots(2, 2).flat, ("return", "tail", "q", "max"), strict=True):
        axis.plot(windows["timestep"], windows[name])
    figure.savefig(io.BytesIO(), format="png")


def _reports(root: Path, short: History) -> Iterator[Pair]:
    for runs in (3, 30):
        folder = root / str(runs)
        for seed in range(runs):
            place = folder / f"setting{seed // 5}" / f"DQN_{seed}"
            long_runs.write_record(short, place, windows=500, updates=500, seed=seed)
        ours = _python(_COMMAND, "report", folder, "-o", folder / "report.html")
        yield Pair("`report`", f"{runs} runs", ours, _python(_PLAIN_REPORT, folder), rounds=1)


def _inspections(root: Path) -> Iterator[Pair]:
    for algorithm, task, size, buffered in (
        (PPO, "CartPole-v1", "PPO", 0),
        (SAC, "Pendulum-v1", "SAC", 0),
        (DQN, "CartPole-v1", "DQN, a buffer of 1 million", 10**6),
        (DQN, "CartPole-v1", "DQN, a buffer of 10 million", 10**7),
    ):
        folder = root / size
        folder.mkdir(parents=True)
        options: Any = {"buffer_size": buffered} if buffered else {}
        model: Any = algorithm("MlpPolicy", task, seed=0, **options).learn(110)
        model.save(folder / "model")
        arguments = ["inspect", folder, "--env", task]
        if buffered:
            long_runs.fill(model.replay_buffer)
            model.save_replay_buffer(folder / "buffer")
            arguments += ["--buffer", folder / "buffer.pkl"]
        plain = _python(_PLAIN_INSPECTION, folder, algorithm.__name__, task)
        yield Pair("`inspect`", size, _python(_COMMAND, *arguments), plain, rounds=1)


def _studies(root: Path) -> Iterator[Pair]:
    for runs in (2, 20):
        spec = root / f"{runs}.toml"
        spec.write_text(_SPEC.format(runs))
        ours = _python(_COMMAND, "study", spec, "--out", root / f"study{runs}", "--workers", 1)
        plain = _python(_PLAIN_STUDY, root / f"loop{runs}", runs)
        yield Pair("`study`", f"{runs} runs", ours, plain, rounds=1)


def _evaluations() -> Iterator[Pair]:
    """Of an untrained policy. Only on MountainCar do all its episodes have the same length."""
    simulated = ["InvertedDoublePendulum-v5"] if find_spec("mujoco") else []
    for task in ("CartPole-v1", "MountainCar-v0", *simulated):
        model = PPO("MlpPolicy", task, seed=0).learn(0)
        for episodes in (10, 100):
            ours = partial(ForgettingCallback, task, n_eval_episodes=episodes)
            theirs = partial(_eval_callback, task, episodes)
            calls = (partial(_evaluate_once, model, make) for make in (ours, theirs))
            yield Pair("`ForgettingCallback`", f"{task}, {episodes} episodes", *calls, rounds=2)


def _eval_callback(task: str, episodes: int) -> EvalCallback:
    env = Monitor[Any, Any](gymnasium.make(task))
    return EvalCallback(env, n_eval_episodes=episodes, eval_freq=1, verbose=0)


def _evaluate_once(model: Any, make: Callable[[], BaseCallback]) -> None:
    """Ours evaluates when training starts, and SB3's at its first step."""
    callback = make()
    callback.init_callback(model)
    callback.on_training_start({}, {})
    callback.on_step()
