"""Means and tail means of all updates, estimated from those that were measured.

Updates lie along the last axis, in the order of training, and each stands for `one_in` of them.
"""

from typing import NamedTuple

import numpy as np

from interference_monitor.measures import TAIL_ONE_IN

ENOUGH_FOR_A_TAIL = 16
"""From this many sampled updates on, a tail has a bias of a few percent at most."""
_FEWEST_FOR_A_TAIL = ENOUGH_FOR_A_TAIL // 2
# A wider step would drop the spikes themselves, and then overcorrect.
_WIDEST_STEP = 0.7
_FARTHEST = 3


class Estimate(NamedTuple):
    """A statistic as a weighted sum of the measured values, and what leaving updates out adds."""

    weights: np.ndarray
    variance: np.ndarray

    def of(self, values: np.ndarray) -> np.ndarray:
        total: np.ndarray = (self.weights * values).sum(axis=-1)
        return total


def calibrated(one_in: np.ndarray, total: np.ndarray | float) -> np.ndarray:
    """`one_in`, adjusted to add up to the true `total` of updates.

    The sum is off mostly through the largest weights, so those change most, and a spike that was
    nearly certain keeps its own. A total that is far off has other causes, and is ignored.

    >>> calibrated(np.array([1, 2, 50, 50]), 70).round()
    array([ 1.,  2., 34., 34.])
    """
    others = one_in - 1.0
    claimed, largest = others.sum(axis=-1, keepdims=True), others.max(axis=-1, keepdims=True)
    wanted = np.asarray(total)[..., None] - one_in.shape[-1]
    is_near = (claimed < _FARTHEST * wanted) & (wanted < _FARTHEST * claimed)
    ratio = np.divide(wanted, claimed, out=np.ones_like(claimed), where=is_near)
    tilted = others * ratio ** (others / np.maximum(largest, 1))
    scale = ratio * claimed / np.maximum(tilted.sum(axis=-1, keepdims=True), 1e-9)
    masses: np.ndarray = 1 + tilted * scale
    return masses


def mean_of_all(values: np.ndarray, one_in: np.ndarray) -> Estimate:
    """
    >>> values = np.array([8.0, 0.0])
    >>> float(mean_of_all(values, np.array([1, 3])).of(values))
    2.0
    """
    masses = np.broadcast_to(one_in.astype(np.float64), values.shape)
    return Estimate(masses / masses.sum(axis=-1, keepdims=True), _variance(values, masses))


def tail_of_all(values: np.ndarray, one_in: np.ndarray) -> Estimate:
    """`measures.tail_mean` if all were measured, and NaN if too few were. Mean ≤ tail ≤ max.

    A sample's largest values stand for a tenth of the updates only on average. Too many of them
    gain less than too few lose, so their mean reads low. That loss shows in how the sum bends
    around a tenth, and is added back.
    """
    masses = np.broadcast_to(one_in.astype(np.float64), values.shape)
    order = np.argsort(-values, axis=-1)
    ordered, each = (np.take_along_axis(part, order, -1) for part in (values, masses))
    filled = each.cumsum(axis=-1)
    size = _tail_size(masses)

    plain = _first(size, each)
    doubt = np.sqrt((plain * (each - 1)).sum(axis=-1, keepdims=True))
    step = np.minimum(doubt, _WIDEST_STEP * size)
    shares = (2 * plain - (_first(size - step, each) + _first(size + step, each)) / 2) / size
    above_all = (shares * ordered).sum(axis=-1, keepdims=True) > ordered[..., :1]
    shares = np.where(above_all & (doubt > 0), np.arange(values.shape[-1]) == 0, shares)
    if values.shape[-1] < _FEWEST_FOR_A_TAIL:
        shares[filled[..., -1] > values.shape[-1]] = np.nan
    weights = np.empty_like(shares)
    np.put_along_axis(weights, order, shares, -1)
    # Where the tail begins is uncertain too, so the variance takes a low start.
    start = np.where(filled - each < size + doubt, ordered, np.inf).min(axis=-1, keepdims=True)
    return Estimate(weights, _variance(TAIL_ONE_IN * np.maximum(values - start, 0), masses))


def tails_of_halves(values: np.ndarray, one_in: np.ndarray) -> np.ndarray:
    """Plain tails of the odd and of the even sampled updates, on a new first axis.

    How far the two agree tells how much of a tail is noise.
    """
    is_sampled, order = one_in > 1, np.argsort(-values, axis=-1)
    is_odd = is_sampled.cumsum(axis=-1) % 2 == 1
    masses = np.where(is_sampled, 2.0 * one_in * np.array([is_odd, ~is_odd]), 1)
    size = _tail_size(one_in)
    shares = _first(size, np.take_along_axis(masses, order[None], -1)) / size
    tails: np.ndarray = (shares * np.take_along_axis(values, order, -1)).sum(axis=-1)
    return tails


def _tail_size(one_in: np.ndarray) -> np.ndarray:
    size: np.ndarray = np.ceil(one_in.sum(axis=-1, keepdims=True).round() / TAIL_ONE_IN)
    return size


def _first(count: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """How much of each mass lies within the first `count`."""
    within: np.ndarray = np.minimum(masses, np.maximum(count - masses.cumsum(axis=-1) + masses, 0))
    return within


def _variance(values: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """Of a weighted mean. The sample is spread evenly over time, so only neighbours' gaps count."""
    total, is_sampled = masses.sum(axis=-1, keepdims=True), masses > 1
    centred = values - (masses * values).sum(axis=-1, keepdims=True) / total
    parts = centred * np.sqrt(masses * (masses - 1)) / total
    parts = np.take_along_axis(parts, np.argsort(~is_sampled, axis=-1, kind="stable"), -1)
    count = is_sampled.sum(axis=-1)
    is_pair = np.arange(1, values.shape[-1]) < count[..., None]
    gaps = np.square(np.diff(parts, axis=-1) * is_pair).sum(axis=-1)
    # As with Student's t, a variance from few values needs a wider interval. A few spikes carry
    # most of it, so only about half of the values count.
    widening = (1 + 2 / np.maximum(count, 1)) ** 2
    return np.where(count == 1, np.nan, widening * gaps / 2 * count / np.maximum(count - 1, 1))
