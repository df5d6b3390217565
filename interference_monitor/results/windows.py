"""The points of the curves: statistics of the updates in one window of timesteps."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from interference_monitor.evaluation.measurements import Measurements, WorstUpdate
from interference_monitor.measures import pointwise_interference
from interference_monitor.sampling.statistics import Estimate, UpdateSample

STDERR = "stderr/"
DEFAULT_WINDOW = 2_000

# Initial weights give values of about this size at most, however small the rewards are.
_INITIAL_Q = 10.0
_POOLED_WINDOWS = 10
_MIN_POINTS = 10
_MAX_POINTS = 1_000  # TensorBoard drops points beyond this, and spikes with them.


@dataclass(frozen=True)
class Window:
    """`columns` is a row of `History.windows`; `worst` is the most harmful update."""

    columns: dict[str, float]
    worst: WorstUpdate | None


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
        return "values or targets were NaN or infinite."
    q, low, high = (window.get(name, math.nan) for name in ("q", "q_low", "q_high"))
    slack = max(high - low, _INITIAL_Q)
    if q > high + slack or q < low - slack:
        return f"mean Q was {q:.4g}, but rewards and gamma allow only {low:.3g} to {high:.3g}."
    return None


class WindowSummariser:
    """Turns each window's measurements into its points. Windows must come in order."""

    def __init__(self) -> None:
        self._recent: defaultdict[str, deque[tuple[float, float]]] = defaultdict(
            lambda: deque(maxlen=_POOLED_WINDOWS)
        )

    def __call__(self, step: int, parts: Sequence[Measurements], blocks: Sequence[str]) -> Window:
        """Every curve is NaN if any update in the window was not finite."""
        updates = [update for part in parts for update in part.updates]
        sample = UpdateSample(*np.array([(update.number, update.one_in) for update in updates]).T)
        by_block = dict(zip(blocks, np.concatenate([p.blocks for p in parts], axis=1), strict=True))
        nonfinite = int(np.isnan(by_block[blocks[0]][:, 0]).sum())
        columns: dict[str, float] = {"timestep": step, "updates": len(updates)}
        columns["nonfinite"] = nonfinite
        for name, series, estimate in _curves(sample, parts, by_block):
            totals = estimate.weights @ series
            value, variance = float(totals[0]), float(estimate.variance)
            if name not in ("max", "q") and not sample.is_whole:
                variance = self._steadied(name, value, variance)
            stderr = math.sqrt(totals[1:] @ totals[1:] / len(totals[1:]) + variance)
            columns[name] = math.nan if nonfinite else value
            columns[STDERR + name] = math.nan if nonfinite else stderr
        totals = np.sum([changes[:, 0] for changes in by_block.values()], axis=0)
        columns["harmful_share"] = math.nan if nonfinite else float(np.mean(totals > 0))
        for name in dict.fromkeys(name for part in parts for name in part.signals):
            having = [part for part in parts if name in part.signals]
            sizes = [len(part.updates) for part in having]
            columns[name] = float(
                np.average([part.signals[name] for part in having], weights=sizes)
            )
        spreads = [part.worst for part in parts if part.worst is not None]
        return Window(columns, max(spreads, key=lambda worst: worst.accuracy_change, default=None))

    def _steadied(self, name: str, value: float, variance: float) -> float:
        """A sample that missed the spikes looks calm, so recent windows set a floor."""
        recent = self._recent[name]
        if value > 0 and math.isfinite(variance):
            recent.append((variance / value / value, variance))
        if not recent:
            return variance
        relative, absolute = zip(*recent, strict=True)
        return float(np.fmax(variance, fmean(relative) * value**2 if value > 0 else min(absolute)))


def _curves(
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
