"""Weights saved around updates, so that many updates can be evaluated together later."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from interference_monitor.replica import Replica
from interference_monitor.td import Normaliser

_MAX_UPDATES = 256
_MAX_BYTES = 84_000_000
_MAX_ROW_VALUES = 1_000_000


class Update(NamedTuple):
    """What held when a measured update began."""

    number: int
    timestep: int
    iteration: int
    one_in: int
    transitions: int
    gamma: float
    normaliser: Normaliser | None


@dataclass(frozen=True)
class States:
    """Rows of a replica's state, as bytes and as one stacked view per tensor."""

    rows: torch.Tensor
    tensors: list[torch.Tensor]

    @staticmethod
    def allocate(replica: Replica, count: int) -> "States":
        rows = torch.zeros(count, replica.nbytes, dtype=torch.uint8, device=replica.device)
        return States(rows, replica.views(rows))

    def by_row(self) -> list[list[torch.Tensor]]:
        return [list(row) for row in zip(*(t.unbind() for t in self.tensors), strict=True)]


def capacity_for(network: Replica, target: Replica, probe_rows: int) -> int:
    """How many updates to hold at once."""
    by_weights = _MAX_BYTES // (2 * network.nbytes + target.nbytes)
    return max(1, min(_MAX_UPDATES, by_weights, _MAX_ROW_VALUES // probe_rows))


class Snapshots:
    """All that happens during an update: copies on the network's device, with no host sync."""

    def __init__(self, network: Replica, target: Replica, capacity: int) -> None:
        self._network, self._target = network, target
        self.capacity = capacity
        self.before = States.allocate(network, capacity)
        self.after = States.allocate(network, capacity)
        self.target = States.allocate(target, capacity)
        self._at_start = [
            weights + frozen
            for weights, frozen in zip(self.before.by_row(), self.target.by_row(), strict=True)
        ]
        self._at_end = self.after.by_row()

    def save_start(self, row: int) -> None:
        _copy(self._at_start[row], self._network.live() + self._target.live())

    def save_end(self, row: int) -> None:
        _copy(self._at_end[row], self._network.live())

    def move_start_to_front(self, row: int) -> None:
        for states in (self.before, self.target):
            states.rows[0] = states.rows[row]

    def continuity(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """For each update: does it start where the last one ended, and is its target the same?

        Only the bytes can tell. Version counters miss Polyak updates and fused optimizers.
        """
        return (
            _same_as_previous(self.before.rows[1:count], self.after.rows[: count - 1]),
            _same_as_previous(self.target.rows[1:count], self.target.rows[: count - 1]),
        )


def _copy(destinations: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    # `torch.no_grad()` takes as long as the copy does on a small network.
    was_enabled = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)
    try:
        torch._foreach_copy_(destinations, sources)
    finally:
        torch._C._set_grad_enabled(was_enabled)


def _same_as_previous(rows: torch.Tensor, previous: torch.Tensor) -> np.ndarray:
    rows, previous = rows.view(torch.int64), previous.view(torch.int64)
    if rows.is_cpu:  # NumPy compares several times faster
        same = (rows.numpy() == previous.numpy()).all(axis=1)
    else:
        same = (rows == previous).all(dim=1).cpu().numpy()
    return np.concatenate([[False], same])
