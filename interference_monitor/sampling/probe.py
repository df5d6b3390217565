"""The weighted rows on which updates are measured.

A row's accuracy change is ΔQ·(ΔQ - 2δ), so a few rows of large TD error δ carry most of the
mean. Rows are drawn in two rounds, each with known probabilities, and weighted by the inverse:
the weighted sum is unbiased however poor the scores are.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch

from interference_monitor.transitions import Transitions

# For each row: its TD error, and how far a typical update moves its value.
Scorer: TypeAlias = Callable[[Transitions], tuple[np.ndarray, np.ndarray]]

# Fewer rows serve where they are precise enough, or let every update be measured.
DEFAULT_ROWS = (384, 256, 192, 128)
REPLICATES = 24
_MAX_CANDIDATES_PER_ROW = 16
_UPDATES_PER_CANDIDATE = 6
_ROWS_PER_BAND = 4
_KINDS = 6
# The aim: a little under half the error of the paper's 1,000 uniform rows.
_UNIFORM_ROWS, _ERROR_RATIO = 1_000, 0.45
_CHECKED_UPDATES = 32


@dataclass(frozen=True)
class Probe:
    """Rows, and the matrix that turns a value per row into a mean and its sampling error.

    Column 0 of `weights` estimates the mean over all past transitions. Each further column gives
    one random deviation whose variance is that of the estimate. Deviations add up like the
    estimates do, so they carry the error into any weighted sum of updates.
    """

    rows: Transitions
    indices: np.ndarray
    weights: torch.Tensor


def candidate_count(probe_size: int, updates: int) -> int:
    """How many rows are worth scoring for a probe that will serve this many updates."""
    per_row = min(_MAX_CANDIDATES_PER_ROW, updates / _UPDATES_PER_CANDIDATE)
    return round(probe_size * per_row) if per_row >= 2 else probe_size


def draw_systematic(
    scores: np.ndarray, count: int, order: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw `count` distinct rows, evenly spaced along `order`, with chances ∝ positive `scores`.

    Returns the rows, in that order, and the chance that each had.
    """
    if count >= len(scores):
        return order, np.ones(len(order))
    chances = scores * (count / scores.sum())
    while chances.max() > 1:
        certain = chances >= 1
        share = (count - np.count_nonzero(certain)) / chances[~certain].sum()
        chances = np.where(certain, 1.0, chances * share)
    ends = np.cumsum(chances[order])
    marks = (np.arange(count) + rng.random()) * (ends[-1] / count)
    drawn = order[np.searchsorted(ends, marks)]
    return drawn, chances[drawn]


