"""The points of the curves: statistics of the updates in one window of steps."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from interference_monitor.evaluation.changes import Measurements, WorstUpdate
from interference_monitor.measures import pointwise_interference
from interference_monitor.results.history import History, pack
from interference_monitor.sampling.statistics import Estimate, UpdateSample

STDERR = "stderr/"
DEFAULT_WINDOW = 2_000
NOT_FINITE = "values or targets were NaN or infinite."

# Initial weights give values of about this size at most, however small the rewards are.
_INITIAL_Q = 10.0
_POOLED_WINDOWS = 10
_MIN_POINTS = 10
_MAX_POINTS = 1_000  # TensorBoard drops points beyond this, and spikes with them.


@dataclass(frozen=True)
class Window:
    columns: dict[str, float]
    """A row of `History.windows`."""
    packed: np.ndarray
    """Its measured updates that no earlier `Window` held."""
    worst: WorstUpdate | None
    worst_in_words: dict[str, Any] | None


def window_for(total_timesteps: float) -> int:
    """2,000 timesteps, or the nearest 1-2-5 number that gives 10 to 1,000 points."""
    if not math.isfinite(total_timesteps):
        return DEFAULT_WINDOW
    widths = [digit * 10**power for power in range(1, 18) for digit in (1, 2, 5)]
    widest = max((w for w in widths if w * _MIN_POINTS <= total_timesteps), default=widths[0])
    narrowest = next((w for w in widths if w * _MAX_POINTS >= total_timesteps), widths[-1])
    return max(narrowest, min(DEFAULT_WINDOW, widest))


def divergence_in(window: Mapping[str, float]) -> str | None:
    """The evidence, if a row of `History.windows` shows a diverged network.

    Healthy runs overestimate too, so Q may leave its range by the width of that range.
    """
    if window.get("nonfinite"):
        return NOT_FINITE
    q, low, high = (window.get(name, math.nan) for name in ("q", "q_low", "q_high"))
    slack = max(high - low, _INITIAL_Q)
    if q > high + slack or q < low - slack:
        return f"mean Q was {q:.4g}, but rewards and gamma allow only {low:.3g} to {high:.3g}."
    return None


class Windows:
    """Gathers measurements into windows that end at multiples of a width, and fills `history`."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._parts: list[Measurements] = []
        self._unwritten: list[np.ndarray] = []
        self._returns: list[float] = []
        self._recent: dict[str, deque[tuple[float, float]]] = defaultdict(
            lambda: deque(maxlen=_POOLED_WINDOWS)
        )
        self._bounds = {"q_low": 0.0, "q_high": 0.0}
        self.end = math.inf
        """The last step of the open window."""

    @property
    def is_empty(self) -> bool:
        return not self._parts

    def open(self, step: int, width: int) -> None:
        self.end = -(-step // width) * width

    def add(self, measured: Measurements) -> None:
        if measured.updates:
            self._parts.append(measured)
            self._unwritten.append(pack(measured))
            self._history.add_updates(self._unwritten[-1])

    def add_return(self, episode_return: float) -> None:
        self._returns.append(episode_return)

    def close(self, step: int) -> Window | None:
        """The open window, if an update in it was measured."""
        parts, step = self._parts, int(min(step, self.end))
        self._parts, self.end = [], math.inf
        if not parts:
            return None
        columns = {"timestep": step} | self._curves(parts) | self._signals(parts)
        if self._returns:
            columns["return"], self._returns = fmean(self._returns), []
        candidates = (part.worst for part in parts if part.worst is not None)
        worst = max(candidates, key=lambda worst: worst.accuracy_change, default=None)
        in_words = worst.describe(self._history.info.blocks) if worst else None
        self._history.add_window(columns, in_words)
        packed, self._unwritten = np.concatenate(self._unwritten), []
        return Window(columns, packed, worst, in_words)

    def _curves(self, parts: Sequence[Measurements]) -> dict[str, float]:
        """Every curve is NaN if any update in the window was not finite."""
        updates = [update for part in parts for update in part.updates]
        sample = UpdateSample(*np.array([(update.number, update.one_in) for update in updates]).T)
        changes = np.concatenate([part.blocks for part in parts], axis=1)
        by_block = dict(zip(self._history.info.blocks, changes, strict=True))
        totals = changes[:, :, 0].sum(axis=0)
        nonfinite = int(np.isnan(totals).sum())
        curves = {}
        for name, series, estimate in _estimates(sample, parts, by_block):
            sums = estimate.weights @ series
            curves[name], variance = float(sums[0]), float(estimate.variance)
            if name not in ("max", "q") and not sample.is_whole:
                variance = self._steadied(name, curves[name], variance)
            curves[STDERR + name] = math.sqrt(sums[1:] @ sums[1:] / len(sums[1:]) + variance)
        curves["harmful_share"] = float(np.mean(totals > 0))
        counts: dict[str, float] = {"updates": len(updates), "nonfinite": nonfinite}
        return counts | (dict.fromkeys(curves, math.nan) if nonfinite else curves)

    def _signals(self, parts: Sequence[Measurements]) -> dict[str, float]:
        signals = {}
        for name in dict.fromkeys(name for part in parts for name in part.signals):
            having = [(p.signals[name], len(p.updates)) for p in parts if name in p.signals]
            values, sizes = zip(*having, strict=True)
            if name in self._bounds:  # The widest so far, since Q remembers older scales of reward.
                values = (max(self._bounds[name], *values, key=abs),) * len(sizes)
                self._bounds[name] = values[0]
            signals[name] = float(np.average(values, weights=sizes))
        return signals

    def _steadied(self, name: str, value: float, variance: float) -> float:
        """A sample that missed the spikes looks calm, so recent windows set a floor."""
        recent = self._recent[name]
        if value > 0 and math.isfinite(variance):
            recent.append((variance / value / value, variance))
        if not recent:
            return variance
        relative, absolute = zip(*recent, strict=True)
        return float(np.fmax(variance, fmean(relative) * value**2 if value > 0 else min(absolute)))


def _estimates(
    sample: UpdateSample, parts: Sequence[Measurements], by_block: dict[str, np.ndarray]
) -> Iterator[tuple[str, np.ndarray, Estimate]]:
    harm = _clipped(np.sum(list(by_block.values()), axis=0))
    yield "tail", harm, sample.tail_mean(harm[:, 0])
    yield "mean", harm, sample.mean(harm[:, 0])
    unseen = 0.0 if sample.is_whole else math.nan  # A sample cannot bound what it left out.
    yield "max", harm, Estimate(np.arange(len(harm)) == harm[:, 0].argmax(), unseen)
    for block, changes in by_block.items():
        harm = _clipped(changes)
        yield f"block/{block}", harm, sample.tail_mean(harm[:, 0])
    squared_error = np.concatenate([part.squared_error for part in parts])
    yield "squared_td_error", squared_error, sample.mean(squared_error[:, 0])
    value = np.concatenate([part.value for part in parts])
    yield "q", value, sample.mean(value[:, 0])


def _clipped(changes: np.ndarray) -> np.ndarray:
    """Clip the estimates at zero, and turn each deviation into that of the clipped estimate."""
    clipped = pointwise_interference(changes[:, :1])
    deviations = pointwise_interference(changes[:, :1] + changes[:, 1:]) - clipped
    return np.hstack([clipped, deviations])
