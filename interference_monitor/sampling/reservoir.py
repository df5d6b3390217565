"""A uniform sample of all past transitions."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from interference_monitor.transitions import Transitions

Fetch: TypeAlias = Callable[[np.ndarray], Transitions]

DEFAULT_ROWS = 32_000
DEFAULT_BYTES = 100_000_000
# Rows are fetched this many bytes at a time, so a preloaded image buffer needs no second copy.
_FETCH_BYTES = 8_000_000


@dataclass
class _Offer:
    fetch: Fetch
    start: int
    stop: int


class Reservoir:
    """Vitter's Algorithm R. Rows are offered by number and only the chosen ones are ever read."""

    def __init__(self, capacity: int | None, rng: np.random.Generator) -> None:
        self._capacity = capacity
        self._rng = rng
        self._offers: deque[_Offer] = deque()
        self._storage: Transitions | None = None
        self._arrivals = np.empty(0, dtype=np.int64)
        self.settled = 0

    def __len__(self) -> int:
        return min(self.settled, len(self._arrivals))

    @property
    def rows(self) -> Transitions:
        """A view of the sample of the first `settled` transitions."""
        if self._storage is None:
            raise ValueError("No transition has been observed yet.")
        return self._storage[: len(self)]

    @property
    def arrivals(self) -> np.ndarray:
        """For each row, how many transitions came before it."""
        return self._arrivals[: len(self)]

    def offer(self, fetch: Fetch, start: int, stop: int) -> None:
        """Note the rows numbered `start` to `stop`, which `fetch` can read until they settle."""
        last = self._offers[-1] if self._offers else None
        if last is not None and last.fetch == fetch and last.stop == start:
            last.stop = stop
        elif stop > start:
            self._offers.append(_Offer(fetch, start, stop))

    def settle(self, until: int) -> None:
        """Keep or drop each offered row, up to the first `until` transitions in all."""
        while self._offers and self.settled < until:
            offer = self._offers[0]
            count = min(offer.stop - offer.start, until - self.settled)
            self._admit(offer.fetch, offer.start, count)
            offer.start += count
            self.settled += count
            if offer.start == offer.stop:
                self._offers.popleft()

    def _admit(self, fetch: Fetch, start: int, count: int) -> None:
        if self._storage is None:
            self._storage = self._allocate(fetch(np.array([start])))
        capacity = len(self._arrivals)
        arrivals = self.settled + np.arange(count)
        drawn = (self._rng.random(count) * (arrivals + 1)).astype(np.int64)
        slots = np.where(arrivals < capacity, arrivals, drawn)
        newest_first = np.flatnonzero(slots < capacity)[::-1]
        slots, winners = np.unique(slots[newest_first], return_index=True)
        chosen = newest_first[winners]
        self._arrivals[slots] = arrivals[chosen]
        step = max(1, _FETCH_BYTES * capacity // self._storage.nbytes)
        for first in range(0, len(slots), step):
            part = slice(first, first + step)
            rows = fetch(start + chosen[part]).columns()
            storage = self._storage.columns()
            if not all(
                np.can_cast(rows[name].dtype, storage[name].dtype, "same_kind") for name in rows
            ):
                # The first rows happened to hold whole numbers.
                wider = {n: c.astype(np.result_type(c, rows[n])) for n, c in storage.items()}
                self._storage, storage = Transitions.from_columns(wider), wider
            for name, column in rows.items():
                storage[name][slots[part]] = column

    def _allocate(self, row: Transitions) -> Transitions:
        capacity = self._capacity or max(1, min(DEFAULT_ROWS, DEFAULT_BYTES // row.nbytes))
        self._arrivals = np.zeros(capacity, dtype=np.int64)
        return row.map(lambda column: np.zeros((capacity, *column.shape[1:]), column.dtype))
