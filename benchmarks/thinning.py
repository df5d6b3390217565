"""What measuring only a share of the updates does to the tails, on runs that measured all."""

import numpy as np

from benchmarks import tables
from benchmarks.parallel import on_all_cores
from benchmarks.workloads import WORKLOADS
from interference_monitor import History, measures
from interference_monitor.diagnosis import summarise
from interference_monitor.sampling.schedule import Schedule
from interference_monitor.sampling.statistics import UpdateSample
from interference_sb3 import InterferenceCallback

# The tail's one constant was chosen on other runs: `paper` on both tasks, and `zoo` on CartPole.
CASES = [
    ("zoo", "Acrobot-v1", 24_000),
    ("deep", "Acrobot-v1", 16_000),
    ("soft", "MountainCar-v0", 40_000),
    ("ppo", "CartPole-v1", 30_000),
]
SHARES = (6, 12, 25, 50)
DRAWS = 12
WINDOW_UPDATES = 1_000


def run(names: list[str], scale: float) -> None:
    cases = [(name, env, round(steps * scale)) for name, env, steps in CASES if name in names]
    histories = list(on_all_cores(_whole_history, cases))
    tables.header(
        "Over the figure from all updates: mean, and root-mean-square error",
        *("One update in", "Tail curve", "Tails of iterations", "Across iterations"),
    )
    for one_in in SHARES:
        ratios = np.array(
            [
                _figures(_thinned(whole, one_in, seed)) / _figures(whole)
                for whole in histories
                for seed in range(DRAWS)
            ]
        )
        errors = np.sqrt(np.square(ratios - 1).mean(axis=0))
        cells = zip(ratios.mean(axis=0), errors, strict=True)
        tables.row(one_in, *(f"{mean:.2f}, {error:.0%}" for mean, error in cells))


def _whole_history(case: tuple[str, str, int]) -> History:
    name, env, steps = case
    callback = InterferenceCallback(measure_every=1, probe_size=192, companions=False)
    WORKLOADS[name].on(env).model().learn(steps, callback=callback)
    return callback.history


def _thinned(whole: History, one_in: int, seed: int) -> History:
    schedule, packed = Schedule(np.random.default_rng(seed)), whole.packed_updates()
    packed["one_in"] = one_in
    history = History(whole.info)
    history.add_updates(packed[[schedule.measures_next(one_in) for _ in packed]])
    return history


def _figures(history: History) -> np.ndarray:
    packed = history.packed_updates()
    windows, tails = (packed["update"] - 1) // WINDOW_UPDATES, []
    for inside in (packed[windows == window] for window in np.unique(windows)):
        harm = measures.pointwise_interference(inside["blocks"].sum(axis=1))
        tails.append(
            UpdateSample(inside["update"], inside["one_in"]).tail_mean(harm).weights @ harm
        )
    of_iterations = history.iterations["interference"].mean()
    return np.array([np.mean(tails), of_iterations, summarise(history).interference])
