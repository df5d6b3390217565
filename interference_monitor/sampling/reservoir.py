"""A uniform sample of all past transitions."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from interference_monitor.sampling.staging import StagedSteps
from interference_monitor.transitions import Transitions

type Fetch = Callable[[np.ndarray], Transitions]

DEFAULT_SIZE = 32_000
DEFAULT_BYTES = 100_000_000
# Fetching this many bytes at a time spares a preloaded image buffer a second copy.
_FETCH_BYTES = 8_000_000
_FEWEST_IN_A_CHECK, _MOST_IN_A_SKIM = 500, 65_536
KINDS = 6


def kinds_of(transitions: Transitions) -> np.ndarray:
    """A number below `KINDS` for each combination of the reward's sign and termination."""
    rewards = transitions.rewards if transitions.steps is None else transitions.rewards.sum(axis=1)
    signs = (rewards > 0).view(np.uint8) + (rewards >= 0).view(np.uint8)
    kinds: np.ndarray = signs + 3 * transitions.terminated.view(np.uint8)
    return kinds


@dataclass
class _Offer:
    fetch: Fetch
    skim: Fetch
    start: int
    stop: int


class Reservoir:
    """Vitter's Algorithm R. Transitions are offered by number, and only the kept ones are read."""

    def __init__(self, capacity: int | None, rng: np.random.Generator) -> None:
        self._capacity, self._rng = capacity, rng
        self._staged = StagedSteps()
        self._offers: deque[_Offer] = deque()
        self._storage: Transitions | None = None
        self._arrivals = np.empty(0, dtype=np.int64)
        self.offered = 0
        """How many transitions there have been."""
        self.settled = 0
        """How many of them have been kept or dropped."""
        self.first_nonfinite: tuple[int, str] | None = None
        """The number of the first transition with NaN or infinity, and the column."""
        self.kind_counts = np.zeros(KINDS, dtype=np.int64)
        """Of all settled transitions, kept or not."""

    def __len__(self) -> int:
        return min(self.settled, len(self._arrivals))

    @property
    def transitions(self) -> Transitions:
        """A view of the sample of the settled transitions."""
        if self._storage is None:
            raise ValueError("No transition has been observed yet.")
        return self._storage[: len(self)]

    @property
    def arrivals(self) -> np.ndarray:
        """For each kept transition, how many came before it."""
        return self._arrivals[: len(self)]

    @property
    def is_backed_up(self) -> bool:
        return self._staged.is_full

    def observe(self, *step: Any) -> int:
        """Offer a copy of one step, and return how many transitions it holds."""
        count = self._staged.add(*step)
        self.offered += count
        return count

    def offer(self, fetch: Fetch, skim: Fetch, start: int, stop: int) -> None:
        """Offer transitions `start` to `stop`, which `fetch` can read until they settle.

        :param skim: like `fetch`, but it may leave the observations empty.
        """
        self.offered += stop - start
        last = self._offers[-1] if self._offers else None
        if last is not None and last.fetch == fetch and last.stop == start:
            last.stop = stop
        elif stop > start:
            self._offers.append(_Offer(fetch, skim, start, stop))

    def settle(self, until: int | None = None) -> None:
        """Keep or drop each of the first `until` transitions, by default all."""
        if staged := self._staged.take():
            empty = np.empty((len(staged), 0))
            skimmed = staged.replace(observations=empty, next_observations=empty)
            self._offers.append(_Offer(staged.__getitem__, skimmed.__getitem__, 0, len(staged)))
        until = self.offered if until is None else until
        while self._offers and self.settled < until:
            offer = self._offers[0]
            count = min(offer.stop - offer.start, until - self.settled)
            self._admit(offer, count)
            offer.start += count
            self.settled += count
            if offer.start == offer.stop:
                self._offers.popleft()

    def withdraw_offers(self) -> None:
        """Go on as if what has not settled had never been offered."""
        self._offers.clear()
        self._staged, self.offered = StagedSteps(), self.settled

    def _admit(self, offer: _Offer, count: int) -> None:
        if self._storage is None:
            self._storage = self._allocate(offer.fetch(np.array([offer.start])))
            self._arrivals = np.zeros(len(self._storage), dtype=np.int64)
        capacity = len(self._arrivals)
        arrivals = self.settled + np.arange(count)
        drawn = (self._rng.random(count) * (arrivals + 1)).astype(np.int64)
        slots = np.where(arrivals < capacity, arrivals, drawn)
        newest_first = np.flatnonzero(slots < capacity)[::-1]
        slots, winners = np.unique(slots[newest_first], return_index=True)
        chosen = newest_first[winners]
        self._arrivals[slots] = arrivals[chosen]
        step = max(1, _FETCH_BYTES * capacity // self._storage.nbytes)
        # Copying every image just to look at it would be too slow.
        is_large = step < _FEWEST_IN_A_CHECK
        look, stride = (offer.skim, _MOST_IN_A_SKIM) if is_large else (offer.fetch, step)
        for numbers in np.split(np.arange(count), range(stride, count, stride)):
            seen = look(offer.start + numbers)
            self.kind_counts += np.bincount(kinds_of(seen), minlength=KINDS)
            self._check(seen, numbers)
        for first in range(0, len(slots), step):
            part = slice(first, first + step)
            kept = offer.fetch(offer.start + chosen[part])
            if is_large:
                self._check(kept, chosen[part])
            self._store(self._storage, kept.columns(), slots[part])

    def _check(self, transitions: Transitions, numbers: np.ndarray) -> None:
        if not self.first_nonfinite and (place := transitions.first_nonfinite()):
            self.first_nonfinite = self.settled + int(numbers[place[0]]), place[1]

    def _store(self, storage: Transitions, new: dict[str, np.ndarray], slots: np.ndarray) -> None:
        columns = storage.columns()
        if not all(np.can_cast(new[n].dtype, columns[n].dtype, "same_kind") for n in new):
            # The first transitions happened to hold whole numbers.
            columns = {n: c.astype(np.result_type(c, new[n])) for n, c in columns.items()}
            self._storage = Transitions.from_columns(columns)
        for name, column in new.items():
            columns[name][slots] = column

    def _allocate(self, one: Transitions) -> Transitions:
        capacity = self._capacity or max(1, min(DEFAULT_SIZE, DEFAULT_BYTES // one.nbytes))
        return one.map(lambda column: np.zeros((capacity, *column.shape[1:]), column.dtype))
