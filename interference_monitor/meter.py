"""Saves updates as they happen and measures them in batches."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from interference_monitor import probe
from interference_monitor.estimator import Estimator, Measurements
from interference_monitor.past import Past
from interference_monitor.reservoir import Fetch
from interference_monitor.schedule import Schedule
from interference_monitor.settings import Settings
from interference_monitor.snapshots import Update
from interference_monitor.td import Learner
from interference_monitor.transitions import Transitions

# Saved updates share a probe, of which each uses only the rows from its own past.
_MAX_GROWTH = 1.25


class Meter:
    """Owns the past, the schedule and the saved updates; `deliver` gets each batch's results."""

    def __init__(
        self, learner: Learner, settings: Settings, deliver: Callable[[Measurements], None]
    ) -> None:
        self.learner = learner
        self._settings = settings
        self._deliver = deliver
        self._eval_set = settings.eval_set if isinstance(settings.eval_set, Transitions) else None
        streams = np.random.default_rng(settings.seed).spawn(4)
        self._noise_rng, self._past_rng, probe_rng, schedule_rng = streams
        self._probe_size = settings.probe_size or probe.DEFAULT_ROWS
        self._sampler = probe.ProbeSampler(self._probe_size, probe_rng)
        self._schedule = Schedule(schedule_rng)
        self.past = Past(settings.reservoir_size, self._past_rng)
        self.estimator: Estimator | None = None
        self._saved: list[Update] = []
        self._open: Update | None = None
        self._last_was_saved = False

    @property
    def has_rows(self) -> bool:
        return self._eval_set is not None or self.past.count > 0

    def describe_rows(self) -> str:
        if self._eval_set is not None:
            return f"all {len(self._eval_set):,} of eval_set"
        if self._probe_size == self._settings.reservoir_size:
            return f"all of a uniform sample of up to {self._probe_size:,} past transitions"
        return f"{self._probe_size:,} weighted ones that stand for all past transitions"

    def prepare(self, sample: Transitions | None = None) -> Estimator:
        """Copy and check the learner's networks, on `sample` or else on a real row."""
        if self._eval_set is not None:
            sample, rows = self._eval_set, len(self._eval_set)
        else:
            sample, rows = sample or self.past.sample(1).rows, self._probe_size
        self.estimator = Estimator(self.learner, self._settings.blocks, sample[:1], rows)
        self._plan(self.estimator)
        return self.estimator

    def release(self) -> None:
        """Free the copies and snapshots. Saved updates must have been measured."""
        self.estimator = self._open = None
        self._saved, self._last_was_saved = [], False

    def observe(self, *step: Any) -> int:
        """Returns how many transitions `step` holds."""
        if self._eval_set is None:
            return self.past.observe(*step)
        return math.prod(np.shape(step[2]))

    def offer(self, fetch: Fetch, start: int, stop: int) -> None:
        if self._eval_set is None:
            self.past.offer(fetch, start, stop)

    def forget_past(self) -> None:
        self.past = Past(self._settings.reservoir_size, self._past_rng)

    def is_due(self) -> bool:
        """Whether the saved updates should be measured before another is added."""
        saved = self._saved
        return bool(saved) and (
            len(saved) == self.estimator.snapshots.capacity  # type: ignore[union-attr]
            or self.past.count > _MAX_GROWTH * saved[0].transitions > 0
        )

    def begin(self, number: int, timestep: int, iteration: int) -> None:
        self._open, self._last_was_saved = None, False
        if self.estimator is not None and self._schedule.measures_next() and self.has_rows:
            self.estimator.snapshots.save_start(len(self._saved))
            learner = self.learner
            self._open = Update(
                number,
                timestep,
                iteration,
                self._schedule.one_in,
                self.past.count,
                learner.gamma,
                learner.normaliser(),
            )

    def end(self) -> None:
        if self._open is not None:
            self._saved.append(self._open)
            self._open, self._last_was_saved = None, True
            self.extend()

    def extend(self) -> None:
        if self.estimator is not None and self._last_was_saved:
            self.estimator.snapshots.save_end(len(self._saved) - 1)

    def measure_saved(self) -> None:
        saved, self._saved, self._last_was_saved = self._saved, [], False
        if not saved or self.estimator is None:
            return
        source = self._eval_set or (self.past.sample(saved[-1].transitions), self._sampler)
        measured = self.estimator.measure(saved, source, int(self._noise_rng.integers(2**63)))
        if self._open is not None:
            self.estimator.snapshots.move_start_to_front(len(saved))
        self._plan(self.estimator)
        self._deliver(measured)

    def _plan(self, estimator: Estimator) -> None:
        one_in = self._settings.measure_every
        self._schedule.next_one_in = estimator.cost_model.one_in() if one_in == "auto" else one_in
