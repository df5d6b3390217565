"""Draws the probes.

A transition's accuracy change is ΔQ·(ΔQ - 2δ), so a few of large TD error δ carry most of the
mean. They are drawn in two rounds, each with known probabilities, and weighted by the inverse:
the weighted sum is unbiased however poor the scores are.
"""

from typing import NamedTuple

import numpy as np
import torch

from interference_monitor.sampling.probe import DEVIATIONS, Probe
from interference_monitor.sampling.regression import Regression, terms_of
from interference_monitor.sampling.reservoir import KINDS, Reservoir, kinds_of
from interference_monitor.settings import PAPER_SIZE
from interference_monitor.transitions import Transitions

_BAND_SIZE = 4
# A probe is precise enough at this share of the error of the paper's 1,000 uniform draws.
_ERROR_RATIO = 0.65
# Those draws are exact on a past of 1,000, but ours need not come that close.
_LEAST_UNSEEN = 0.25
_MOST_NEEDED = 2_000


class Candidates(NamedTuple):
    """The first round: transitions at `indices` of the reservoir, and the chance that each had."""

    transitions: Transitions
    reservoir: Reservoir
    indices: np.ndarray
    chances: np.ndarray
    weights: np.ndarray
    expected_errors: np.ndarray
    """Those of their kinds."""
    probe_size: int

    @property
    def need_scores(self) -> bool:
        return len(self.indices) > self.probe_size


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
        self._error_by_kind = np.full(KINDS, np.nan)
        self.size_needed: dict[bool, float] = {}
        """By whether a probe is scored, since one that is not needs far more transitions."""

    def draw_candidates(self, reservoir: Reservoir, count: int, probe_size: int) -> Candidates:
        """The first round needs no network: terminal and rewarded transitions tend to stay hard."""
        pool = reservoir.transitions
        drawn, chances = np.arange(len(pool)), np.ones(len(pool))
        if len(pool) <= probe_size:  # The plain mean, as in the paper's recipe.
            weights = chances / len(pool)
            return Candidates(pool, reservoir, drawn, chances, weights, chances, probe_size)
        kinds = kinds_of(pool)
        counts = np.bincount(kinds, minlength=KINDS)
        expected = self._expected_errors(counts)
        if len(pool) > count:
            scores = _with_floor(expected, counts)[kinds]
            # With no second round to spread the probe over the actions, this one does.
            order = _by_action(pool, drawn) if count == probe_size else drawn
            order = order[np.argsort(kinds[order], kind="stable")]
            drawn, chances = draw_systematic(scores, count, order, self._rng)
        # The reservoir may hold too many or too few of a rare kind, but the true count is known.
        totals = reservoir.kind_counts * (counts > 0)
        weights = (totals / totals.sum() / np.maximum(counts, 1))[kinds[drawn]] / chances
        expected = expected[kinds[drawn]]
        return Candidates(pool[drawn], reservoir, drawn, chances, weights, expected, probe_size)

    def draw_probe(self, candidates: Candidates, errors: np.ndarray | None) -> Probe:
        """The second round, by the TD `errors` of two updates. Without them it keeps them all."""
        transitions, reservoir, indices, first, weights, _, size = candidates
        arrivals, second = reservoir.arrivals[indices], np.ones(len(indices))
        regression, gain = None, 0.0
        if errors is not None:
            errors = _finite(errors)
            gain = _gain_of_even_spacing(errors[0] ** 2 - errors[1] ** 2, first)
            kept, second = self._draw_by_score(candidates, errors)
            terms = terms_of(transitions, errors, size, self._rng)
            contrasts = self._contrasts(weights[kept] / second, second)
            regression = Regression(terms, weights, arrivals, kept, second, contrasts)
            transitions, arrivals, first = transitions[kept], arrivals[kept], first[kept]
            weights = weights[kept] / second
        # The reservoir and the first round leave a value to vary around the mean of its kind.
        shares = second * (first * (1 - len(reservoir) / reservoir.settled) + gain * (1 - first))
        is_plain = len(weights) == len(reservoir)
        kinds = np.zeros(len(weights), dtype=np.uint8) if is_plain else kinds_of(transitions)
        deviations = self._scatter(weights, shares, kinds)
        if regression is None:
            deviations += self._contrasts(weights, first)
        matrix = np.column_stack([weights, deviations])
        return Probe(transitions, torch.from_numpy(matrix), arrivals, reservoir, regression)

    def learn(self, probe: Probe, errors: np.ndarray) -> None:
        """Take note of the TD errors of a probe's transitions."""
        kinds = kinds_of(probe.transitions)
        mass = np.bincount(kinds, probe.weights, KINDS)
        squares = np.bincount(kinds, probe.weights * _finite(errors) ** 2, KINDS)
        seen = mass > 0
        self._error_by_kind[seen] = np.sqrt(squares[seen] / mass[seen])

    def judge(self, probe: Probe, variance: float, spread: float) -> None:
        """See what size is precise enough, given a probe's `variance` and the values' `spread`."""
        if probe.reservoir is not None and 0 < variance < np.inf and 0 < spread < np.inf:
            unseen = max(1 - PAPER_SIZE / probe.reservoir.settled, _LEAST_UNSEEN)
            allowed = _ERROR_RATIO**2 * spread / PAPER_SIZE * unseen
            needed = min(len(probe.weights) * variance / allowed, _MOST_NEEDED)
            is_scored = probe.regression is not None
            # One probe may have been lucky, so even the first goes only half of the way.
            before = self.size_needed.get(is_scored, len(probe.weights))
            self.size_needed[is_scored] = (needed + before) / 2

    def _expected_errors(self, counts: np.ndarray) -> np.ndarray:
        """A kind not met before is taken to be the harder the rarer it is."""
        known = ~np.isnan(self._error_by_kind)
        hardest = self._error_by_kind[known].max(initial=0) or 1
        guess = hardest * np.sqrt(counts.sum() / np.maximum(counts, 1))
        return np.where(known, self._error_by_kind, guess)

    def _draw_by_score(
        self, candidates: Candidates, errors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Favours large errors, and puts transitions that change alike side by side."""
        weights, size = candidates.weights, candidates.probe_size
        sizes = np.vstack([np.abs(errors), candidates.expected_errors])
        sizes /= np.maximum((sizes * weights).sum(axis=1, keepdims=True), 1e-300)
        scores = (sizes.sum(axis=0) + 1) * weights
        order = _by_action(candidates.transitions, np.argsort(errors[0]))
        bands = np.empty(len(order), dtype=np.int16)
        bands[order] = np.cumsum(scores[order]) * (size / _BAND_SIZE / scores.sum())
        # Up one band and down the next, so that neighbours stay alike across the seams.
        order = np.argsort(np.where(bands % 2, errors[1], -errors[1]))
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


def _by_action(transitions: Transitions, order: np.ndarray) -> np.ndarray:
    if (actions := transitions.discrete_actions) is None:
        return order
    return np.take(order, np.argsort(actions.astype(np.int16)[order], kind="stable"))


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
