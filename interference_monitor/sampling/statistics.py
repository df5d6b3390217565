"""Means and tail means of all updates, estimated from the share of them that was measured.

Each is a weighted mean of measured values, with no weight below 0, and a tail's weights favour
the larger values. So mean ≤ tail ≤ max.
"""

from dataclasses import dataclass

import numpy as np

from interference_monitor.measures import TAIL_ONE_IN

_MAX_GROUPS = 16
# ½ suits independent values. Those of one run are alike, so they count for a little less.
_TAIL_OFFSET = 0.65
_ONLY_THE_LARGEST = 1e-9


@dataclass(frozen=True)
class Estimate:
    """A statistic as a weighted sum of the measured values, and what leaving updates out adds."""

    weights: np.ndarray
    variance: float = 0.0


def tail_share(one_in: np.ndarray) -> np.ndarray:
    """How much of a sample makes its tail: ⌈n/10⌉ of n if that is all, and else a little less.

    The worst tenth of a sample is milder than that of the whole. If values fall off exponentially,
    the largest k of n have a mean that depends on (k + ½)/(n + ½) alone, so that is kept.

    >>> tail_share(np.array([[1] * 40, [12] * 40])).round(3).tolist()
    [[0.1], [0.087]]
    """
    measured, total = one_in.shape[-1], one_in.sum(axis=-1, keepdims=True, dtype=np.int64)
    scale = (measured + _TAIL_OFFSET) / (total + _TAIL_OFFSET)
    count = (np.ceil(total / TAIL_ONE_IN) + _TAIL_OFFSET) * scale - _TAIL_OFFSET
    share: np.ndarray = np.maximum(count / measured, _ONLY_THE_LARGEST)
    return share


def tail_weights(values: np.ndarray, masses: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Weights for the mean of the largest `share` of `values`, along the last axis."""
    order = np.broadcast_to(np.argsort(-values, axis=-1), masses.shape)
    filled = np.minimum(np.take_along_axis(masses, order, -1).cumsum(axis=-1), share)
    weights: np.ndarray = np.empty_like(filled)
    np.put_along_axis(weights, order, np.diff(filled, axis=-1, prepend=0) / share, -1)
    return weights


class UpdateSample:
    """The measured updates of a window, with a jackknife for the error of leaving out the rest.

    Neighbouring updates are alike, so the jackknife leaves out whole runs of them.
    """

    def __init__(self, numbers: np.ndarray, one_in: np.ndarray) -> None:
        self._unmeasured = 1 - len(numbers) / one_in.sum()
        self.is_whole = not self._unmeasured
        self._tail_share = tail_share(one_in)
        groups = np.cumsum(np.diff(numbers, prepend=numbers[0]) > 1) % _MAX_GROUPS
        count = 0 if self.is_whole or not groups.any() else groups.max() + 1
        # The whole sample, then the sample without each group.
        masses = one_in * (groups != np.arange(-1, count)[:, None])
        self._masses = masses / masses.sum(axis=1, keepdims=True)

    def mean(self, values: np.ndarray) -> Estimate:
        return self._estimate(self._masses, values)

    def tail_mean(self, values: np.ndarray) -> Estimate:
        """`measures.tail_mean` if all were measured."""
        return self._estimate(tail_weights(values, self._masses, self._tail_share), values)

    def _estimate(self, weights: np.ndarray, values: np.ndarray) -> Estimate:
        if not (groups := len(weights) - 1):
            return Estimate(weights[0], 0.0 if self.is_whole else np.nan)
        student = (groups - 1) / (groups - 3) if groups > 4 else 3  # the variance of t
        spread = (groups - 1) * (weights[1:] @ values).var()
        return Estimate(weights[0], float(student * self._unmeasured * spread))
