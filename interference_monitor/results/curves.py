"""The points of the curves, and their standard errors, from the updates of one window."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import TypeAlias

import numpy as np

from interference_monitor.evaluation.changes import Measurements
from interference_monitor.measures import pointwise_interference
from interference_monitor.sampling.statistics import Estimate, UpdateSample

# For each curve, the relative and the absolute variances of its last points.
RecentErrors: TypeAlias = dict[str, deque[tuple[float, float]]]

STDERR = "stderr/"
_POOLED_WINDOWS = 10


def curves_of(
    parts: Sequence[Measurements], blocks: Sequence[str], recent: RecentErrors
) -> dict[str, float]:
    """Every curve is NaN if any update was not finite. This adds to `recent`."""
    updates = [update for part in parts for update in part.updates]
    sample = UpdateSample(*np.array([(update.number, update.one_in) for update in updates]).T)
    changes = np.concatenate([part.blocks for part in parts], axis=1)
    totals = changes[:, :, 0].sum(axis=0)
    nonfinite = int(np.isnan(totals).sum())
    curves = {}
    for name, series, estimate in _estimates(
        sample, parts, dict(zip(blocks, changes, strict=True))
    ):
        sums = estimate.weights @ series
        curves[name], variance = float(sums[0]), float(estimate.variance)
        if name not in ("max", "q") and not sample.is_whole:
            errors = recent.setdefault(name, deque(maxlen=_POOLED_WINDOWS))
            variance = _steadied(curves[name], variance, errors)
        curves[STDERR + name] = math.sqrt(sums[1:] @ sums[1:] / len(sums[1:]) + variance)
    curves["harmful_share"] = float(np.mean(totals > 0))
    counts: dict[str, float] = {"updates": len(updates), "nonfinite": nonfinite}
    return counts | (dict.fromkeys(curves, math.nan) if nonfinite else curves)


def _steadied(value: float, variance: float, recent: deque[tuple[float, float]]) -> float:
    """A sample that missed the spikes looks calm, so recent windows set a floor."""
    if value > 0 and math.isfinite(variance):
        recent.append((variance / value / value, variance))
    if not recent:
        return variance
    relative, absolute = zip(*recent, strict=True)
    return float(np.fmax(variance, fmean(relative) * value**2 if value > 0 else min(absolute)))


def _estimates(
    sample: UpdateSample, parts: Sequence[Measurements], by_block: dict[str, np.ndarray]
) -> Iterator[tuple[str, np.ndarray, Estimate]]:
    harm = _clipped(np.sum(list(by_block.values()), axis=0))
    yield "tail", harm, sample.tail_mean(harm[:, 0])
    yield "mean", harm, sample.mean(harm[:, 0])
    unseen = 0.0 if sample.is_whole else math.nan  # A sample cannot bound what it left out.
    yield "max", harm, Estimate(np.arange(len(harm)) == harm[:, 0].argmax(), unseen)
    for block, changes in by_block.items():
        harm = _clipped(changes)
        yield f"block/{block}", harm, sample.tail_mean(harm[:, 0])
    squared_error = np.concatenate([part.squared_error for part in parts])
    yield "squared_td_error", squared_error, sample.mean(squared_error[:, 0])
    value = np.concatenate([part.value for part in parts])
    yield "q", value, sample.mean(value[:, 0])


def _clipped(changes: np.ndarray) -> np.ndarray:
    """Clip the estimates at zero, and turn each deviation into that of the clipped estimate."""
    clipped = pointwise_interference(changes[:, :1])
    deviations = pointwise_interference(changes[:, :1] + changes[:, 1:]) - clipped
    return np.hstack([clipped, deviations])
