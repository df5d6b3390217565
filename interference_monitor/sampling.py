"""Means and tail means of all updates, estimated from the share of them that was measured."""

from dataclasses import dataclass

import numpy as np

from interference_monitor.measures import tail_size

_MAX_GROUPS = 16


@dataclass(frozen=True)
class Estimate:
    """A statistic as a weighted sum of the measured values, and what leaving updates out adds."""

    weights: np.ndarray
    variance: float = 0.0


class UpdateSample:
    """The measured updates of a stretch of training, in order.

    Neighbouring updates are alike, so the jackknife leaves out whole runs of them.
    """

    def __init__(self, numbers: np.ndarray, one_in: np.ndarray) -> None:
        self._represents = one_in.astype(np.float64)
        self._total = int(self._represents.sum())
        self._unmeasured = 1 - len(numbers) / self._total
        self.is_whole = not self._unmeasured
        self._masses = self._represents[None]
        if self._unmeasured:
            groups = np.cumsum(np.diff(numbers, prepend=numbers[0]) > 1) % _MAX_GROUPS
            if groups.any():
                kept = groups != np.arange(-1, groups.max() + 1)[:, None]
                self._masses = kept * self._represents
        self._masses = self._masses / self._masses.sum(axis=1, keepdims=True)

    def mean(self, values: np.ndarray) -> Estimate:
        return Estimate(self._masses[0], self._variance(self._masses @ values))

    def tail_mean(self, values: np.ndarray) -> Estimate:
        """`measures.tail_mean` if all were measured. Few samples read low, which this corrects."""
        order = np.argsort(-values)
        tail = tail_size(self._total) / self._total
        filled = np.minimum(np.cumsum(self._masses[:, order], axis=1), tail)
        weights = np.empty_like(filled)
        weights[:, order] = np.diff(filled, prepend=0) / tail
        groups = len(weights) - 1
        if not groups:
            return Estimate(weights[0])
        bias = (groups - 1) * self._unmeasured * (weights[1:].mean(axis=0) - weights[0])
        return Estimate(weights[0] - bias, self._variance(weights @ values))

    def _variance(self, statistics: np.ndarray) -> float:
        """From the statistic of the whole sample, then of it without each group."""
        groups = len(statistics) - 1
        if not groups:
            return np.nan if self._unmeasured else 0.0
        student = (groups - 1) / (groups - 3) if groups > 4 else 3  # Few groups say little.
        return float(student * self._unmeasured * (groups - 1) * statistics[1:].var())
