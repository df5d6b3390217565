"""Whether DQN keeps what it was pre-trained on, and what unlabelled observations add.

Learning values was designed on Catch and CartPole, and the use of unlabelled observations on all
tasks but Pendulum, each with other seeds.
"""

import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import ConvertCallback

from benchmarks import tables
from benchmarks.parallel import on_all_cores
from benchmarks.transfer_gate import DEMONSTRATED_STEPS, SEEDS, train_teachers
from benchmarks.transfer_tasks import TASKS, agent, greedy_return, record
from interference_monitor.studies import mean
from interference_sb3 import pretrain, random_observations

TARGETS = {"Catch": 0.8, "Acrobot": -120}
LONGEST, EVALUATED_EVERY, EVALUATIONS = 32_000, 1_024, 4
VARIANTS = ["none", "recorded rewards", "practice"]
LABELS = {
    ("Catch", "plain"): 1_000,
    ("Catch", "snow"): 2_000,
    ("Acrobot", "sensors"): 150,
    ("Pendulum", "sensors"): 500,
}
UNLABELLED_STEPS, SENSORS = 10_000, 256
OBJECTIVES = ["none", "succession"]


def values(_workloads: list[str], scale: float) -> None:
    report_values(_over_seeds(until_target, list(TARGETS), TARGETS, VARIANTS, scale))


def unlabelled(_workloads: list[str], scale: float) -> None:
    tasks = list(dict.fromkeys(task for task, _ in LABELS))
    report_unlabelled(_over_seeds(cloned, tasks, LABELS, OBJECTIVES, scale))


def _over_seeds(function: Any, tasks: list[str], setups: Any, variants: Any, scale: float) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        list(on_all_cores(partial(train_teachers, folder, scale), tasks))
        cases = [(setup, variant) for setup in setups for variant in variants]
        runs = [(*case, seed) for case in cases for seed in SEEDS]
        results = on_all_cores(partial(function, folder, scale), runs)
        return {case: np.array([next(results) for _ in SEEDS]) for case in cases}


def report_values(results: dict[Any, np.ndarray]) -> None:
    names = "Return before RL", "Lowest on the way", "Thousand steps", "Share", "Got there"
    tables.header("DQN after pretrain", "Task", "Pre-training", *names)
    for (task, variant), rows in results.items():
        before, lowest, steps, reached = rows.T
        share = steps.mean() / results[task, "none"][:, 2].mean()
        returns = f"{before.mean():.3g}", f"{lowest.mean():.3g}"
        tables.row(
            task, variant, *returns, f"{mean(steps / 1e3):.1f}", f"{share:.0%}", reached.sum()
        )


def report_unlabelled(results: dict[Any, np.ndarray]) -> None:
    names = "Return", "Gain", "Error of the actions", "Change"
    tables.header("Unlabelled observations", "Task", "Input", "Objective", *names)
    for (setup, objective), rows in results.items():
        pairs = zip(rows.T, (rows - results[setup, "none"]).T, strict=True)
        cells = ((f"{figure.mean():.3g}", f"{mean(change)}") for figure, change in pairs)
        tables.row(*setup, objective, *(cell for pair in cells for cell in pair))


def until_target(folder: str, scale: float, run: tuple[str, str, int]) -> list[float]:
    """Practice counts among the steps. A run that never gets there counts with its length."""
    (task, variant, seed), practice = run, 0
    model = agent(task, "DQN", seed, scale * LONGEST)
    if variant != "none":
        teacher = PPO.load(Path(folder, f"{task}-good.zip"), device="cpu")
        rows = record(teacher, task, DEMONSTRATED_STEPS, 1_000 + seed)
        shown = rows if variant == "recorded rewards" else (rows.observations, rows.actions)
        practice = pretrain(model, shown, progress=False).practice_steps
    before, returns = greedy_return(model, task), []

    def is_there() -> bool:
        return len(returns) >= EVALUATIONS and np.mean(returns[-EVALUATIONS:]) >= TARGETS[task]

    def goes_on(*_: Any) -> bool:
        if model.num_timesteps % EVALUATED_EVERY:
            return True
        returns.append(greedy_return(model, task))
        return not is_there()

    model.learn(scale * LONGEST, ConvertCallback(goes_on))
    return [before, min(returns, default=before), practice + model.num_timesteps, is_there()]


def cloned(folder: str, _scale: float, run: tuple[tuple[str, str], str, int]) -> list[float]:
    """The greedy return after pre-training, and how far the actions are from the teacher's.

    That is the share that differs, or the mean distance of continuous ones.
    """
    (task, kind), objective, seed = run
    teacher = PPO.load(Path(folder, f"{task}-good.zip"), device="cpu")
    states = np.array(random_observations(TASKS[task](), UNLABELLED_STEPS, 2_000 + seed))
    seen = partial(_seen, kind, states.std(axis=0), np.random.default_rng(seed))
    model = agent(task, "PPO", seed)
    if kind == "sensors":
        env = TASKS[task]()
        env.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (SENSORS,))
        model = PPO("MlpPolicy", env, seed=seed, device="cpu")
    shown = record(teacher, task, LABELS[task, kind], 1_000 + seed)
    tested = record(teacher, task, 1_000, 3_000 + seed).observations
    labelled, more = (seen(shown.observations), shown.actions), seen(states)
    pretrain(model, labelled, unlabelled=None if objective == "none" else more, progress=False)
    player = SimpleNamespace(
        predict=lambda rows, *_, **__: model.predict(seen(rows), deterministic=True),
        get_vec_normalize_env=lambda: None,
    )
    gaps = np.abs(player.predict(tested)[0] - teacher.predict(tested, deterministic=True)[0])
    return [greedy_return(player, task), (gaps if task == "Pendulum" else gaps > 0).mean()]


def _seen(kind: str, spread: np.ndarray, generator: np.random.Generator, rows: Any) -> np.ndarray:
    """Snow lights each pixel up to half. A sensor is a random mix of the state, with unit noise."""
    if kind == "snow":
        return np.maximum(rows, generator.integers(128, size=rows.shape, dtype=np.uint8))
    if kind == "sensors":
        mix = np.random.default_rng(0).normal(size=(len(spread), SENSORS)) / len(spread) ** 0.5
        readings = np.tanh(rows / spread @ mix)
        return (readings + generator.normal(size=readings.shape)).astype(np.float32)
    return rows
