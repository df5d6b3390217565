"""The weighted transitions on which updates are measured.

A transition's accuracy change is ΔQ·(ΔQ - 2δ), so a few of large TD error δ carry most of the
mean. They are drawn in two rounds, each with known probabilities, and weighted by the inverse:
the weighted sum is unbiased however poor the scores are.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from interference_monitor.sampling.reservoir import Reservoir
from interference_monitor.settings import PAPER_SIZE
from interference_monitor.transitions import Transitions

DEVIATIONS = 24
_BAND_SIZE = 4
_KINDS = 6
# A probe is precise enough at a little under half the error of the paper's 1,000 uniform draws.
_ERROR_RATIO = 0.45
_CHECKED_UPDATES = 32


class Candidates(NamedTuple):
    """The first round: transitions at `indices` of the reservoir, and the chance that each had."""

    transitions: Transitions
    reservoir: Reservoir
    indices: np.ndarray
    chances: np.ndarray
    probe_size: int

    @property
    def need_scores(self) -> bool:
        return len(self.indices) > self.probe_size


class Scores(NamedTuple):
    """For each candidate, its TD error and how far the updates move its value."""

    errors: np.ndarray
    moves: np.ndarray


@dataclass(frozen=True)
class Probe:
    """Transitions, and the matrix that turns a value for each into a mean and its sampling error.

    Column 0 of `weights` estimates the mean over all past transitions. Each further column gives
    one random deviation whose variance is that of the estimate. Deviations add up like the
    estimates do, so they carry the error into any weighted sum of updates.
    """

    transitions: Transitions
    weights: torch.Tensor
    indices: np.ndarray
    reservoir: Reservoir | None = None
    """Where it was drawn from. None for a fixed set."""

    def future_of(self, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What came after updates that each knew `known` transitions, and the factor to make it up.

        What remains is a sample of exactly that update's past, so waiting to measure adds no bias.
        The factor is 0 if nothing remains.
        """
        if self.reservoir is None:
            return np.zeros((len(known), 0), dtype=bool), np.ones(len(known))
        arrivals = self.reservoir.arrivals
        future = arrivals[self.indices] >= known[:, None]
        recent = np.sort(arrivals[arrivals >= known[0]])
        past = len(arrivals) - len(recent) + np.searchsorted(recent, known)
        return future, np.where(future.all(axis=1), 0, len(arrivals) / np.maximum(past, 1))


