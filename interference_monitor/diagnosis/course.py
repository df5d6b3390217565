"""Whether a run's return rose or fell by more than its episodes' own spread explains.

Episodes are pooled into points, and stretches of one to a few points are compared.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from interference_monitor.diagnosis.returns import known
from interference_monitor.results.history import History, Table, latest_branch

# Shares of what the return had gained: lost in a fall that lasts, lost in one that was made up,
# and still missing as long as it lasts.
COLLAPSE_SHARE, SETBACK_SHARE, STILL_LOST_SHARE = 0.45, 0.5, 0.4
FALL_OVER_ERROR = 4.5
"""High, because every pair of stretches is a chance for a false alarm."""
RISE_OVER_ERROR = 3.0

_LEAST_EPISODES, _FEW_EPISODES = 4, 10
_POINTS, _MOST_POINTS, _LONG_POINT = 40, 200, 1_000
_WIDTHS = 1, 2, 4
_OPENING_POINTS, _GAIN_OVER_SPREAD = 3, 2.5
_LEAST_SHARE_OF_BEST, _KEPT_SHARE_OF_A_SPIKE = 0.3, 0.2
_EPISODES_OF_AN_EVALUATION = 10


class Stretches(NamedTuple):
    """Each covers the groups of episodes from `start` to just before `stop`."""

    start: np.ndarray
    stop: np.ndarray
    episodes: np.ndarray
    mean: np.ndarray
    error: np.ndarray
    spread: np.ndarray

    def at(self, index: np.ndarray | slice | int) -> Stretches:
        return Stretches(*[column[index] for column in self])


class Fall(NamedTuple):
    source: str
    best: float
    best_at: int
    worst: float
    episodes: tuple[int, int]
    """How many `best` and `worst` are the means of."""
    error: float
    """The standard error of the difference, if nothing had changed."""
    since: int
    last: float
    made_up_at: float
    """The return from which it counts as made up."""
    is_made_up: bool


@dataclass(frozen=True)
class Course:
    """Groups of episodes in the order of time. An evaluation is one group."""

    source: str
    timesteps: np.ndarray
    counts: np.ndarray
    means: np.ndarray
    deviations: np.ndarray
    was_pretrained: bool
    least_episodes: int = 1
    """In a point. Of many environments, the first to finish are not a fair sample."""

    @staticmethod
    def of_training(history: History, windows: Table) -> Course:
        table = history.episodes
        steps = table["timestep"]
        if not len(steps):  # An older record has only the windows' means.
            steps, means = known(windows, "return")
            counts, was_pretrained = np.ones(len(steps)), _was_pretrained(history, steps)
            return Course("training", steps, counts, means, 0 * counts, was_pretrained)
        if (steps[1:] < steps[:-1]).any():
            is_latest = steps <= np.minimum.accumulate(steps[::-1])[::-1]
            table = {name: column[is_latest] for name, column in table.items()}
        steps, counts, means, deviations = table.values()
        least = max(_LEAST_EPISODES, int(history.info.setup.get("n_envs", 1)))
        was_pretrained = _was_pretrained(history, steps)
        return Course("training", steps, counts, means, deviations, was_pretrained, least)

    @staticmethod
    def of_evaluations(history: History, greedy: History) -> Course:
        table = latest_branch(greedy.evaluations)
        steps, means = known(table, "return")
        errors = table["stderr/return"][np.isfinite(table["return"])]
        counts = np.where(np.isfinite(errors), _EPISODES_OF_AN_EVALUATION, 1)
        deviations = np.nan_to_num(errors) * np.sqrt(counts - 1)
        return Course("greedy", steps, counts, means, deviations, _was_pretrained(history, steps))

    @property
    def episodes(self) -> int:
        return int(self.counts.sum())

    @property
    def points(self) -> int:
        return len(self._edges) - 1

    @property
    def is_constant(self) -> bool:
        """Whether nearly every episode had the same return."""
        usual = (self.means == np.median(self.means)) & (self.deviations == 0)
        return bool(self.counts[usual].sum() >= 0.95 * self.episodes)

    @property
    def last(self) -> float:
        width = 2 if self.source == "training" and self.points > 4 else 1
        return float(self._sliding(width).mean[-1])

    @cached_property
    def ends(self) -> Stretches:
        """The first and the last fifth."""
        edges, fifth = self._edges, max(1, self.points // 5)
        return self._stretches(edges[[0, -1 - fifth]], edges[[fifth, -1]])

    @cached_property
    def has_risen(self) -> bool:
        """Whether some end of the run is clearly better than some beginning."""
        if self.points < 2:
            return False
        widths = np.maximum(1, self.points // np.array([_MOST_POINTS, 10, 5, 3]))
        first = self._stretches(0 * widths, self._edges[widths])
        last = self._stretches(self._edges[-1 - widths[2:]], self._edges[[-1, -1]])
        rises = last.mean[:, None] - first.mean
        # The mean of a few skewed returns strays further than its standard error says.
        limits = np.where(first.episodes < _FEW_EPISODES, FALL_OVER_ERROR, RISE_OVER_ERROR)
        limits[-1] = RISE_OVER_ERROR  # A whole third counts however few they are.
        return bool((rises > limits * np.hypot(last.error[:, None], first.error)).any())

    @cached_property
    def fall(self) -> Fall | None:
        """The latest fall that has not been made up, or else the deepest of all."""
        if self.points < 2:
            return None
        points, (peaks, lows) = self._sliding(1), self._peaks_and_later_lows()
        depth, error = peaks.mean - lows.mean, np.hypot(peaks.error, lows.error)
        is_deep = depth > FALL_OVER_ERROR * self._chance(peaks, lows)
        if not is_deep.any():
            return None
        gain, is_real = self._gains(peaks, lows)
        is_real &= is_deep
        last, made_up_at = self.last, peaks.mean - STILL_LOST_SHARE * gain
        # The best and the worst of many stretches are each a little lucky.
        lasts = is_real & (last < made_up_at) & (depth - error >= COLLAPSE_SHARE * gain)
        lasts &= peaks.stop == peaks.stop[lasts].max(initial=0)
        chosen = lasts if lasts.any() else is_real & (depth - 2 * error >= SETBACK_SHARE * gain)
        if not chosen.any():
            return None
        worst = int(np.argmax(depth * chosen))
        peak, low = peaks.at(worst), lows.at(worst)
        later = points.at(points.stop > peak.stop)
        is_up = later.mean >= peak.mean - STILL_LOST_SHARE * gain[worst] / 2
        is_up &= later.stop <= (later.stop[-1] - 1 if lasts.any() else low.start)
        # It began at the first low point after the return had last been near its best.
        is_down = (later.mean < made_up_at[worst]) & (later.stop > later.stop[is_up].max(initial=0))
        began = later.start[is_down.argmax() if is_down.any() else -1]
        return Fall(
            self.source,
            float(peak.mean),
            int(self.timesteps[peak.stop - 1]),
            float(low.mean),
            (int(peak.episodes), int(low.episodes)),
            float(self._chance(peak, low)),
            int(self.timesteps[max(began, peak.stop)]),
            last,
            float(made_up_at[worst]),
            not lasts.any(),
        )

    def _gains(self, peaks: Stretches, lows: Stretches) -> tuple[np.ndarray, np.ndarray]:
        """What there was to lose at each peak, and whether that was anything."""
        opening = self._sliding(1).at(np.arange(max(1, min(_OPENING_POINTS, self.points // 4))))
        floor = min(opening.mean[0], opening.mean.mean(), self.ends.mean[0])
        gain = peaks.mean - floor
        if self.was_pretrained:  # Nobody saw what it had gained.
            gain = np.maximum.reduce([gain, np.abs(peaks.mean), np.abs(lows.mean)])
            return gain, gain > 0
        # Random actions may beat a first policy, and early ups and downs lose little.
        spread = opening.spread.mean()
        least = max(
            _GAIN_OVER_SPREAD * spread,
            _LEAST_SHARE_OF_BEST * (self._sliding(2).mean.max() - floor),
        )
        start = opening.at(0)._replace(episodes=opening.episodes.sum(), spread=spread)
        return gain, gain > np.maximum(least, FALL_OVER_ERROR * self._chance(peaks, start))

    def _chance(self, first: Stretches, second: Stretches) -> np.ndarray:
        """The standard error of a difference, if both are episodes of one policy."""
        squares = sum((part.episodes - 1) * part.spread**2 for part in (first, second))
        variance = squares / np.maximum(first.episodes + second.episodes - 2, 1)
        weight = 1 / first.episodes + 1 / second.episodes
        error: np.ndarray = np.sqrt(np.maximum(variance, self._usual_variance) * weight)
        return error

    def _peaks_and_later_lows(self) -> tuple[Stretches, Stretches]:
        """A peak must have been held. One evaluation will do after a lesser gain that was held."""
        single, *held = (self._sliding(width) for width in _WIDTHS)
        # A trained policy may be lost within a few episodes.
        firsts = np.arange(1, min(len(self.means), _LEAST_EPISODES + 1) * self.was_pretrained)
        pairs = [self._pairs([*held, self._stretches(0 * firsts, firsts)], [single, *held])]
        if self.source == "greedy":
            gains = self.means - self.means.min()
            kept = np.maximum.accumulate(np.append(0, np.minimum(gains[1:], gains[:-1])))
            is_no_fluke = kept >= _KEPT_SHARE_OF_A_SPIKE * gains
            pairs.append(self._pairs([single.at(is_no_fluke)], held))
        peaks, lows = zip(*pairs, strict=True)
        return _joined(peaks), _joined(lows)

    def _pairs(
        self, earlier: list[Stretches], later: list[Stretches]
    ) -> tuple[Stretches, Stretches]:
        """Each of `later`, after the best of `earlier` that precedes it."""
        peaks, lows = _joined(earlier), _joined(later)
        if not self.was_pretrained:  # An untrained policy's greedy return is luck.
            peaks = peaks.at(self.timesteps[peaks.start] > 0)
        peaks = peaks.at(np.argsort(peaks.stop, kind="stable"))
        scores = peaks.mean - peaks.error
        is_record = scores >= np.maximum.accumulate(scores)
        peaks = peaks.at(is_record)
        best = np.searchsorted(peaks.stop, lows.start, side="right") - 1
        return peaks.at(best[best >= 0]), lows.at(best >= 0)

    @cached_property
    def _edges(self) -> np.ndarray:
        """Of the points. What is left over joins the last."""
        if self.least_episodes == 1 or not len(self.means):
            return np.arange(len(self.means) + 1)
        length = self.timesteps[-1] - self.timesteps[0]
        span = float(max(min(length / _POINTS, _LONG_POINT), length / _MOST_POINTS))
        totals, steps, edges = self._sums[0].data, self.timesteps.data, [0]
        while (start := edges[-1]) < len(steps):
            by_count = bisect_left(totals, totals[start] + self.least_episodes)
            # The first episodes show where the run started from.
            by_time = bisect_left(steps, steps[start - 1] + span) + 1 if start else 0
            if (stop := max(by_count, by_time)) > len(steps):
                break
            edges.append(stop)
        return np.array([0, *edges[1:-1], len(steps)])

    def _sliding(self, width: int) -> Stretches:
        """Of 1, 2 or 4 points."""
        return self._slidings[width]

    @cached_property
    def _slidings(self) -> dict[int, Stretches]:
        edges = self._edges
        starts, stops = [edges[:-w] for w in _WIDTHS], [edges[w:] for w in _WIDTHS]
        every = self._stretches(np.concatenate(starts), np.concatenate(stops))
        spans = pairwise(accumulate(map(len, starts), initial=0))
        return {width: every.at(slice(*span)) for width, span in zip(_WIDTHS, spans, strict=True)}

    def _stretches(self, start: np.ndarray, stop: np.ndarray) -> Stretches:
        count, mean, variance = self._moments(start, stop)
        error = np.sqrt(np.maximum(variance, self._usual_variance) / count)
        return Stretches(start, stop, count, mean, error, np.sqrt(variance))

    def _moments(self, start: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, ...]:
        count, total, squares = self._sums[:, stop] - self._sums[:, start]
        variance = np.maximum(squares - total**2 / count, 0) / np.maximum(count - 1, 1)
        return count, self.means[0] + total / count, variance

    @cached_property
    def _sums(self) -> np.ndarray:
        offsets = self.means - self.means[0]  # Keeps the squares exact where returns are large.
        sums = np.zeros((3, len(offsets) + 1))
        for row, factor in zip(sums, (1, offsets, offsets**2 + self.deviations**2), strict=True):
            np.cumsum(self.counts * factor, out=row[1:])
        return sums

    @cached_property
    def _usual_variance(self) -> float:
        """A few episodes may agree by chance, so no stretch counts as calmer than the run."""
        count, means, variances = self._moments(self._edges[:-1], self._edges[1:])
        if count.max() > 1:
            return float(variances.mean())
        return float(np.median(np.abs(np.diff(means))) ** 2) if len(means) > 2 else 0.0


def _joined(parts: Sequence[Stretches]) -> Stretches:
    return Stretches(*map(np.concatenate, zip(*parts, strict=True)))


def _was_pretrained(history: History, timesteps: np.ndarray) -> bool:
    """Where that was not recorded, a run whose returns begin late was resumed."""
    if history.info.was_pretrained is not None:
        return history.info.was_pretrained
    return len(timesteps) > 1 and bool(timesteps[0] > 2 * np.diff(timesteps).max())
