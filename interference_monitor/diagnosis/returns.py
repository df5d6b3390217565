"""The points of a run's return, and ways to read a column of its windows."""

from dataclasses import dataclass

import numpy as np

from interference_monitor.results.history import Table, latest_branch

_ENOUGH_EVALUATIONS = 6
_RECENT_SHARE = 0.2


@dataclass(frozen=True)
class Returns:
    """The curve that the summary quotes. `Course` judges it."""

    source: str
    """Of "greedy" evaluations, or of "training" episodes."""
    timesteps: np.ndarray
    values: np.ndarray

    @staticmethod
    def of(windows: Table, greedy: Table | None) -> Returns | None:
        """Greedy ones, unless they are few and training has more. None if there are none."""
        training = Returns("training", *known(latest_branch(windows), "return"))
        evaluated = Returns("greedy", *known(latest_branch(greedy or windows), "return"))
        is_enough = len(evaluated.values) >= min(_ENOUGH_EVALUATIONS, len(training.values))
        chosen = evaluated if greedy and is_enough else training
        return chosen if len(chosen.values) else None

    @property
    def first(self) -> float:
        return float(self.values[0])

    @property
    def best(self) -> float:
        return float(self.values.max())

    @property
    def last(self) -> float:
        return float(self.values[-1])


def known(table: Table, column: str) -> tuple[np.ndarray, np.ndarray]:
    """The timesteps and values of a column's finite points."""
    if column not in table:
        return table["timestep"][:0], np.empty(0)
    is_finite = np.isfinite(table[column])
    return table["timestep"][is_finite], table[column][is_finite]


def last_fifth(values: np.ndarray) -> np.ndarray:
    return values[-max(2, round(_RECENT_SHARE * len(values))) :]


def median(values: np.ndarray) -> float:
    """Of finite values. NumPy's takes ten times as long on a few."""
    ordered, middle = np.sort(values), len(values) // 2
    return (float(ordered[middle]) + float(ordered[~middle])) / 2


def lately(table: Table, column: str) -> float:
    """The median of a column's last fifth. NaN, which fails every comparison, if it has none."""
    values = known(table, column)[1]
    return median(last_fifth(values)) if len(values) else np.nan


def since(timesteps: np.ndarray, holds: np.ndarray) -> int:
    """When the last stretch of true values began, or else the last timestep."""
    beginnings = timesteps[holds & ~np.append(False, holds[:-1])]
    return int(beginnings[-1] if len(beginnings) else timesteps[-1])
