"""How much of good advice's gain the gate keeps, and how much of bad advice's harm it removes.

The gate was designed on Catch, Pendulum and CartPole, with other seeds. Its fade for off-policy
models was also fitted to DQN on Acrobot, so that set-up has later seeds.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks import tables
from benchmarks.parallel import on_all_cores
from benchmarks.transfer_tasks import agent, greedy_return, record
from interference_monitor.studies import mean
from interference_sb3 import AuxiliaryLossCallback, DistillationLoss, ImitationLoss, internals

SEEDS, LATER_SEEDS = range(2, 10), range(10, 18)
STEPS = {
    ("Catch", "PPO"): 32_768,
    ("Catch", "DQN"): 28_000,
    ("Acrobot", "PPO"): 32_768,
    ("Acrobot", "DQN"): 24_000,
    ("Pendulum", "PPO"): 49_152,
    ("Pendulum", "SAC"): 18_000,
}
WITH_DEMONSTRATIONS = [("Catch", "PPO"), ("Acrobot", "DQN"), ("Pendulum", "SAC")]
DEMONSTRATED_STEPS = 5_000


class Case(NamedTuple):
    task: str
    algorithm: str
    quality: str = ""
    kind: str = ""
    gate: str = ""


COMPARISONS = [
    *(Case(*setup, "", "teacher", "returns") for setup in STEPS),
    *(Case(*setup, "", "demonstrations", "returns") for setup in WITH_DEMONSTRATIONS),
]
CASES = [
    *(Case(*setup) for setup in STEPS),
    *(Case(*setup, "mediocre", "teacher", "returns") for setup in STEPS),
    *dict.fromkeys(
        case._replace(quality=quality, gate=gate)
        for case in COMPARISONS
        for quality in ("good", "bad")
        for gate in ("always", case.gate)
    ),
]


def seeds(case: Case) -> range:
    return LATER_SEEDS if case[:2] == ("Acrobot", "DQN") else SEEDS


def run(_workloads: list[str], scale: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        tasks = list(dict.fromkeys(task for task, _ in STEPS))
        tables.header("The teachers' greedy returns", "Task", "Good", "Mediocre", "Bad")
        for row in on_all_cores(partial(train_teachers, folder, scale), tasks):
            tables.row(*row)
        runs = [(case, seed) for case in CASES for seed in seeds(case)]
        results = on_all_cores(partial(advised, folder, scale), runs)
        report({case: [next(results) for _ in seeds(case)] for case in CASES})


def report(results: dict[Case, list[dict[str, Any]]]) -> None:
    def column(case: Case, name: str = "mean") -> np.ndarray:
        return np.array([result[name] for result in results[case]])

    names = "Good, always", "Good, gated", "Gain kept", "Bad, always", "Bad, gated", "Harm removed"
    tables.header("Mean returns", "Task", "Algorithm", "Advice", "None", *names)
    for case in COMPARISONS:
        alone, cells = column(Case(*case[:2])), []
        for quality in ("good", "bad"):
            gated = column(case._replace(quality=quality))
            always = column(case._replace(quality=quality, gate="always"))
            start, goal = (alone, always) if quality == "good" else (always, alone)
            cells += [f"{always.mean():.4g}", f"{gated.mean():.4g}", _share(start, gated, goal)]
        tables.row(*case[:2], case.kind, f"{alone.mean():.4g}", *cells)
    names = "Final, none", "Final, mediocre", "Difference", "Difference of the mean returns"
    tables.header("A mediocre teacher", "Task", "Algorithm", *names)
    for setup in STEPS:
        cases = Case(*setup), Case(*setup, "mediocre", "teacher", "returns")
        alone, taught = (column(case, "final") for case in cases)
        gains = (f"{mean(gain)}" for gain in (taught - alone, column(cases[1]) - column(cases[0])))
        tables.row(*setup, f"{alone.mean():.3g}", f"{taught.mean():.3g}", *gains)


def _share(start: np.ndarray, reached: np.ndarray, goal: np.ndarray) -> str:
    """Of the way from `start` to `goal`, with an interval from resampling the seeds."""

    def share(covered: np.ndarray, way: np.ndarray, axis: int = -1) -> Any:
        return covered.mean(axis) / way.mean(axis)

    columns = reached - start, goal - start
    interval = stats.bootstrap(columns, share, paired=True, method="percentile", rng=0)
    return "{:.0%} ({:.0%} to {:.0%})".format(share(*columns), *interval.confidence_interval)


class Returns(BaseCallback):
    """Gives each timestep the return of the training episode that it was part of."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed, self._episodes = seed, []

    def _on_training_start(self) -> None:
        # With or without a trial before, a seed's run meets the same episodes.
        self.training_env.seed(self._seed)
        internals.start_new_episodes(self.model)

    def _on_step(self) -> bool:
        for env in np.flatnonzero(self.locals["dones"]):
            episode = self.locals["infos"][env]["episode"]
            self._episodes.append((env, self.n_calls - episode["l"], episode["r"]))
        return True

    def curve(self) -> np.ndarray:
        """An unfinished episode gets the return of the one before."""
        returns = np.full((self.n_calls, self.model.n_envs), np.nan)
        for env, began, value in self._episodes:
            returns[began:, env] = value
        return returns.ravel()


def train_teachers(folder: str, scale: float, task: str) -> list[str]:
    """The good one is the best checkpoint of a long run, and the mediocre one is half as far.

    The bad one is the good one with its actions mirrored.
    """
    model, returns, row = agent(task, "PPO", 50), [], [task]
    for index in range(25):
        returns.append(greedy_return(model, task))
        model.save(Path(folder, f"{task}{index}.zip"))
        model.learn(scale * STEPS[task, "PPO"] * (1 + index) / 100, reset_num_timesteps=False)
    best = np.argmax(returns)
    half = np.abs(np.array(returns) - (min(returns) + max(returns)) / 2).argmin()
    for quality, index in (("good", best), ("mediocre", half), ("bad", best)):
        teacher = PPO.load(Path(folder, f"{task}{index}.zip"), device="cpu")
        for parameter in teacher.policy.action_net.parameters() if quality == "bad" else ():
            parameter.data = parameter.data.flip(0) if len(parameter) > 1 else -parameter.data
        teacher.save(Path(folder, f"{task}-{quality}.zip"))
        row.append(f"{greedy_return(teacher, task):.4g}")
    return row


def advised(folder: str, scale: float, run: tuple[Case, int]) -> dict[str, Any]:
    """The steps of a trial are charged to the run: they earn what an untrained model does."""
    (task, algorithm, quality, kind, gate), seed = run
    steps, returns, callbacks = round(scale * STEPS[task, algorithm]), Returns(seed), []
    if quality:
        teacher = PPO.load(Path(folder, f"{task}-{quality}.zip"), device="cpu")
        if kind == "teacher":
            loss = DistillationLoss(teacher)
        else:
            loss = ImitationLoss(record(teacher, task, DEMONSTRATED_STEPS, 1_000 + seed))
        callbacks.append(AuxiliaryLossCallback(loss, gate=gate))
    model = agent(task, algorithm, seed, steps).learn(steps, [returns, *callbacks])
    curve, trial = returns.curve(), sum(callback.trial_steps for callback in callbacks)
    curve = np.concatenate([np.full(trial, curve[:400].mean()), curve])[:steps]
    return {
        "mean": curve.mean(),
        "final": greedy_return(model, task),
        "curve": [part.mean() for part in np.array_split(curve, 10)],
        "trial": trial,
    }
