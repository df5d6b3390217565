"""Weights saved around updates, so that many updates can be evaluated together later."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from interference_monitor.replica import Replica, Slot
from interference_monitor.td import Normaliser

_MAX_UPDATES = 256
_MAX_BYTES = 84_000_000
_MAX_ROW_VALUES = 1_000_000
_SMALL_TENSOR_BYTES = 1_000_000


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


def capacity_for(network: Replica, target: Replica, probe_rows: int) -> int:
    """How many updates to hold at once."""
    by_weights = _MAX_BYTES // (2 * network.nbytes + target.nbytes)
    return max(1, min(_MAX_UPDATES, by_weights, _MAX_ROW_VALUES // probe_rows))


class Snapshots:
    """All that happens during an update: copies on the network's device, with no host sync."""

    def __init__(self, network: Replica, target: Replica, capacity: int) -> None:
        self.capacity = capacity
        self.before = States.allocate(network, capacity)
        self.after = States.allocate(network, capacity)
        self.target = States.allocate(target, capacity)
        self.save_start = _Saver(
            network.live_slots + target.live_slots, self.before.tensors + self.target.tensors
        ).save
        self.save_end = _Saver(network.live_slots, self.after.tensors).save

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


class _Saver:
    """Copies live tensors into one row of their stacks."""

    def __init__(self, slots: list[Slot], stacks: list[torch.Tensor]) -> None:
        self._slots = slots
        self._addresses: list[int] = []
        self._sources: list[memoryview] = []
        self._as_memory = all(
            tensor.is_cpu and tensor.is_contiguous() and 0 < tensor.nbytes < _SMALL_TENSOR_BYTES
            for tensor in (store[key] for store, key in slots)
        )
        columns = [_memory_rows(stack) if self._as_memory else stack.unbind() for stack in stacks]
        self._rows: list[Any] = list(zip(*columns, strict=True))

    def save(self, row: int) -> None:
        if not self._as_memory:
            with torch.no_grad():
                torch._foreach_copy_(self._rows[row], [store[key] for store, key in self._slots])
            return
        # Small tensors take longer to pass through torch's dispatcher than to copy.
        addresses = [store[key].data_ptr() for store, key in self._slots]
        if addresses != self._addresses:  # `param.data = ...` moves a tensor
            live = [store[key] for store, key in self._slots]
            self._sources = [_memory_rows(t.detach().contiguous()[None])[0] for t in live]
            self._addresses = addresses if all(t.is_contiguous() for t in live) else []
        for destination, source in zip(self._rows[row], self._sources):  # noqa: B905
            destination[:] = source


def _memory_rows(stack: torch.Tensor) -> list[memoryview]:
    as_bytes = stack.unsqueeze(-1).view(torch.uint8)
    return [row.reshape(-1).data for row in as_bytes.numpy()]


def _same_as_previous(rows: torch.Tensor, previous: torch.Tensor) -> np.ndarray:
    rows, previous = rows.view(torch.int64), previous.view(torch.int64)
    if rows.is_cpu:  # NumPy compares several times faster
        same = (rows.numpy() == previous.numpy()).all(axis=1)
    else:
        same = (rows == previous).all(dim=1).cpu().numpy()
    return np.concatenate([[False], same])
