"""The tables of docs/evidence/steady.md, from the studies' rows in results/steady.csv."""

import math
from functools import cache
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd

from benchmarks import tables
from interference_sb3 import steady
from interference_sb3.studies.pairs import PAIRS

RESULTS = Path(__file__).parent.parent / "docs" / "evidence" / "results" / "steady.csv"
FORGETTING_SHARE = 0.2


def run(_workloads: list[str], _scale: float) -> None:
    rows = pd.read_csv(RESULTS).fillna({"without": ""})
    plain = rows[~rows.monitored]
    forgetful = _comparison(plain)
    _ratios(plain, forgetful)
    _controls(plain, forgetful)
    _ablation(rows[rows.monitored])


def _comparison(rows: pd.DataFrame) -> list[str]:
    """Returns the pairs on which SB3's class forgets."""
    columns = "Seeds", "Stock lost", "Late return", "Fall", "Whole run"
    tables.header("Stock → steady", "Pair", *columns)
    forgetful = []
    for name, pair in PAIRS.items():
        stock, ours = _arms(rows, name, "stock", "steady")
        best = stock.best_return.mean()
        lost = (best - stock["return"].mean()) / (best - _random_return(pair.env))
        forgetful += [name] * int(lost >= FORGETTING_SHARE)
        late, whole = (
            f"{_mean(stock[column])} → {_mean(ours[column])}"
            for column in ("return", "whole_return")
        )
        fall = f"{_number(stock.fall.mean())} → {_number(ours.fall.mean())}"
        tables.row(_label(name), len(ours), f"{lost:.0%}", late, fall, whole)
    return forgetful


def _ratios(rows: pd.DataFrame, forgetful: list[str]) -> None:
    """Each pair counts in units of its task's range, from a random policy to the best return."""
    shares = {}
    for name in forgetful:
        env = PAIRS[name].env
        top = _best_return(rows, env)
        shares[name] = np.array(
            [
                [top - arm["return"].mean(), arm.fall.mean()]
                for arm in _arms(rows, name, "stock", "steady")
            ]
        ) / (top - _random_return(env))
    groups = {"All": forgetful, "Held out": [n for n in forgetful if PAIRS[n].is_held_out]}
    groups["Stock's fall alone is a fifth"] = [n for n in forgetful if _truly_falls(rows, n)]
    groups |= {a: [n for n in forgetful if PAIRS[n].algorithm == a] for a in steady.__all__}
    columns = "Pairs", "Shortfall", "Ratio", "Fall", "Ratio"
    tables.header("Where stock forgets, stock → steady", "Group", *columns)
    for label, names in groups.items():
        if names:
            figures = np.mean([shares[name] for name in names], axis=0).T
            cells = [x for a, b in figures for x in (f"{a:.0%} → {b:.0%}", f"{b / a:.2f}")]
            tables.row(label, len(names), *cells)


def _truly_falls(rows: pd.DataFrame, name: str) -> bool:
    """A run that is still rising also has a late return below its best."""
    (stock,) = _arms(rows, name, "stock")
    gain = stock.best_return.mean() - _random_return(PAIRS[name].env)
    return stock.fall.mean() >= FORGETTING_SHARE * gain


def _controls(rows: pd.DataFrame, forgetful: list[str]) -> None:
    columns = "A third of the rate", "Linear decay", "Steady", "Best checkpoint", "Steady's last"
    tables.header("Controls", "Pair", *columns)
    shares = []
    for name in forgetful:
        pair = PAIRS[name]
        decays = callable(pair.settings["learning_rate"])  # Then stock is that arm.
        arms = _arms(rows, name, "third-rate", "stock" if decays else "linear-decay", "steady")
        stock, ours = _arms(rows, name, "stock", "steady")
        cells = [*(arm["return"] for arm in arms), stock.checkpoint_return, ours.final_return]
        tables.row(_label(name), *map(_mean, cells))
        low, top = _random_return(pair.env), _best_return(rows, pair.env)
        shares.append([(cell.mean() - low) / (top - low) for cell in cells])
    tables.row("Mean share of the task's range", *(f"{x:.0%}" for x in np.mean(shares, axis=0)))


def _ablation(rows: pd.DataFrame) -> None:
    columns = "Seeds", "Late return", "Fall", "Whole run", "Interference", "Churn"
    tables.header("Ablation", "Pair", "Arm", *columns)
    arms = (rows.arm + rows.without).groupby(rows.pair).transform("nunique")
    has_every_arm = rows.groupby(["pair", "seed"]).arm.transform("size") == arms
    groups = rows[has_every_arm].groupby(["pair", "arm", "without"], sort=False)
    for (name, arm, without), runs in groups:
        churn = runs.churn.median()
        tables.row(
            f"`{name}`",
            f"without `{without}`" if without else arm,
            len(runs),
            _mean(runs["return"]),
            _number(runs.fall.mean()),
            _mean(runs.whole_return),
            f"{float(f'{runs.interference.median():.2g}'):,g}",
            "" if math.isnan(churn) else f"{churn:.1%}",
        )


def _arms(rows: pd.DataFrame, pair: str, *arms: str) -> list[pd.DataFrame]:
    """On the seeds that all of them ran."""
    parts = [rows[(rows.pair == pair) & (rows.arm == arm)] for arm in arms]
    shared = set.intersection(*(set(part.seed) for part in parts))
    return [part[part.seed.isin(shared)] for part in parts]


def _best_return(rows: pd.DataFrame, env: str) -> float:
    """The best late return of any run on the task, and at least Gymnasium's mark for solving it."""
    on_task = rows[[PAIRS[name].env == env for name in rows.pair]]
    threshold = gymnasium.make(env).spec.reward_threshold
    return max(on_task["return"].max(), -math.inf if threshold is None else threshold)


@cache
def _random_return(name: str, episodes: int = 100) -> float:
    env, total = gymnasium.make(name), 0.0
    env.action_space.seed(0)
    for seed in range(episodes):
        env.reset(seed=seed)
        is_over = False
        while not is_over:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, is_over = total + float(reward), terminated or truncated
    return total / episodes


def _label(name: str) -> str:
    return f"`{name}`" + " †" * PAIRS[name].is_held_out


def _mean(values: pd.Series) -> str:
    if len(values) < 2:
        return _number(values.mean()) if len(values) else "not run"
    return f"{_number(values.mean())} ± {_number(values.sem())}"


def _number(value: float) -> str:
    return f"{value:,.{int(0 < abs(value) < 20)}f}".replace("-", "−")
