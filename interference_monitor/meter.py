"""Saves updates as they happen and measures them in batches."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from interference_monitor.evaluation.changes import Estimator
from interference_monitor.evaluation.measurements import Measurements
from interference_monitor.evaluation.snapshots import Update
from interference_monitor.sampling import probe
from interference_monitor.sampling.past import Past
from interference_monitor.sampling.schedule import Schedule
from interference_monitor.settings import Settings
from interference_monitor.td import Learner
from interference_monitor.transitions import Transitions

# Saved updates share a probe, of which each uses only the rows from its own past.
_MAX_GROWTH = 1.5

# When a target changes after a long rest, TD errors and updates are for a while a hundred times
# their usual size. Those updates get a probe of their own, and a larger one.
_LONG_REST = 1_000
_JOLT_UPDATES = 64
_JOLT_ROWS = 512
# A past this short is measured whole.
_SHORT_PAST = 1_024
# Images make do with the fewest rows, which leaves time for more updates.
_MAX_PROBE_BYTES = 8_000_000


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
        self._row_choices: Sequence[int] = probe.DEFAULT_ROWS
        if self._eval_set is not None:
            self._row_choices = [len(self._eval_set)]
        elif settings.probe_size:
            self._row_choices = [settings.probe_size]
        elif settings.reservoir_size:
            self._row_choices = [min(rows, settings.reservoir_size) for rows in probe.DEFAULT_ROWS]
        self._sampler = probe.ProbeSampler(self._row_choices[0], probe_rng)
        self._schedule = Schedule(schedule_rng)
        self.past = Past(settings.reservoir_size, self._past_rng)
        self.estimator: Estimator | None = None
        self.wants_companions = True
        self._saved: list[Update] = []
        self._open: Update | None = None
        self._last_was_saved = False
        self._due_at = math.inf
        self._may_enlarge = self._eval_set is None and not settings.probe_size
        self._jolt = range(1, 1 + _JOLT_UPDATES) if self._may_enlarge else range(0)

    @property
    def has_rows(self) -> bool:
        return self._eval_set is not None or self.past.count > 0

    def describe_rows(self) -> str:
        if self._eval_set is not None:
            return f"all {len(self._eval_set):,} of eval_set"
        if self._sampler.size == self._settings.reservoir_size:
            return f"all of a uniform sample of up to {self._sampler.size:,} past transitions"
        if self.past.count <= min(self._sampler.size, self._settings.reservoir_size or math.inf):
            return "all past transitions"
        return f"{self._sampler.size:,} weighted ones that stand for all past transitions"

    def prepare(self, sample: Transitions | None = None) -> Estimator:
        """Copy and check the learner's networks, on `sample` or else on a real row."""
        sample = self._eval_set or sample or self.past.sample(1).rows
        if self._may_enlarge and sample[:1].nbytes * _SHORT_PAST > _MAX_PROBE_BYTES:
            self._row_choices, self._may_enlarge, self._jolt = (
                self._row_choices[-1:],
                False,
                range(0),
            )
        self.estimator = Estimator(self.learner, self._settings, sample[:1], self._row_choices[0])
        self._plan(self.estimator)
        return self.estimator

    def release(self) -> None:
        """Free the copies and snapshots. Saved updates must have been measured."""
        self.estimator = self._open = None
        self._take_saved()

    def observe(self, *step: Any) -> int:
        """Returns how many transitions `step` holds."""
        if self._eval_set is None:
            return self.past.observe(*step)
        return math.prod(np.shape(step[2]))

    def forget_past(self) -> None:
        self.past = Past(self._settings.reservoir_size, self._past_rng)

    def is_due(self) -> bool:
        """Whether the saved updates should be measured before another is added."""
        return self.past.count > self._due_at

    def end_iteration(self, updates: int, length: int) -> None:
        """Note that the target changed after `updates` in all and `length` since it last did."""
        if length >= _LONG_REST and self._may_enlarge and self._schedule.one_in == 1:
            self._jolt = range(updates + 1, updates + 1 + _JOLT_UPDATES)
            self._due_at = -1

    def begin(self, number: int, timestep: int, iteration: int) -> None:
        self._open, self._last_was_saved = None, False
        estimator, schedule, learner = self.estimator, self._schedule, self.learner
        if estimator is not None and (schedule.measures_all or schedule.measures_next()):
            estimator.snapshots.save_start(len(self._saved))
            self._open = Update(
                number,
                timestep,
                iteration,
                schedule.one_in,
                self.past.count,
                learner.gamma,
                learner.normaliser(),
            )

    def end(self) -> None:
        update, saved = self._open, self._saved
        if update is None or self.estimator is None or not (update.transitions or self._eval_set):
            return
        snapshots = self.estimator.snapshots
        snapshots.save_end(len(saved))
        if len(saved) + 1 == snapshots.capacity or update.number == self._jolt.stop - 1:
            self._due_at = -1
        elif not saved:
            self._due_at = _MAX_GROWTH * update.transitions
        saved.append(update)
        self._open, self._last_was_saved = None, True

    def extend(self) -> None:
        if self.estimator is not None and self._last_was_saved:
            self.estimator.snapshots.save_end(len(self._saved) - 1)

    def measure_saved(self) -> None:
        saved = self._take_saved()
        if not saved or self.estimator is None:
            return
        if saved[0].number in self._jolt and saved[0].one_in == 1:
            self._sampler.size = _JOLT_ROWS
        if self._may_enlarge and saved[-1].transitions <= _SHORT_PAST:
            self._sampler.size = _SHORT_PAST
        source = self._eval_set or (self.past.sample(saved[-1].transitions), self._sampler)
        seed = int(self._noise_rng.integers(2**63))
        measured = self.estimator.measure(saved, source, seed, self.wants_companions)
        self.wants_companions = False
        if self._open is not None:
            self.estimator.snapshots.move_start_to_front(len(saved))
        self._deliver(measured)
        self._plan(self.estimator)

    def _take_saved(self) -> list[Update]:
        saved, self._saved = self._saved, []
        self._last_was_saved, self._due_at = False, math.inf
        return saved

    def _plan(self, estimator: Estimator) -> None:
        one_in = self._settings.measure_every
        choices, self._sampler.size = self._row_choices, self._row_choices[0]
        if one_in == "auto":
            enough = min((n for n in choices if n >= self._sampler.rows_needed), default=choices[0])
            self._sampler.size, one_in = estimator.cost_model.plan(choices, enough)
        self._schedule.set_share(one_in)
