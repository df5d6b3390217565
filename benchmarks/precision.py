"""The default against the truth: the error of an update, the tails, and the error bars."""

import logging
from collections.abc import Sequence
from statistics import NormalDist, geometric_mean
from typing import NamedTuple

import numpy as np

from benchmarks import tables
from benchmarks.parallel import on_all_cores
from benchmarks.truth import Truth
from benchmarks.workloads import WORKLOADS
from interference_monitor import History, measures
from interference_sb3 import InterferenceCallback

UNIFORM_ROWS = 1_000
Z_90 = NormalDist().inv_cdf(0.95)
CURVES = ("tail", "mean", "block/trunk", "block/head", "squared_td_error", "q")


class Case(NamedTuple):
    workload: str
    env: str
    steps: int
    seed: int = 0
    monitors: int = 12
    checked_updates: int = 160
    reference_probe: int = 1_024
    """For the monitor that measures every update."""


# Rules and constants were chosen on seed 7.
CASES = [
    Case("default", "CartPole-v1", 80_000),
    Case("default", "Acrobot-v1", 80_000),
    Case("default", "Acrobot-v1", 50_000, seed=1),
    Case("zoo", "CartPole-v1", 30_000),
    Case("zoo", "Acrobot-v1", 30_000),
    Case("zoo", "Acrobot-v1", 30_000, seed=1),
    Case("paper", "CartPole-v1", 20_000),
    Case("paper", "Acrobot-v1", 20_000),
    Case("deep", "Acrobot-v1", 24_000),
    Case("soft", "MountainCar-v0", 40_000),
    Case("quantile", "Acrobot-v1", 10_000, checked_updates=80, reference_probe=512),
    Case("sac", "Pendulum-v1", 6_000, checked_updates=100, reference_probe=768),
    Case("td3", "Pendulum-v1", 5_000, checked_updates=100, reference_probe=768),
    Case("ppo", "CartPole-v1", 40_960),
    Case("normalised", "Pendulum-v1", 49_152),
    Case("a2c", "CartPole-v1", 30_000),
    Case("pixels", "Catch", 20_480, checked_updates=100),
    Case("atari", "PongNoFrameskip-v4", 6_000, monitors=6, checked_updates=30, reference_probe=128),
]


def run(names: list[str], scale: float) -> None:
    cases = [c._replace(steps=round(c.steps * scale)) for c in CASES if c.workload in names]
    tables.header(
        "Precision",
        *("Workload", "Task", "Seed", "Measured", "Error", "Median update", "Updates covered"),
        *("Curves covered", "Tail covered", "No tail yet"),
        *("Tail curve", "Tails of iterations", "Across iterations", "Mean"),
    )
    ratios = []
    for case, (share, ratio, cells) in zip(cases, on_all_cores(measure, cases), strict=True):
        task = case.env.partition("-")[0].removesuffix("NoFrameskip")
        tables.row(f"`{case.workload}`", task, case.seed, f"{share:.1%}", f"{ratio:.2f}", *cells)
        ratios.append(ratio)
    if ratios:
        print(f"\nGeometric mean of the errors: {geometric_mean(ratios):.2f}")


def measure(case: Case) -> tuple[float, float, list[str]]:
    """The share of updates that the default measures, its error, and the other cells."""
    logging.getLogger("interference_monitor").disabled = True
    monitors = [InterferenceCallback(seed=s, name=f"s{s}") for s in range(case.monitors)]
    every_update = InterferenceCallback(
        reservoir_size=2 * case.steps,
        probe_size=case.reference_probe,
        measure_every=1,
        seed=case.monitors,
        companions=False,
    )
    truth = Truth(monitors, every_update, case.checked_updates)
    model = WORKLOADS[case.workload].on(case.env).model(seed=case.seed)
    model.learn(case.steps, callback=[every_update, *monitors, truth])
    histories, whole = [monitor.history for monitor in monitors], every_update.history
    ratio, median, covered = _errors(truth, histories, draws=4 if hasattr(model, "actor") else 1)
    points = [_points(history, whole) for history in histories]
    estimates, true, errors = np.concatenate(points, axis=1)
    inside = np.where(np.isfinite(errors), abs(estimates - true) <= Z_90 * errors, np.nan)
    coverage = [np.nanmean(inside), np.nanmean(inside[:, 0]), np.isnan(estimates[:, 0]).mean()]
    summaries, exact = [monitor.summary() for monitor in monitors], every_update.summary()
    tails = [
        [(np.nansum(ours[:, 0]), all_[~np.isnan(ours[:, 0]), 0].sum()) for ours, all_, _ in points],
        [(_mean_over_iterations(history), _mean_over_iterations(whole)) for history in histories],
        [(summary.interference, exact.interference) for summary in summaries],
        [(summary.mean_interference, exact.mean_interference) for summary in summaries],
    ]
    cells = [f"{median:.2f}", *(f"{share:.0%}" for share in (covered, *coverage))]
    cells += map(_spread, tails)
    return float(np.mean([m.summary().measured_share for m in monitors])), ratio, cells


