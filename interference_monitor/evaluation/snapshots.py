"""Weights saved around updates, so that many updates can be evaluated together later."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from interference_monitor.evaluation.replica import Replica, padding_after

_SMALL_BYTES = 300_000


@dataclass(frozen=True)
class States:
    """Snapshots of a replica, as bytes and as one stacked view per tensor."""

    bytes: torch.Tensor
    tensors: list[torch.Tensor]
    _by_place: dict[int, list[torch.Tensor]] = field(default_factory=dict)

    @staticmethod
    def allocate(replica: Replica, count: int) -> States:
        # NumPy asks for huge pages, which makes walking through them much cheaper.
        data = torch.from_numpy(np.zeros((count, replica.nbytes), np.uint8)).to(replica.device)
        return States(data, replica.views(data))

    def at(self, place: int) -> list[torch.Tensor]:
        if place not in self._by_place:
            self._by_place[place] = [tensor[place] for tensor in self.tensors]
        return self._by_place[place]


class Snapshots:
    """All that happens during an update: copies on the network's device, with no host sync."""

    def __init__(self, network: Replica, target: Replica, capacity: int) -> None:
        self._network, self._target = network, target
        self.capacity = capacity
        self.before = States.allocate(network, capacity)
        self.after = States.allocate(network, capacity)
        self.target = States.allocate(target, capacity)

    def save_start(self, place: int) -> None:
        _copy(self._network, self.before, place)
        _copy(self._target, self.target, place)

    def save_end(self, place: int) -> None:
        _copy(self._network, self.after, place)

    def move_start_to_front(self, place: int) -> None:
        for states in (self.before, self.target):
            states.bytes[0] = states.bytes[place]

    def start_of(self, place: int) -> torch.Tensor:
        """The whole state before an update."""
        return self.before.bytes[place]

    def finish(self, count: int, needed: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """For each update: does it start where the last one ended, and is its target the same?

        Only the bytes can tell: version counters miss Polyak updates and fused optimizers.
        Where they are the same, only the `needed` tensors of `before` can be read afterwards.
        """
        return (
            _same_as_previous(self.before.bytes[1:count], self.after.bytes[: count - 1]),
            _same_as_previous(self.target.bytes[1:count], self.target.bytes[: count - 1]),
        )


class SmallSnapshots(Snapshots):
    """For small networks on a CPU, where a call into torch costs more than the copy it makes.

    Comparing at once is free of syncs here, so only what changed is written.
    """

    def __init__(self, network: Replica, target: Replica, capacity: int) -> None:
        super().__init__(network, target, capacity)
        self._read_network, self._read_target = _Reader(network).read, _Reader(target).read
        self._before, self._after, self._targets = (
            [state.data for state in states.bytes.numpy()]
            for states in (self.before, self.after, self.target)
        )
        self._same = [(False, False)] * capacity
        self._start = self._end = self._frozen = self._new_frozen = b""

    def save_start(self, place: int) -> None:
        start, frozen = self._read_network(), self._read_target()
        same_start, same_target = (
            place > 0 and start == self._end,
            place > 0 and frozen == self._frozen,
        )
        if not same_start:
            self._before[place][:] = start
        if not same_target:
            self._targets[place][:] = frozen
        self._same[place] = same_start, same_target
        self._start, self._new_frozen = start, frozen

    def save_end(self, place: int) -> None:
        self._after[place][:] = self._end = self._read_network()
        self._frozen = self._new_frozen

    def move_start_to_front(self, place: int) -> None:
        self._before[0][:], self._targets[0][:] = self._start, self._new_frozen
        self._same[0] = False, False

    def start_of(self, place: int) -> torch.Tensor:
        return self.after.bytes[place - 1] if self._same[place][0] else self.before.bytes[place]

    def finish(self, count: int, needed: list[int]) -> tuple[np.ndarray, np.ndarray]:
        same_start, same_target = np.array(self._same[:count]).T
        places = torch.from_numpy(np.flatnonzero(same_start))
        for number in needed:
            self.before.tensors[number][places] = self.after.tensors[number][places - 1]
        return same_start, same_target


def snapshot_bytes(network: Replica, target: Replica) -> int:
    """What one update takes."""
    return 2 * network.nbytes + target.nbytes


def snapshots_for(network: Replica, target: Replica, capacity: int) -> Snapshots:
    on_cpu = network.device.type == target.device.type == "cpu"
    is_small = on_cpu and snapshot_bytes(network, target) < _SMALL_BYTES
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


def _copy(replica: Replica, states: States, place: int) -> None:
    with torch.no_grad():
        torch._foreach_copy_(states.at(place), replica.live_tensors())


def _same_as_previous(states: torch.Tensor, previous: torch.Tensor) -> np.ndarray:
    states, previous = states.view(torch.int64), previous.view(torch.int64)
    if states.is_cpu:  # NumPy compares several times faster
        same = (states.numpy() == previous.numpy()).all(axis=1)
    else:
        same = (states == previous).all(dim=1).cpu().numpy()
    return np.concatenate([[False], same])
