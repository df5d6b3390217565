"""Interference within each iteration and across them, from packed updates and their labels."""

from typing import NamedTuple

import numpy as np

from interference_monitor.measures import pointwise_interference, tail_mean
from interference_monitor.sampling.statistics import (
    ENOUGH_FOR_A_TAIL,
    mean_of_all,
    tail_of_all,
    tails_of_halves,
)


class _Rows(NamedTuple):
    """Iterations, or groups of them, as spans of the packed updates."""

    starts: np.ndarray
    stops: np.ndarray
    tails: np.ndarray
    means: np.ndarray
    halves: np.ndarray
    is_sampled: np.ndarray


def iteration_table(packed: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """`History.iterations`."""
    rows = _rows(packed, labels)
    last = rows.stops - 1
    return {
        "update": packed["update"][last],
        "timestep": packed["timestep"][last],
        "interference": rows.tails,
        "mean_interference": rows.means,
        "measured": rows.stops - rows.starts,
        "iterations": labels[last] - labels[rows.starts] + 1,
    }


def across_iterations(packed: np.ndarray, labels: np.ndarray) -> tuple[float | None, float | None]:
    """The tail mean of the iterations' tails, and the mean of their means, which is never larger.

    The worst of noisy estimates are partly noise. So each is first drawn towards their mean, until
    their spread is the part that two halves of the sample agree on.
    """
    rows = _rows(packed, labels)
    known = ~np.isnan(rows.tails)
    if not known.any():
        return None, None if np.isnan(rows.means).all() else float(np.nanmean(rows.means))
    tails, noisy = rows.tails[known], rows.is_sampled[known]
    odd, even = rows.halves[:, known & rows.is_sampled]
    if noisy.any() and (spread := np.var(odd + even)):
        reliability = max(0, 1 - np.var(odd - even) / spread)  # Rulon's
        centre = tails[noisy].mean()
        tails = np.where(noisy, centre + np.sqrt(reliability) * (tails - centre), tails)
    return tail_mean(tails), float(rows.means[known].mean())


def _rows(packed: np.ndarray, labels: np.ndarray) -> _Rows:
    harm = pointwise_interference(packed["blocks"].sum(axis=1))
    starts = _row_starts(packed, labels)
    stops = np.append(starts, len(packed))[1:]
    (tails, means), halves = np.empty((2, 2, len(starts)))
    is_sampled = np.empty(len(starts), dtype=bool)
    for length in np.unique(stops - starts):  # Rows of one length go together.
        alike = np.flatnonzero(stops - starts == length)
        spans = starts[alike, None] + np.arange(length)
        values, one_in = harm[spans], packed["one_in"][spans]
        tails[alike] = tail_of_all(values, one_in).of(values)
        means[alike] = mean_of_all(values, one_in).of(values)
        halves[:, alike], is_sampled[alike] = tails_of_halves(values, one_in), one_in.max(1) > 1
    return _Rows(starts, stops, tails, means, halves, is_sampled)


def _row_starts(packed: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A sampled iteration with too few measured updates for a tail is joined with the next."""
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    gaps = np.cumsum((np.diff(packed["update"], prepend=0) > 1) | (packed["one_in"] > 1))
    kept = starts[:1].tolist()
    for start in starts[1:].tolist():
        is_whole = gaps[start] == gaps[kept[-1]]
        if is_whole or min(start - kept[-1], len(packed) - start) >= ENOUGH_FOR_A_TAIL:
            kept.append(start)
    return np.array(kept, dtype=np.int64)
