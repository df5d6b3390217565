"""Weights saved around updates, so that many updates can be evaluated together later."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from interference_monitor.evaluation.replica import Replica, padding_after
from interference_monitor.td import Normaliser

_MAX_UPDATES = 512
_MAX_BYTES = 84_000_000
_MAX_ROW_VALUES = 1_000_000
_SMALL_BYTES = 300_000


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
    _by_row: dict[int, list[torch.Tensor]] = field(default_factory=dict)

    @staticmethod
    def allocate(replica: Replica, count: int) -> "States":
        # NumPy asks for huge pages, which makes walking through the rows much cheaper.
        rows = torch.from_numpy(np.zeros((count, replica.nbytes), np.uint8)).to(replica.device)
        return States(rows, replica.views(rows))

    def row(self, row: int) -> list[torch.Tensor]:
        if row not in self._by_row:
            self._by_row[row] = [tensor[row] for tensor in self.tensors]
        return self._by_row[row]


class Snapshots:
    """All that happens during an update: copies on the network's device, with no host sync."""

    def __init__(self, network: Replica, target: Replica, capacity: int) -> None:
        self._network, self._target = network, target
        self.capacity = capacity
        self.before = States.allocate(network, capacity)
        self.after = States.allocate(network, capacity)
        self.target = States.allocate(target, capacity)

    def save_start(self, row: int) -> None:
        _copy(self._network, self.before, row)
        _copy(self._target, self.target, row)

    def save_end(self, row: int) -> None:
        _copy(self._network, self.after, row)

    def move_start_to_front(self, row: int) -> None:
        for states in (self.before, self.target):
            states.rows[0] = states.rows[row]

    def start_of(self, row: int) -> torch.Tensor:
        """The whole state before an update."""
        return self.before.rows[row]

    def finish(self, count: int, needed: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """For each update: does it start where the last one ended, and is its target the same?

        Only the bytes can tell: version counters miss Polyak updates and fused optimizers.
        Where they are the same, only the `needed` tensors of `before` can be read afterwards.
        """
        return (
            _same_as_previous(self.before.rows[1:count], self.after.rows[: count - 1]),
            _same_as_previous(self.target.rows[1:count], self.target.rows[: count - 1]),
        )


class SmallSnapshots(Snapshots):
    """For small networks on a CPU, where a call into torch costs more than the copy it makes.

    Comparing at once is free of syncs here, so only what changed is written.
    """

    def __init__(self, network: Replica, target: Replica, capacity: int) -> None:
        super().__init__(network, target, capacity)
        self._read_network, self._read_target = _Reader(network).read, _Reader(target).read
        self._before, self._after, self._targets = (
            [row.data for row in states.rows.numpy()]
            for states in (self.before, self.after, self.target)
        )
        self._same = [(False, False)] * capacity
        self._start = self._end = self._frozen = self._new_frozen = b""

    def save_start(self, row: int) -> None:
        start, frozen = self._read_network(), self._read_target()
        same_start, same_target = row > 0 and start == self._end, row > 0 and frozen == self._frozen
        if not same_start:
            self._before[row][:] = start
        if not same_target:
            self._targets[row][:] = frozen
        self._same[row] = same_start, same_target
        self._start, self._new_frozen = start, frozen

    def save_end(self, row: int) -> None:
        self._after[row][:] = self._end = self._read_network()
        self._frozen = self._new_frozen

    def move_start_to_front(self, row: int) -> None:
        self._before[0][:], self._targets[0][:] = self._start, self._new_frozen
        self._same[0] = False, False

    def start_of(self, row: int) -> torch.Tensor:
        return self.after.rows[row - 1] if self._same[row][0] else self.before.rows[row]

    def finish(self, count: int, needed: list[int]) -> tuple[np.ndarray, np.ndarray]:
        same_start, same_target = np.array(self._same[:count]).T
        rows = torch.from_numpy(np.flatnonzero(same_start))
        for number in needed:
            self.before.tensors[number][rows] = self.after.tensors[number][rows - 1]
        return same_start, same_target


def snapshots_for(network: Replica, target: Replica, probe_rows: int) -> Snapshots:
    update_bytes = 2 * network.nbytes + target.nbytes
    capacity = max(1, min(_MAX_UPDATES, _MAX_BYTES // update_bytes, _MAX_ROW_VALUES // probe_rows))
    is_small = network.device.type == target.device.type == "cpu" and update_bytes < _SMALL_BYTES
    return (SmallSnapshots if is_small else Snapshots)(network, target, capacity)


class _Reader:
    """Reads the live tensors of a replica's original, laid out as the replica's state."""

    def __init__(self, replica: Replica) -> None:
        self._stores: Any = [store for store, _ in replica.live_slots]
        self._keys: Any = [key for _, key in replica.live_slots]
        self._addresses: list[int] = []
        self._pieces: list[bytes | memoryview] = []

    def read(self) -> bytes:
        live: list[torch.Tensor] = list(map(dict.__getitem__, self._stores, self._keys))
        addresses = list(map(torch.Tensor.data_ptr, live))
        if addresses != self._addresses:  # `param.data = ...` moves a tensor
            self._addresses = addresses if all(t.is_contiguous() for t in live) else []
            self._pieces = []
            for tensor in live:
                flat = tensor.detach().contiguous().view(-1)
                self._pieces.append(flat.view(torch.uint8).numpy().data)
                if padding := padding_after(tensor):
                    self._pieces.append(bytes(padding))
        return b"".join(self._pieces)


def _copy(replica: Replica, states: States, row: int) -> None:
    with torch.no_grad():
        torch._foreach_copy_(states.row(row), [store[key] for store, key in replica.live_slots])


def _same_as_previous(rows: torch.Tensor, previous: torch.Tensor) -> np.ndarray:
    rows, previous = rows.view(torch.int64), previous.view(torch.int64)
    if rows.is_cpu:  # NumPy compares several times faster
        same = (rows.numpy() == previous.numpy()).all(axis=1)
    else:
        same = (rows == previous).all(dim=1).cpu().numpy()
    return np.concatenate([[False], same])
