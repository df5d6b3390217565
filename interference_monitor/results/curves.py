"""The points of the curves, and their standard errors, from the updates of one window."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from interference_monitor.evaluation.changes import Measurements
from interference_monitor.measures import pointwise_interference
from interference_monitor.sampling.statistics import calibrated, mean_of_all, tail_of_all

# For each curve, the relative and the absolute variances of its last points.
type RecentErrors = dict[str, deque[tuple[float, float]]]

STDERR = "stderr/"
_POOLED_WINDOWS = 10


def curves_of(
    parts: Sequence[Measurements], updates: int, blocks: Sequence[str], recent: RecentErrors
) -> dict[str, float]:
    """Of so many `updates`. Every curve is NaN if one was not finite. This adds to `recent`."""
    one_in = calibrated(np.array([u.one_in for part in parts for u in part.updates]), updates)
    is_whole = one_in.max() == 1
    changes = np.concatenate([part.blocks for part in parts], axis=1)
    totals = changes[:, :, 0].sum(axis=0)
    nonfinite = int(np.isnan(totals).sum())
    curves = {}
    for name, sums, left_out in _estimates(parts, one_in, blocks, changes):
        curves[name], variance = float(sums[0]), float(left_out)
        if name not in ("max", "q", "squared_td_error") and not is_whole:
            errors = recent.setdefault(name, deque(maxlen=_POOLED_WINDOWS))
            variance = _steadied(curves[name], variance, errors)
        curves[STDERR + name] = math.sqrt(sums[1:] @ sums[1:] / len(sums[1:]) + variance)
    curves["harmful_share"] = float(one_in @ (totals > 0) / one_in.sum())
    counts: dict[str, float] = {"updates": len(one_in), "nonfinite": nonfinite}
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
    parts: Sequence[Measurements], one_in: np.ndarray, blocks: Sequence[str], changes: np.ndarray
) -> Iterator[tuple[str, np.ndarray, float]]:
    """Each curve's value with the probe's deviations, and the variance from sampling updates."""
    harm = _clipped(np.concatenate([changes.sum(axis=0, keepdims=True), changes]))
    squared_error = np.concatenate([part.squared_error for part in parts])
    levels = np.stack([harm[0], squared_error, np.concatenate([part.value for part in parts])])
    tails, means = tail_of_all(harm[..., 0], one_in), mean_of_all(levels[..., 0], one_in)
    (tail, *by_block), (mean, error, value) = (
        zip(np.einsum("cu,cud->cd", estimate.weights, series), estimate.variance, strict=True)
        for estimate, series in ((tails, harm), (means, levels))
    )
    yield "tail", *tail
    yield "mean", *mean
    unseen = 0.0 if one_in.max() == 1 else math.nan  # A sample cannot bound what it left out.
    yield "max", harm[0, harm[0, :, 0].argmax()], unseen
    for block, estimate in zip(blocks, by_block, strict=True):
        yield f"block/{block}", *estimate
    yield "squared_td_error", *error
    yield "q", *value


def _clipped(changes: np.ndarray) -> np.ndarray:
    """Clip the estimates at zero, and turn each deviation into that of the clipped estimate."""
    clipped = pointwise_interference(changes[..., :1])
    deviations = pointwise_interference(changes[..., :1] + changes[..., 1:]) - clipped
    return np.concatenate([clipped, deviations], axis=-1)