def _errors(truth: Truth, histories: Sequence[History], draws: int) -> tuple[float, float, float]:
    """The ratios of root-mean-square and of median errors, and the 90% intervals' coverage."""
    rows, measured = [], [history.updates for history in histories]
    for number, changes in truth.changes(draws):
        count, drawn = changes.shape[1], min(UNIFORM_ROWS, changes.shape[1])
        noise = changes.var(axis=0, ddof=1).mean() if draws > 1 else 0
        spread = changes.mean(axis=0).var(ddof=1) - noise / draws
        # Exact, for rows that are drawn without replacement and get one noisy target each.
        uniform = spread * (1 / drawn - 1 / count) + noise / drawn + noise / draws / count
        for table in measured:
            for row in np.flatnonzero(table["update"] == number):
                error = table["accuracy_change"][row] - changes.mean()
                rows.append((abs(error), uniform, table["stderr"][row], table["one_in"][row]))
    errors, uniform, stderrs, one_in = np.array(rows).T
    ratios = errors[uniform > 0] / np.sqrt(uniform[uniform > 0]) / NormalDist().inv_cdf(0.75)
    return (
        float(np.sqrt(one_in @ errors**2 / (one_in @ uniform))),
        float(np.quantile(ratios, 0.5, weights=one_in[uniform > 0], method="inverted_cdf")),
        float(np.mean((errors <= Z_90 * stderrs)[stderrs > 0])),
    )


def _points(history: History, whole: History) -> np.ndarray:
    """Estimates, values from all updates, and the errors of their gaps: (3, windows, curves)."""
    ours, fine, updates = history.windows, whole.windows, whole.updates
    points = []
    for row, (start, end) in enumerate(zip(ours["since"], ours["timestep"], strict=True)):
        inside = (start < updates["timestep"]) & (updates["timestep"] <= end)
        harm = {
            name: measures.pointwise_interference(updates[f"accuracy_change{name}"][inside])
            for name in ("", "/trunk", "/head")
        }
        shares = np.histogram(updates["timestep"][inside], np.append(0, fine["timestep"]) + 0.5)[0]
        shares = shares / shares.sum()
        true = [measures.tail_mean(harm[""]), harm[""].mean()]
        true += [measures.tail_mean(harm["/trunk"]), measures.tail_mean(harm["/head"])]
        true += [shares @ fine["squared_td_error"], shares @ fine["q"]]
        errors = [
            np.linalg.norm([ours[f"stderr/{name}"][row], *(shares * fine[f"stderr/{name}"])])
            for name in CURVES
        ]
        points.append([[ours[name][row] for name in CURVES], true, errors])
    return np.array(points).swapaxes(0, 1)


def _mean_over_iterations(history: History) -> float:
    table = history.iterations
    known = ~np.isnan(table["interference"])
    if table["measured"][-1] < 5 and len(known) > 1:  # Training ended just after a sync.
        known[-1] = False
    updates = table["iterations"][known]
    return float(updates @ table["interference"][known] / updates.sum()) if known.any() else np.nan


def _spread(pairs: list[tuple[float | None, float]]) -> str:
    """Of our figures over the true ones. In some runs no update does any harm."""
    if not all(true for _, true in pairs):
        return "no harm"
    ratios = [np.nan if ours is None else ours / true for ours, true in pairs]
    return f"{np.nanmean(ratios):.2f} ± {np.nanstd(ratios, ddof=1):.2f}"
