"""Can the signals up to now tell that the agent will soon lose half of what it has gained?

A logistic model is fitted on the tuning half and scored on the held-out half. To count as a
warning it must beat the return's own trend at saying when a run falls, not only which run does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import rankdata

from benchmarks import tables
from benchmarks.findings import truth
from benchmarks.findings.scoring import Judged, folder_of
from benchmarks.findings.setups import SETUPS
from benchmarks.findings.training import EVALUATIONS
from interference_monitor import read_record
from interference_monitor.diagnosis.returns import known

AHEAD = 3
"""Evaluations, which is 15% of a run."""
_TREND = 3
_PENALTY = 10.0
_RESAMPLES = 1_000


class Moments(NamedTuple):
    """Those at which a run had learned something, and had not lost it."""

    features: np.ndarray
    falls: np.ndarray
    runs: np.ndarray
    setups: np.ndarray


def report(tuning: Sequence[Judged], held_out: Sequence[Judged]) -> None:
    fitted, tested = _moments(tuning), _moments(held_out)
    churn = slice(_TREND, _TREND + 1)
    models = {
        "The return's trend": slice(_TREND),
        "Fragility alone": churn,
        "All signals": slice(_TREND, None),
        "Trend and signals": slice(None),
    }
    scores = {name: _scores(fitted, tested, columns) for name, columns in models.items()}
    title = f"Early warning: {tested.falls.sum()} of {len(tested.falls)} moments precede a fall"
    tables.header(
        title, "Told from", "AUC, pooled", "Over the trend", "AUC, in a run", "Over the trend"
    )
    rng, names = np.random.default_rng(0), np.unique(tested.setups)
    samples = [
        np.concatenate([np.flatnonzero(tested.setups == n) for n in rng.choice(names, len(names))])
        for _ in range(_RESAMPLES)
    ]
    trend, *_ = resampled = [
        np.array([_aucs(score[rows], tested.falls[rows], tested.runs[rows]) for rows in samples])
        for score in scores.values()
    ]
    for (name, score), again in zip(scores.items(), resampled, strict=True):
        low, high = np.nanpercentile(again - trend, [2.5, 97.5], axis=0)
        aucs = _aucs(score, tested.falls, tested.runs)
        spans = [
            f"{a:+.2f} to {b:+.2f}" if again is not trend else ""
            for a, b in zip(low, high, strict=True)
        ]
        tables.row(name, f"{aucs[0]:.2f}", spans[0], f"{aucs[1]:.2f}", spans[1])


def _moments(runs: Sequence[Judged]) -> Moments:
    rows = []
    for number, run in enumerate(runs):
        setup, windows = SETUPS[run.name], read_record(folder_of(run.name, run.seed)).windows
        gains = truth.gains_of(setup, run.returns)
        for now in range(2, EVALUATIONS - AHEAD + 1) if run.outcome != "fault" else ():
            level, best = gains[now - 1 : now + 1].min(), gains[1 : now + 1].max()
            is_past = windows["timestep"] <= now * (setup.steps // EVALUATIONS)
            past = {name: column[is_past] for name, column in windows.items()}
            if level >= max(truth.LEARNED, best / 2) and len(known(past, "return")[1]) >= 2:
                falls = gains[now + 1 : now + 1 + AHEAD].min() < best / 2
                rows.append((_features(past), falls, number, run.name))
    return Moments(*map(np.array, zip(*rows, strict=True)))


def _features(past: dict[str, np.ndarray]) -> list[float]:
    """The trend, then fragility, then the other signals: each as a level and against its past."""
    returns = known(past, "return")[1]
    span = np.ptp(returns) or 1
    trend = [
        returns.max() - returns[-1],
        returns[-2] - returns[-1],
        np.abs(np.diff(returns[-4:])).mean(),
    ]
    size = np.square(past["q"]) + past["squared_td_error"]
    blank = np.full(len(size), np.nan)
    series = [
        past.get("policy_churn", blank) + 1e-3,
        past.get("actor/drift", blank) + 1e-3,
        past.get("actor/spread", blank) + 1e-3,
        past.get("actor/preactivation", blank),
        past.get("actor/effective_rank", blank),
        past["effective_rank"],
        past["harmful_share"] + 0.05,
        past["tail"] / size + 1e-8,
        past["squared_td_error"] / size,
        past["td_error/rare"] / past["td_error/median"],
    ]
    logs = np.log(np.clip(series, 1e-12, None))
    levels = logs[:, -2:].mean(axis=1)
    changes = logs[:, -1] - logs[:, -5:-1].mean(axis=1)
    return [*np.divide(trend, span), *levels, *changes]


def _scores(fitted: Moments, tested: Moments, columns: slice) -> np.ndarray:
    centre, scale = np.nanmean(fitted.features, axis=0), np.nanstd(fitted.features, axis=0)
    inputs, others = (
        np.nan_to_num((part.features - centre) / scale)[:, columns].clip(-4, 4)
        for part in (fitted, tested)
    )

    def loss(weights: np.ndarray) -> float:
        logits = weights[0] + inputs @ weights[1:]
        fit = np.logaddexp(0, logits).sum() - logits @ fitted.falls
        return float(fit + _PENALTY * weights[1:] @ weights[1:] / 2)

    weights = minimize(loss, np.zeros(1 + inputs.shape[1])).x
    return expit(weights[0] + others @ weights[1:])


def _aucs(scores: np.ndarray, falls: np.ndarray, runs: np.ndarray) -> tuple[float, float]:
    """Over all pairs of a moment before a fall and another one, and over those within a run."""

    def wins_and_pairs(rows: np.ndarray | slice) -> tuple[float, int]:
        ranks, count = rankdata(scores[rows]), falls[rows].sum()
        return ranks[falls[rows]].sum() - count * (count + 1) / 2, count * (len(ranks) - count)

    by_run = [wins_and_pairs(runs == run) for run in np.unique(runs[falls])]
    totals = wins_and_pairs(slice(None)), np.reshape(by_run, (-1, 2)).sum(axis=0)
    pooled, within = (wins / pairs if pairs else np.nan for wins, pairs in totals)
    return pooled, within
