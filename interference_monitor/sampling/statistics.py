"""Means and tail means of all updates, estimated from the share of them that was measured."""

from dataclasses import dataclass

import numpy as np

from interference_monitor.measures import TAIL_ONE_IN, pointwise_interference, tail_mean

_MAX_GROUPS = 16


@dataclass(frozen=True)
class Estimate:
    """A statistic as a weighted sum of the measured values, and what leaving updates out adds."""

    weights: np.ndarray
    variance: np.ndarray | float = 0.0


class UpdateSample:
    """The measured updates of a stretch of training, in order along the last axis.

    Neighbouring updates are alike, so the jackknife leaves out whole runs of them.
    """

    def __init__(self, numbers: np.ndarray, one_in: np.ndarray) -> None:
        self._total = one_in.sum(axis=-1, dtype=np.int64)
        self._unmeasured = 1 - numbers.shape[-1] / self._total
        self.is_whole = not self._unmeasured.any()
        gaps = np.diff(numbers, axis=-1, prepend=numbers[..., :1]) > 1
        groups = np.cumsum(gaps, axis=-1) % _MAX_GROUPS
        count = groups.max(axis=-1) + 1
        self._groups = np.where((count > 1) & (self._unmeasured > 0), count, 0)
        # Axis 0 holds the whole sample, then the sample without each group.
        left_out = np.arange(-1, self._groups.max()).reshape(-1, *[1] * numbers.ndim)
        self._is_partial = ((left_out >= 0) & (left_out < self._groups[..., None]))[..., 0]
        masses = one_in * ((groups != left_out) | ~self._is_partial[..., None])
        self._masses = masses / masses.sum(axis=-1, keepdims=True)

    def mean(self, values: np.ndarray) -> Estimate:
        return Estimate(self._masses[0], self._variance(self._masses, values))

    def tail_mean(self, values: np.ndarray) -> Estimate:
        """`measures.tail_mean` if all were measured. Few samples read low, which this corrects."""
        order = np.argsort(-values, axis=-1)[None]
        tail = (np.ceil(self._total / TAIL_ONE_IN) / self._total)[..., None]
        filled = np.minimum(np.take_along_axis(self._masses, order, -1).cumsum(axis=-1), tail)
        weights = np.empty_like(filled)
        np.put_along_axis(weights, order, np.diff(filled, axis=-1, prepend=0) / tail, -1)
        factor = self._unmeasured * (1 - 1 / np.maximum(self._groups, 1))
        bias = factor[..., None] * (weights - weights[0]).sum(axis=0)
        return Estimate(weights[0] - bias, self._variance(weights, values))

    def _variance(self, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        statistics, groups = (weights * values).sum(axis=-1), np.maximum(self._groups, 1)
        centre = (statistics * self._is_partial).sum(axis=0) / groups
        squares = (((statistics - centre) * self._is_partial) ** 2).sum(axis=0)
        student = np.where(groups > 4, (groups - 1) / np.maximum(groups - 3, 1), 3)  # t's variance
        variance = student * self._unmeasured * (groups - 1) / groups * squares
        return np.where((groups == 1) & (self._unmeasured > 0), np.nan, variance)


def tail_across(tails: np.ndarray, counts: np.ndarray, rows: np.ndarray) -> float:
    """The tail mean of the iterations' `tails`, each estimated from the next `counts` `rows`.

    The worst of noisy estimates are partly noise. So each is first drawn towards their mean, until
    their spread is the part that two halves of the sample agree on.
    """
    starts, finite = np.cumsum(counts) - counts, ~np.isnan(tails)
    unmeasured = 1 - counts / np.add.reduceat(rows["one_in"], starts, dtype=np.int64)
    sampled = finite & (unmeasured > 0)
    if not sampled.any():
        return tail_mean(tails[finite])
    harm = pointwise_interference(rows["blocks"].sum(axis=1))
    is_odd_run = np.cumsum(np.diff(rows["update"], prepend=0) > 1) % 2 == 1
    halves = np.fmax.reduceat(np.where([is_odd_run, ~is_odd_run], harm, np.nan), starts, axis=1)
    odd, even = np.where(np.isnan(halves), halves[::-1], halves)[:, sampled]
    noise, spread = np.var(odd - even), np.var(odd + even)  # Rulon's split-half reliability
    noise_share = unmeasured[finite] * (min(noise / spread, 1) if spread else 0)
    tails = tails[finite]
    return tail_mean(tails - (tails - tails.mean()) * (1 - np.sqrt(1 - noise_share)))
