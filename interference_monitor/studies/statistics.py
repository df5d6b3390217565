"""Means and rank correlations, each with a seeded 95% percentile bootstrap interval."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

RESAMPLES = 2_000
MIN_VALUES = 3
MIN_PAIRS = 5


class Estimate(NamedTuple):
    """NaN stands for what too few values cannot tell."""

    value: float
    low: float = math.nan
    high: float = math.nan

    def __format__(self, spec: str) -> str:
        """
        >>> f"{Estimate(2, 1.5, 3):.1f}", f"{Estimate(2)}", f"{Estimate(math.nan)}"
        ('2.0 (1.5 to 3.0)', '2', 'not measured')
        >>> f"{Estimate(-499.83, -500, -499.6)}", f"{Estimate(1234.5)}"
        ('-499.8 (-500 to -499.6)', '1234')
        """
        size, width = abs(self.value), self.high - self.low
        digits = len(f"{size:.0f}") if size < 1e6 else 0
        if 0 < width < size:  # Enough to tell the ends apart.
            digits = max(digits, min(math.ceil(math.log10(size / width)), 8))
        value, low, high = (f"{number:{spec or f'.{max(digits, 3)}g'}}" for number in self)
        if math.isnan(self.value):
            return "not measured"
        return value if math.isnan(self.low) else f"{value} ({low} to {high})"


def mean(values: ArrayLike) -> Estimate:
    """
    >>> f"{mean([1, 2, 3, 4, 5]):.1f}"
    '3.0 (1.8 to 4.2)'
    """
    values = np.asarray(values, dtype=float)
    if len(values) < MIN_VALUES:
        return Estimate(float(values.mean()) if len(values) else math.nan)
    return _bootstrap(np.mean, values)


def rank_correlation(x: ArrayLike, y: ArrayLike, given: ArrayLike | None = None) -> Estimate:
    """Spearman's, or the partial one that is left after allowing for the ranks of `given`."""
    columns = [np.asarray(column, dtype=float) for column in (x, y, given) if column is not None]
    if len(columns[0]) < MIN_PAIRS:
        return Estimate(math.nan)
    return _bootstrap(_spearman, *columns)


def _spearman(*columns: np.ndarray, axis: int = -1) -> Any:
    x, y, *given = (stats.rankdata(column, axis=axis) for column in columns)
    plain = stats.pearsonr(x, y, axis=axis).statistic
    if not given:
        return plain
    with_x, with_y = (stats.pearsonr(ranks, given[0], axis=axis).statistic for ranks in (x, y))
    left = (1 - with_x**2) * (1 - with_y**2)
    return (plain - with_x * with_y) / np.sqrt(np.where(left > 1e-12, left, np.nan))


def _bootstrap(statistic: Callable[..., Any], *columns: np.ndarray) -> Estimate:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A resample may be constant, and then has no correlation.
        value = float(statistic(*columns))
        resampled = stats.bootstrap(
            columns,
            statistic,
            n_resamples=RESAMPLES,
            batch=max(1, 1_000_000 // len(columns[0])),
            paired=True,
            vectorized=True,
            method="percentile",
            rng=np.random.default_rng(0),
        ).bootstrap_distribution
        return Estimate(value, *map(float, np.nanpercentile(resampled, [2.5, 97.5])))
