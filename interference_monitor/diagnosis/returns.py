"""A run's returns, and whether they have fallen for good."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from interference_monitor.results.history import Table, latest_branch

MIN_POINTS = 6
COLLAPSED_BELOW = 0.5
"""Of the way from the worst return to the best."""

_RECENT_SHARE = 0.2
_FALL_OVER_NOISE = 4
_LEAST_FALL = 0.4


class Fall(NamedTuple):
    best: float
    best_at: int
    recent: float
    since: int


@dataclass(frozen=True)
class Returns:
    source: str
    """Of "greedy" evaluations, or of "training" episodes."""
    timesteps: np.ndarray
    values: np.ndarray

    @staticmethod
    def of(windows: Table, greedy: Table | None) -> "Returns | None":
        """Greedy ones, if there are enough to judge by or no others. None if there are none."""
        training = Returns("training", *known(latest_branch(windows), "return"))
        evaluated = Returns("greedy", *known(latest_branch(greedy or windows), "return"))
        is_enough = len(evaluated.values) >= min(MIN_POINTS, len(training.values))
        chosen = evaluated if greedy and is_enough else training
        return chosen if len(chosen.values) else None

    @property
    def last(self) -> float:
        return float(self.values[-1])

    def lasting_fall(self) -> Fall | None:
        """The last fifth of the run has lost over half of a gain that was more than noise."""
        timesteps, returns = self.timesteps, self.values
        if len(returns) < MIN_POINTS:
            return None
        smooth = np.convolve(returns, np.ones(2) / 2, mode="valid")
        peak = int(smooth.argmax())
        best, worst = smooth[peak], min(returns[: peak + 1].min(), smooth.min())
        late, after_peak = last_fifth(returns), returns[peak + 2 :]
        if len(after_peak) < 2:
            return None
        # Low returns from before the peak are a late rise, and no fall.
        recent = max(np.median(late), np.median(after_peak[-len(late) :]))
        is_from_scratch = timesteps[0] <= 2 * (timesteps[1] - timesteps[0])
        if is_from_scratch and best - smooth[0] < COLLAPSED_BELOW * (best - recent):
            return None  # Nothing was learned: random actions just beat the first policy.
        noise = np.median(np.abs(np.diff(returns)))
        limit = worst + COLLAPSED_BELOW * (best - worst)
        least = max(_FALL_OVER_NOISE * noise, _LEAST_FALL * max(abs(best), abs(recent)))
        has_recovered = returns[-2:].min() >= limit
        if best - recent <= least or recent >= limit or has_recovered:
            return None
        top = peak + returns[peak : peak + 2].argmax()
        return Fall(returns[top], int(timesteps[top]), recent, since(timesteps, returns < limit))


def known(table: Table, column: str) -> tuple[np.ndarray, np.ndarray]:
    """The timesteps and values of a column's finite points."""
    values = table.get(column, np.full(len(table["timestep"]), np.nan))
    return table["timestep"][np.isfinite(values)], values[np.isfinite(values)]


def last_fifth(values: np.ndarray) -> np.ndarray:
    return values[-max(2, round(_RECENT_SHARE * len(values))) :]


def since(timesteps: np.ndarray, holds: np.ndarray) -> int:
    """When the last stretch of true values began."""
    return int(timesteps[holds & ~np.append(False, holds[:-1])][-1])
