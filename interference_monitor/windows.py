"""The points of the curves: statistics of the updates in one window of timesteps."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from interference_monitor.estimator import Measurements, Spread
from interference_monitor.measures import pointwise_interference
from interference_monitor.sampling import Estimate, UpdateSample

STDERR = "stderr/"
DEFAULT_WINDOW = 1_000

_MIN_POINTS = 10
_MAX_POINTS = 1_000  # TensorBoard drops points beyond this, and spikes with them.


@dataclass(frozen=True)
class Window:
    """`columns` is a row of `History.windows`; `worst` is the most harmful update."""

    columns: dict[str, float]
    worst: Spread | None


def window_for(total_timesteps: float) -> int:
    """1,000 timesteps, or the nearest 1-2-5 number that gives 10 to 1,000 points."""
    if not math.isfinite(total_timesteps):
        return DEFAULT_WINDOW
    widths = [digit * 10**power for power in range(1, 18) for digit in (1, 2, 5)]
    widest = max((w for w in widths if w * _MIN_POINTS <= total_timesteps), default=widths[0])
    narrowest = next((w for w in widths if w * _MAX_POINTS >= total_timesteps), widths[-1])
    return max(narrowest, min(DEFAULT_WINDOW, widest))


def summarise_window(step: int, parts: Sequence[Measurements], blocks: Sequence[str]) -> Window:
    """A curve is NaN if any update in the window was not finite."""
    updates = [update for part in parts for update in part.updates]
    sample = UpdateSample(*np.array([(update.number, update.one_in) for update in updates]).T)
    by_block = np.concatenate([part.blocks for part in parts], axis=1)
    nonfinite = int(np.isnan(by_block[0, :, 0]).sum())
    columns: dict[str, float] = {"timestep": step, "updates": len(updates), "nonfinite": nonfinite}
    for name, series, estimate in _curves(sample, parts, dict(zip(blocks, by_block, strict=True))):
        value, *deviations = estimate.weights @ series
        stderr = math.sqrt(np.mean(np.square(deviations)) + estimate.variance)
        columns[name] = math.nan if nonfinite else float(value)
        columns[STDERR + name] = math.nan if nonfinite else stderr
    spreads = [part.worst for part in parts if part.worst is not None]
    return Window(columns, max(spreads, key=lambda spread: spread.accuracy_change, default=None))


def _curves(
    sample: UpdateSample, parts: Sequence[Measurements], by_block: dict[str, np.ndarray]
) -> Iterator[tuple[str, np.ndarray, Estimate]]:
    harm = _clipped(np.sum(list(by_block.values()), axis=0))
    yield "tail", harm, sample.tail_mean(harm[:, 0])
    yield "mean", harm, sample.mean(harm[:, 0])
    yield "max", harm, Estimate(np.arange(len(harm)) == harm[:, 0].argmax())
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