def draw_systematic(
    scores: np.ndarray, count: int, order: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw `count` distinct items, evenly spaced along `order`, with chances ∝ positive `scores`.

    Returns the items, in that order, and the chance that each had.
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
    """Draws probes, and remembers which kinds of transition have had large TD errors."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._error_by_kind = np.full(_KINDS, np.nan)
        self.size_needed = math.inf

    def draw_candidates(self, reservoir: Reservoir, count: int, probe_size: int) -> Candidates:
        """The first round needs no network: terminal and rewarded transitions tend to stay hard."""
        pool = reservoir.transitions
        if len(pool) <= count:
            return Candidates(pool, reservoir, np.arange(len(pool)), np.ones(len(pool)), probe_size)
        kinds = _kinds(pool)
        known = ~np.isnan(self._error_by_kind)
        # A kind not met before is assumed to be as hard as the hardest.
        errors = np.where(known, self._error_by_kind, self._error_by_kind[known].max(initial=0))
        scores = _with_floor(errors, np.bincount(kinds, minlength=_KINDS))[kinds]
        drawn, chances = draw_systematic(scores, count, np.argsort(kinds, kind="stable"), self._rng)
        return Candidates(pool[drawn], reservoir, drawn, chances, probe_size)

    def draw_probe(self, candidates: Candidates, scores: Scores | None) -> Probe:
        """The second round. Without `scores` it keeps every candidate."""
        transitions, reservoir, indices, first, _ = candidates
        second, gain = np.ones(len(indices)), 1.0
        if scores is not None:
            errors, moves = map(_finite, scores)
            gain = _gain_of_even_spacing(errors * moves, first)
            kept, second = self._draw_by_score(candidates, errors, moves)
            transitions, indices, first = transitions[kept], indices[kept], first[kept]
        weights = 1 / (len(reservoir) * first * second)
        # Earlier rounds leave a value to vary around a mean: of the whole past, then of its kind.
        pooled = first * second * (1 - len(reservoir) / reservoir.settled)
        deviations = (
            self._scatter(weights, pooled, np.zeros(len(indices), dtype=np.uint8))
            + self._scatter(weights, gain * second * (1 - first), _kinds(transitions))
            + self._contrasts(weights, second)
        )
        matrix = torch.from_numpy(np.column_stack([weights, deviations]))
        return Probe(transitions, matrix, indices, reservoir)

    def learn(self, probe: Probe, errors: np.ndarray) -> None:
        """Take note of the TD errors of a probe's transitions."""
        kinds, weights = _kinds(probe.transitions), probe.weights[:, 0].numpy()
        mass = np.bincount(kinds, weights, _KINDS)
        squares = np.bincount(kinds, weights * _finite(errors) ** 2, _KINDS)
        seen = mass > 0
        self._error_by_kind[seen] = np.sqrt(squares[seen] / mass[seen])

    def judge(self, probe: Probe, changes: torch.Tensor) -> None:
        """From accuracy changes (blocks, updates, transitions), see what size is precise enough."""
        totals = changes[:, :: math.ceil(changes.shape[1] / _CHECKED_UPDATES)].sum(dim=0)
        sums = totals @ probe.weights
        uniform = float((totals - sums[:, :1]).square().sum(dim=0) @ probe.weights[:, 0])
        ours = float(sums[:, 1:].square().mean(dim=1).sum())
        if 0 < ours < math.inf and 0 < uniform < math.inf:
            needed = len(probe.indices) * ours / (uniform / PAPER_SIZE) / _ERROR_RATIO**2
            earlier = needed if self.size_needed == math.inf else self.size_needed
            self.size_needed = max(needed, math.sqrt(needed * earlier))  # quick up, slow down

    def _draw_by_score(
        self, candidates: Candidates, errors: np.ndarray, moves: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Favours large errors, and puts transitions that change alike side by side."""
        actions, size = candidates.transitions.actions, candidates.probe_size
        scores = _with_floor(np.abs(errors), 1 / candidates.chances) / candidates.chances
        order = np.argsort(errors)
        if actions.dtype.kind in "iu" and actions.size == len(errors):
            order = order[np.argsort(actions.reshape(-1).astype(np.int16)[order], kind="stable")]
        bands = np.empty(len(errors), dtype=np.int16)
        bands[order] = np.cumsum(scores[order]) * (size / _BAND_SIZE / scores.sum())
        # Up one band and down the next, so that neighbours stay alike across the seams.
        order = np.argsort(np.where(bands % 2, moves, -moves))
        order = order[np.argsort(bands[order], kind="stable")]
        return draw_systematic(scores, size, order, self._rng)

    def _scatter(self, weights: np.ndarray, shares: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Random sums with the variance Σ share · (weight · distance from the group's mean)²."""
        deviations: np.ndarray = self._signs(len(weights)) * (weights * np.sqrt(shares))[:, None]
        for group in set(groups.tolist()):
            members = groups == group
            centre = deviations[members].sum(axis=0) / weights[members].sum()
            deviations[members] -= np.outer(weights[members], centre)
        return deviations

    def _contrasts(self, weights: np.ndarray, chances: np.ndarray) -> np.ndarray:
        """In a systematic draw a value varies only as far as it strays from its two neighbours."""
        drawn = np.flatnonzero(chances < 1)
        contrasts = self._signs(len(drawn))
        if len(drawn) > 2:
            padded = np.zeros((len(drawn) + 2, DEVIATIONS))
            padded[2:-2] = contrasts[2:] / np.sqrt(6 * (len(drawn) - 2) / len(drawn))
            contrasts = np.diff(padded, 2, axis=0)
        deviations = np.zeros((len(weights), DEVIATIONS))
        deviations[drawn] = contrasts * (weights * np.sqrt(1 - chances))[drawn, None]
        return deviations

    def _signs(self, count: int) -> np.ndarray:
        return self._rng.integers(0, 2, (count, DEVIATIONS), dtype=np.int8) * 2.0 - 1


def whole_probe(transitions: Transitions) -> Probe:
    """Every transition with the same weight, and so no sampling error."""
    weights = torch.zeros(len(transitions), 1 + DEVIATIONS, dtype=torch.float64)
    weights[:, 0] = 1 / len(transitions)
    return Probe(transitions, weights, np.arange(len(transitions)))


def _kinds(transitions: Transitions) -> np.ndarray:
    """A number below `_KINDS` for each combination of the reward's sign and termination."""
    rewards = transitions.rewards if transitions.steps is None else transitions.rewards.sum(axis=1)
    signs = (rewards > 0).view(np.uint8) + (rewards >= 0).view(np.uint8)
    kinds: np.ndarray = signs + 3 * transitions.terminated.view(np.uint8)
    return kinds


def _gain_of_even_spacing(changes: np.ndarray, chances: np.ndarray) -> float:
    """The first round's variance over a random draw's: neighbours in time tend to be alike."""
    commonest = changes[chances == np.median(chances)]
    if len(commonest) < 2 or not 0 < commonest.var() < np.inf:
        return 1.0
    return float(min(1, np.square(np.diff(commonest)).mean() / 2 / commonest.var()))


def _with_floor(errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Errors plus their mean: a transition that fits well now can still be harmed next."""
    floor = errors @ weights / weights.sum()
    return errors + floor if floor > 0 else np.ones(len(errors))


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0.0).astype(np.float64)
