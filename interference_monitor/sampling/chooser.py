"""Follows the budget: which updates to save, when to measure them, and on what probe."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from interference_monitor.sampling import budget
from interference_monitor.sampling.probe import Probe, whole_probe
from interference_monitor.sampling.reservoir import Reservoir
from interference_monitor.sampling.sampler import Candidates, ProbeSampler
from interference_monitor.sampling.schedule import Schedule, Update
from interference_monitor.settings import Settings

_REMEMBERED_UPDATES = 64


class Feedback(NamedTuple):
    """What measuring on a probe tells about the next one."""

    td_errors: np.ndarray
    """Of each transition, at a usual update."""
    variance: float
    """Of the estimate of an update's accuracy change."""
    spread: float
    """The variance of that change from one transition to the next."""
    misses: np.ndarray
    """For each update, the three fields of `budget.Misses` as flags."""


class Chooser:
    def __init__(
        self, settings: Settings, probe_rng: np.random.Generator, schedule_rng: np.random.Generator
    ) -> None:
        self._settings = settings
        self._sampler, self.schedule = ProbeSampler(probe_rng), Schedule(schedule_rng)
        self._after_rest = 1, 1 + budget.UPDATES_AFTER_REST
        self._allowance: float | None = None
        self._time_each = 0.0
        self.widths = 1
        """How many a window should take."""

    def fit(self, sizes: budget.Sizes) -> None:
        """Start anew with networks of these sizes. `plan` must follow."""
        self._sizes, self._misses = sizes, np.array([1.0, 1.0, 0.0])

    def plan(self, past: int, pace: budget.Pace) -> None:
        """Set the share, for a `past` of this many transitions."""
        rows = self._probe_size(past, self._sizes.queue_length)
        misses = budget.Misses(*self._misses.tolist())
        is_scored = self._settings.eval_set is None and past > rows
        rows = rows if self._settings.eval_set else min(rows, round(past * budget.MAX_GROWTH))
        schedule, each = self.schedule, budget.measuring_time(self._sizes, rows, misses, is_scored)
        schedule.share, self.widths = budget.plan(self._settings, self._sizes, each, pace)
        left = budget.allowance(self._settings, pace)
        if self._allowance is not None:
            left = self._allowance + schedule.certain * self._time_each
        schedule.certain, self._allowance, self._time_each = int(left // each), left % each, each

    def end_rest(self, updates: int) -> None:
        """Note that the target changed after a long rest, and `updates` in all."""
        self._after_rest = updates + 1, updates + 1 + budget.UPDATES_AFTER_REST

    def is_due(self, first: Update, number: int, transitions: int) -> bool:
        """Whether update `number` cannot share a probe with the `first` of the queue."""
        return transitions > budget.MAX_GROWTH * first.transitions or (
            not budget.fixed_size(self._settings)
            and self._sizes.queue_length >= budget.UPDATES_AFTER_REST
            and any(first.number < edge <= number for edge in self._after_rest)
        )

    def draw_candidates(self, reservoir: Reservoir, queue: Sequence[Update]) -> Candidates:
        size = self._probe_size(queue[-1].transitions, len(queue))
        count = budget.candidate_count(size, len(queue))
        return self._sampler.draw_candidates(reservoir, count, size)

    def draw_probe(self, candidates: Candidates | None, errors: np.ndarray | None) -> Probe:
        """Without candidates, the whole `eval_set`."""
        if candidates is not None:
            return self._sampler.draw_probe(candidates, errors)
        assert self._settings.fixed_transitions is not None
        return whole_probe(self._settings.fixed_transitions)

    def learn(self, probe: Probe, feedback: Feedback) -> None:
        if probe.reservoir is not None:
            self._sampler.learn(probe, feedback.td_errors)
            self._sampler.judge(probe, feedback.variance, feedback.spread)
        novelty = min(1, len(feedback.misses) / _REMEMBERED_UPDATES + 0.2)
        self._misses += novelty * (feedback.misses.mean(axis=0) - self._misses)

    def describe(self, probe: Probe) -> str:
        size, reservoir = len(probe.transitions), probe.reservoir
        if reservoir is None:
            return f"all {size:,} of eval_set"
        if size == len(reservoir) and (limit := self._settings.reservoir_size):
            return f"all of a uniform sample of up to {limit:,} past transitions"
        if size == reservoir.settled:
            return "all past transitions"
        return f"{size:,} weighted ones that stand for all past transitions"

    def _probe_size(self, past: int, updates: int) -> int:
        is_scored, each = budget.are_scored(updates), self._sizes.transition_bytes
        needed = self._sampler.size_needed.get(is_scored)
        return budget.probe_size(self._settings, each, past, needed, is_scored)
