"""Interference within each iteration and across them, from packed updates and their labels."""

import numpy as np

from interference_monitor.measures import pointwise_interference, tail_mean
from interference_monitor.sampling.statistics import tail_share, tail_weights

_FEWEST_FOR_A_TAIL = 16


def iteration_table(packed: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """`History.iterations`."""
    harm = pointwise_interference(packed["blocks"].sum(axis=1))
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    stops = np.append(starts, len(packed))[1:]
    tails, means = np.empty((2, len(starts)))
    for length in np.unique(stops - starts):  # Iterations of one length go together.
        alike = np.flatnonzero(stops - starts == length)
        spans = starts[alike, None] + np.arange(length)
        values, one_in = harm[spans], packed["one_in"][spans]
        masses = one_in / one_in.sum(axis=1, keepdims=True)
        tails[alike] = (tail_weights(values, masses, tail_share(one_in)) * values).sum(axis=1)
        means[alike] = (masses * values).sum(axis=1)
    return {
        "update": packed["update"][stops - 1],
        "timestep": packed["timestep"][stops - 1],
        "interference": tails,
        "mean_interference": means,
        "measured": stops - starts,
    }


def across_iterations(packed: np.ndarray, labels: np.ndarray) -> tuple[float, float] | None:
    """The tail mean of the iterations' tails, and the mean of their means, which is never larger.

    Sampled neighbours are joined until they hold enough updates for a tail.
    """
    if not len(packed):
        return None
    each = len(packed) / (1 + np.diff(labels).clip(min=0).sum())
    joined = max(1, round(float(min(_FEWEST_FOR_A_TAIL / each, packed["one_in"].mean()))))
    table = iteration_table(packed, labels // joined)
    if np.isnan(table["interference"]).all():
        return None
    tail = _tail_across(table["interference"], table["measured"], packed)
    return tail, float(np.nanmean(table["mean_interference"]))


def _tail_across(tails: np.ndarray, counts: np.ndarray, packed: np.ndarray) -> float:
    """The tail mean of the iterations' `tails`, each from the next `counts` updates.

    The worst of noisy estimates are partly noise. So each is first drawn towards their mean, until
    their spread is the part that two halves of the sample agree on.
    """
    starts, finite = np.cumsum(counts) - counts, ~np.isnan(tails)
    unmeasured = 1 - counts / np.add.reduceat(packed["one_in"], starts, dtype=np.int64)
    sampled, tails = finite & (unmeasured > 0), tails[finite]
    if not sampled.any():
        return tail_mean(tails)
    harm = pointwise_interference(packed["blocks"].sum(axis=1))
    is_odd_run = np.cumsum(np.diff(packed["update"], prepend=0) > 1) % 2 == 1
    halves = np.fmax.reduceat(np.where([is_odd_run, ~is_odd_run], harm, np.nan), starts, axis=1)
    odd, even = np.where(np.isnan(halves), halves[::-1], halves)[:, sampled]
    noise, spread = np.var(odd - even), np.var(odd + even)  # Rulon's split-half reliability
    pull = 1 - np.sqrt(1 - unmeasured[finite] * (min(noise / spread, 1) if spread else 0))
    if not pull.any():
        return tail_mean(tails)
    # Towards this centre, the mean of the tails stays as it is.
    return tail_mean(tails + pull * (np.average(tails, weights=pull) - tails))
