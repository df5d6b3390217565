"""From the TD errors on a probe to each update's means over all past transitions."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import torch

from interference_monitor import measures
from interference_monitor.sampling.probe import Probe
from interference_monitor.sampling.schedule import Update
from interference_monitor.transitions import Transitions, map_observations

_HARMED = 3
_MAX_SHOWN_NUMBERS = 32


@dataclass(frozen=True)
class WorstUpdate:
    """How one update changed a probe: `changes` is (blocks, transitions)."""

    update: Update
    by_block: np.ndarray
    changes: np.ndarray
    weights: np.ndarray
    harmed: Transitions
    """The transitions whose squared TD error rose most, and in `harm` by how much."""
    harm: np.ndarray

    @property
    def accuracy_change(self) -> float:
        return float(self.by_block.sum())

    def describe(self, blocks: Sequence[str]) -> dict[str, Any] | None:
        """An item of `History.worst_updates`, in plain types; None if it did no harm."""
        if self.accuracy_change <= 0:
            return None
        harmed = self.harmed
        return {
            "update": self.update.number,
            "timestep": self.update.timestep,
            "interference": self.accuracy_change,
            "blocks": dict(zip(blocks, self.by_block.tolist(), strict=True)),
            "transitions": [
                {
                    "accuracy_change": float(self.harm[index]),
                    "observation": map_observations(_shown, harmed[index : index + 1].observations),
                    "action": _shown(harmed.actions[index]),
                    "reward": float(harmed.rewards[index].flat[0]),
                    "terminated": bool(harmed.terminated[index]),
                }
                for index in range(len(harmed))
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
    signals: dict[str, float]
    """Companion signals, by their names in `History.windows`."""

    @property
    def span(self) -> int:
        """How many updates the measured ones stand for."""
        return sum(update.one_in for update in self.updates)

    def select(self, kept: np.ndarray) -> Measurements:
        """Only the updates for which `kept` is true, with no worst update and no signals."""
        means = self.blocks[:, kept], self.squared_error[kept], self.value[kept]
        return Measurements(list(compress(self.updates, kept)), *means, None, {})


def measurements_from(
    updates: Sequence[Update],
    probe: Probe,
    errors: torch.Tensor,
    values: torch.Tensor,
    signals: dict[str, float],
) -> tuple[Measurements, torch.Tensor]:
    """Also returns the accuracy changes behind the means, shape (blocks, updates, transitions).

    :param errors: shape (1 + blocks, updates, transitions, critics), like `values`.
    """
    # One array, so that one product with the weights gives every mean and its deviations.
    stacked = errors.new_empty(len(errors) + 1, *errors.shape[1:])
    stacked[:-2] = measures.accuracy_change(errors[:-1], errors[1:])
    stacked[-2], stacked[-1] = errors[0].square(), values[0, ..., : errors.shape[3]]
    stacked = stacked.squeeze(3) if stacked.shape[3] == 1 else stacked.mean(dim=3)
    known = np.array([update.transitions for update in updates])
    means, changes = probe.means(stacked, known), stacked[:-2]
    means[:, ~np.isfinite(means).all(axis=(0, 2))] = np.nan
    worst = _worst_of(updates, means[:-2, :, 0], changes.numpy(), probe)
    has_past = known > probe.arrivals.min()
    *by_block, squared_error, value = means[:, has_past]
    kept = list(compress(updates, has_past))
    return Measurements(kept, np.array(by_block), squared_error, value, worst, signals), changes


def _worst_of(
    updates: Sequence[Update], by_block: np.ndarray, changes: np.ndarray, probe: Probe
) -> WorstUpdate | None:
    """From means (blocks, updates) and the changes behind them (blocks, updates, transitions)."""
    totals = by_block.sum(axis=0)
    if np.isnan(totals).all():
        return None
    worst = int(np.nanargmax(totals))
    harm = changes[:, worst].sum(axis=0)
    harmed = np.argsort(-harm)[: min(_HARMED, np.count_nonzero(harm > 0))]
    return WorstUpdate(
        updates[worst],
        by_block[:, worst].copy(),
        changes[:, worst].copy(),
        probe.weights.copy(),
        probe.transitions[harmed],
        harm[harmed],
    )


def _shown(values: np.ndarray) -> list[float] | None:
    """Images are left out of the record."""
    return values.reshape(-1).tolist() if values.size <= _MAX_SHOWN_NUMBERS else None
