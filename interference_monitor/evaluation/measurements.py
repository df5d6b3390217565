"""What measuring a batch of updates gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from interference_monitor.evaluation.snapshots import Update
from interference_monitor.sampling.probe import Probe
from interference_monitor.transitions import Transitions, map_observations

HARMED_ROWS = 3
_MAX_SHOWN_NUMBERS = 32


@dataclass(frozen=True)
class WorstUpdate:
    """How one update changed each row: `changes` is (blocks, rows), `weights` is (rows,)."""

    update: Update
    by_block: np.ndarray
    changes: np.ndarray
    weights: np.ndarray
    harmed: Transitions
    """The rows whose squared TD error rose most, and in `harm` by how much."""
    harm: np.ndarray

    @property
    def accuracy_change(self) -> float:
        return float(self.by_block.sum())

    def describe(self, blocks: Sequence[str]) -> dict[str, Any] | None:
        """An item of `History.worst_updates`, in plain types; None if it did no harm."""
        if self.accuracy_change <= 0:
            return None
        rows = self.harmed
        return {
            "update": self.update.number,
            "timestep": self.update.timestep,
            "interference": self.accuracy_change,
            "blocks": dict(zip(blocks, self.by_block.tolist(), strict=True)),
            "transitions": [
                {
                    "accuracy_change": float(self.harm[row]),
                    "observation": map_observations(_shown, rows[row : row + 1].observations),
                    "action": _shown(rows.actions[row]),
                    "reward": float(rows.rewards[row].flat[0]),
                    "terminated": bool(rows.terminated[row]),
                }
                for row in range(len(rows))
            ],
        }


@dataclass(frozen=True)
class Measurements:
    """Means over past transitions. The last axis holds the estimate, then a probe's deviations.

    An update during which anything was not finite is NaN throughout.
    """

    updates: Sequence[Update]
    blocks: np.ndarray
    """Accuracy change, shape (blocks, updates, 1 + deviations)."""
    squared_error: np.ndarray
    value: np.ndarray
    worst: WorstUpdate | None
    target_moved: bool
    """Whether the target changed between two updates of one iteration."""
    signals: dict[str, float]
    """Companion signals, by their names in `History.windows`."""


def worst_of(
    updates: Sequence[Update], by_block: np.ndarray, changes: np.ndarray, probe: Probe
) -> WorstUpdate | None:
    """From means (blocks, updates) and the changes behind them (blocks, updates, rows)."""
    totals = by_block.sum(axis=0)
    if np.isnan(totals).all():
        return None
    worst = int(np.nanargmax(totals))
    harm = changes[:, worst].sum(axis=0)
    rows = np.argsort(-harm)[: min(HARMED_ROWS, np.count_nonzero(harm > 0))]
    return WorstUpdate(
        updates[worst],
        by_block[:, worst].copy(),
        changes[:, worst].copy(),
        probe.weights[:, 0].numpy().copy(),
        probe.rows[rows],
        harm[rows],
    )


def _shown(values: np.ndarray) -> list[float] | None:
    """Images are left out of the record."""
    return values.reshape(-1).tolist() if values.size <= _MAX_SHOWN_NUMBERS else None