class ProbeSampler:
    """Draws probes, and remembers which kinds of row have had large TD errors."""

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self.size = size
        self._rng = rng
        self.rows_needed = math.inf
        self._error_by_kind = np.full(_KINDS, np.nan)

    def draw(self, pool: Transitions, population: int, updates: int, score: Scorer) -> Probe:
        """A probe for `updates` updates from `pool`, a uniform sample of `population` rows."""
        indices, first = self._draw_by_kind(pool, candidate_count(self.size, updates))
        rows = pool if len(indices) == len(pool) <= self.size else pool[indices]
        second, gain = np.ones(len(rows)), 1.0
        if len(rows) > self.size:
            errors, moves = map(_finite, score(rows))
            gain = _gain_of_even_spacing(errors * moves, first)
            kept, second = self._draw_by_score(rows, first, errors, moves)
            rows, indices, first = rows[kept], indices[kept], first[kept]
        weights = 1 / (len(pool) * first * second)
        # Rounds before the last leave rows to vary around a mean: of all rows, then of their kind.
        pooled = first * second * (1 - len(pool) / population)
        deviations = (
            self._scatter(weights, pooled, np.zeros(len(rows), dtype=np.uint8))
            + self._scatter(weights, gain * second * (1 - first), _kinds(rows))
            + self._contrasts(weights, second)
        )
        return Probe(rows, indices, torch.from_numpy(np.column_stack([weights, deviations])))

    def learn(self, rows: Transitions, errors: np.ndarray, weights: np.ndarray) -> None:
        """Take note of the TD errors of rows that stand for `weights` of the pool each."""
        kinds = _kinds(rows)
        mass = np.bincount(kinds, weights, _KINDS)
        squares = np.bincount(kinds, weights * _finite(errors) ** 2, _KINDS)
        seen = mass > 0
        self._error_by_kind[seen] = np.sqrt(squares[seen] / mass[seen])

    def judge(self, probe: Probe, changes: torch.Tensor) -> None:
        """From accuracy changes (blocks, updates, rows), see how many rows meet the aim."""
        totals = changes[:, :: math.ceil(changes.shape[1] / _CHECKED_UPDATES)].sum(dim=0)
        sums = totals @ probe.weights
        uniform = float((totals - sums[:, :1]).square().sum(dim=0) @ probe.weights[:, 0])
        ours = float(sums[:, 1:].square().mean(dim=1).sum())
        if 0 < ours < math.inf and 0 < uniform < math.inf:
            needed = len(probe.rows) * ours / (uniform / _UNIFORM_ROWS) / _ERROR_RATIO**2
            earlier = needed if self.rows_needed == math.inf else self.rows_needed
            self.rows_needed = max(needed, math.sqrt(needed * earlier))  # quick up, slow down

    def _draw_by_kind(self, pool: Transitions, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The first round needs no network: terminal and rewarded rows tend to stay hard."""
        if len(pool) <= count:
            return np.arange(len(pool)), np.ones(len(pool))
        kinds = _kinds(pool)
        sizes = np.bincount(kinds, minlength=_KINDS)
        known = ~np.isnan(self._error_by_kind)
        # A kind not met before is assumed to be as hard as the hardest.
        errors = np.where(known, self._error_by_kind, self._error_by_kind[known].max(initial=0))
        scores = _with_floor(errors, sizes)[kinds]
        return draw_systematic(scores, count, np.argsort(kinds, kind="stable"), self._rng)

    def _draw_by_score(
        self, rows: Transitions, chances: np.ndarray, errors: np.ndarray, moves: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The second round favours large errors and puts rows that change alike side by side."""
        scores = _with_floor(np.abs(errors), 1 / chances) / chances
        order = np.argsort(errors)
        if rows.actions.dtype.kind in "iu" and rows.actions.size == len(rows):
            actions = rows.actions.reshape(-1).astype(np.int16)
            order = order[np.argsort(actions[order], kind="stable")]
        bands = np.empty(len(rows), dtype=np.int16)
        bands[order] = np.cumsum(scores[order]) * (self.size / _ROWS_PER_BAND / scores.sum())
        # Up one band and down the next, so that neighbours stay alike across the seams.
        order = np.argsort(np.where(bands % 2, moves, -moves))
        order = order[np.argsort(bands[order], kind="stable")]
        return draw_systematic(scores, self.size, order, self._rng)

    def _scatter(self, weights: np.ndarray, shares: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Random sums with the variance Σ share · (weight · distance from the group's mean)²."""
        deviations: np.ndarray = self._signs(len(weights)) * (weights * np.sqrt(shares))[:, None]
        for group in set(groups.tolist()):
            members = groups == group
            centre = deviations[members].sum(axis=0) / weights[members].sum()
            deviations[members] -= np.outer(weights[members], centre)
        return deviations

    def _contrasts(self, weights: np.ndarray, chances: np.ndarray) -> np.ndarray:
        """In a systematic draw a row varies only as far as it strays from its two neighbours."""
        drawn = np.flatnonzero(chances < 1)
        contrasts = self._signs(len(drawn))
        if len(drawn) > 2:
            padded = np.zeros((len(drawn) + 2, REPLICATES))
            padded[2:-2] = contrasts[2:] / np.sqrt(6 * (len(drawn) - 2) / len(drawn))
            contrasts = np.diff(padded, 2, axis=0)
        deviations = np.zeros((len(weights), REPLICATES))
        deviations[drawn] = contrasts * (weights * np.sqrt(1 - chances))[drawn, None]
        return deviations

    def _signs(self, rows: int) -> np.ndarray:
        return self._rng.integers(0, 2, (rows, REPLICATES), dtype=np.int8) * 2.0 - 1


def whole_probe(rows: Transitions) -> Probe:
    """Every row with the same weight, and so no sampling error."""
    weights = torch.zeros(len(rows), 1 + REPLICATES, dtype=torch.float64)
    weights[:, 0] = 1 / len(rows)
    return Probe(rows, np.arange(len(rows)), weights)


def _kinds(rows: Transitions) -> np.ndarray:
    """A number below `_KINDS` for each combination of the reward's sign and termination."""
    rewards = rows.rewards if rows.steps is None else rows.rewards.sum(axis=1)
    signs = (rewards > 0).view(np.uint8) + (rewards >= 0).view(np.uint8)
    kinds: np.ndarray = signs + 3 * rows.terminated.view(np.uint8)
    return kinds


def _gain_of_even_spacing(changes: np.ndarray, chances: np.ndarray) -> float:
    """The first round's variance over a random draw's: rows close in time tend to be alike."""
    commonest = changes[chances == np.median(chances)]
    if len(commonest) < 2 or not 0 < commonest.var() < np.inf:
        return 1.0
    return float(min(1, np.square(np.diff(commonest)).mean() / 2 / commonest.var()))


def _with_floor(errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Errors plus their mean: a row that fits well now can still be harmed next."""
    floor = errors @ weights / weights.sum()
    return errors + floor if floor > 0 else np.ones(len(errors))


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0.0).astype(np.float64)
