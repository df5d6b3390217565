"""Interference within each iteration and across them, from packed updates and their labels."""

from typing import NamedTuple

import numpy as np

from interference_monitor.measures import pointwise_interference, tail_mean
from interference_monitor.sampling.statistics import (
    ENOUGH_FOR_A_TAIL,
    calibrated,
    mean_of_all,
    tail_of_all,
    tails_of_halves,
)

_LEAST_OF_AN_ITERATION = 0.1


class _Rows(NamedTuple):
    """Iterations, or groups of them, as spans of the packed updates."""

    starts: np.ndarray
    stops: np.ndarray
    iterations: np.ndarray
    tails: np.ndarray
    means: np.ndarray
    halves: np.ndarray
    unmeasured: np.ndarray
    """The share of each one's updates."""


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
        "iterations": rows.iterations,
    }


def across_iterations(packed: np.ndarray, labels: np.ndarray) -> tuple[float | None, float | None]:
    """The tail mean of the iterations' tails, and the mean of their means, which is never larger.

    The worst of noisy estimates are partly noise. So each is first drawn towards their mean, until
    their spread is the part that two halves of the sample agree on.
    """
    end = _without_stub(packed, labels)
    rows = _rows(packed[:end], labels[:end])
    known = ~np.isnan(rows.tails)
    if not known.any():
        has_mean = ~np.isnan(rows.means)
        return None, _mean(
            rows.means[has_mean], rows.iterations[has_mean]
        ) if has_mean.any() else None
    tails, counts, noisy = rows.tails[known], rows.iterations[known], rows.unmeasured[known] > 0
    odd, even = rows.halves[:, known][:, noisy]
    if noisy.any() and (spread := _variance(odd + even, counts[noisy])):
        noise = _variance(odd - even, counts[noisy]) * rows.unmeasured[known][noisy].mean()
        reliability = max(0, 1 - noise / spread)  # Rulon's
        centre = _mean(tails[noisy], counts[noisy])
        tails = np.where(noisy, centre + np.sqrt(reliability) * (tails - centre), tails)
    return tail_mean(np.repeat(tails, counts)), _mean(rows.means[known], counts)


def _without_stub(packed: np.ndarray, labels: np.ndarray) -> int:
    """Where a last iteration begins that has barely started, and else the end.

    A run often ends just after a sync, and those few updates must not count like a whole iteration.
    """
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    if len(starts) < 2:
        return len(packed)
    numbers, last = packed["update"], int(starts[-1])
    usual = (numbers[last] - numbers[0]) / (len(starts) - 1)
    is_stub = numbers[-1] - numbers[last] + packed["one_in"][last] < _LEAST_OF_AN_ITERATION * usual
    return last if is_stub else len(packed)


def _mean(values: np.ndarray, counts: np.ndarray) -> float:
    return float(np.average(values, weights=counts))


def _variance(values: np.ndarray, counts: np.ndarray) -> float:
    return _mean(np.square(values - _mean(values, counts)), counts)


def _rows(packed: np.ndarray, labels: np.ndarray) -> _Rows:
    harm = pointwise_interference(packed["blocks"].sum(axis=1))
    starts = _row_starts(packed, labels)
    stops = np.append(starts, len(packed))[1:]
    (tails, means), halves = np.empty((2, 2, len(starts)))
    unmeasured, totals = np.empty(len(starts)), _totals(packed, starts)
    for length in np.unique(stops - starts):  # Rows of one length go together.
        alike = np.flatnonzero(stops - starts == length)
        spans = starts[alike, None] + np.arange(length)
        values, one_in = harm[spans], calibrated(packed["one_in"][spans], totals[alike])
        tails[alike] = tail_of_all(values, one_in).of(values)
        means[alike] = mean_of_all(values, one_in).of(values)
        halves[:, alike] = tails_of_halves(values, one_in)
        unmeasured[alike] = 1 - length / one_in.sum(axis=1)
    return _Rows(
        starts, stops, labels[stops - 1] - labels[starts] + 1, tails, means, halves, unmeasured
    )


def _totals(packed: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """About how many updates each row has. A gap between two is shared by their weights."""
    if not len(packed):
        return np.empty(0)
    numbers, one_in = packed["update"], packed["one_in"] - 0.999
    last, first = starts[1:] - 1, starts[1:]
    shares = one_in[last] / (one_in[last] + one_in[first])
    seams = numbers[last] + shares * (numbers[first] - numbers[last] - 1)
    return np.diff([numbers[0] - 1 - one_in[0] / 2, *seams, numbers[-1] + one_in[-1] / 2])


def _row_starts(packed: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A sampled iteration with too few measured updates for a tail is joined with the next."""
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    gaps = np.cumsum((np.diff(packed["update"], prepend=0) > 1) | (packed["one_in"] > 1))
    # Where the records of two monitors meet, iterations are numbered with a gap.
    is_seam = np.diff(labels, prepend=0) > np.diff(packed["update"], prepend=0)
    kept = starts[:1].tolist()
    for start in starts[1:].tolist():
        is_whole = gaps[start] == gaps[kept[-1]] or is_seam[start]
        if is_whole or min(start - kept[-1], len(packed) - start) >= ENOUGH_FOR_A_TAIL:
            kept.append(start)
    return np.array(kept, dtype=np.int64)
