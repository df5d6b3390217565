"""Follows the budget's plan: which updates to save, when to measure them, and on what probe."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from interference_monitor.sampling import budget
from interference_monitor.sampling.probe import Candidates, Probe, ProbeSampler, Scores, whole_probe
from interference_monitor.sampling.reservoir import Reservoir
from interference_monitor.sampling.schedule import Odds, Schedule, Update
from interference_monitor.settings import Settings

# Reuse is assumed for this many updates, so that one early target sync does not set the share.
_CALM_UPDATES = 16


class Feedback(NamedTuple):
    """What measuring on a probe tells about the next one."""

    td_errors: np.ndarray
    """Of each transition, at the middle update."""
    changes: torch.Tensor
    """Accuracy changes, shape (blocks, updates, transitions)."""
    misses: np.ndarray
    """For each pair of successive updates, the three fields of `budget.Misses` as flags."""


class Chooser:
    def __init__(
        self, settings: Settings, probe_rng: np.random.Generator, schedule_rng: np.random.Generator
    ) -> None:
        self._settings = settings
        self._sampler, self._schedule = ProbeSampler(probe_rng), Schedule(schedule_rng)
        self._odds = Odds()
        self._after_rest = range(1, 1 + budget.UPDATES_AFTER_REST)
        self._may_enlarge = False

    def fit(self, sizes: budget.Sizes) -> None:
        """Plan anew for networks of these sizes."""
        self._sizes, self._pairs, self._misses = sizes, _CALM_UPDATES, np.zeros(3)
        self._may_enlarge = budget.may_enlarge(self._settings, sizes.transition_bytes)
        self._replan()

    def stands_for(self, last_step: Callable[[], float]) -> int:
        """For how many updates the next one stands: 0 if it is not to be measured."""
        if self._plan.one_in == 1:
            return 1
        one_in = self._odds.one_in(1 / self._plan.one_in, last_step())
        return one_in if self._schedule.takes(one_in) else 0

    def end_iteration(self, updates: int, length: int) -> None:
        """Note that the target changed after `updates` in all and `length` since it last did."""
        if length >= budget.LONG_REST and self._plan.one_in == 1:
            self._after_rest = range(updates + 1, updates + 1 + budget.UPDATES_AFTER_REST)

    def is_due(self, queue: Sequence[Update], transitions: int) -> bool:
        """Whether the next update cannot share a probe with those in `queue`."""
        rest = self._after_rest
        return transitions > budget.MAX_GROWTH * queue[0].transitions or (
            self._may_enlarge and queue[-1].number + 1 in (rest.start, rest.stop)
        )

    def draw_candidates(self, reservoir: Reservoir, queue: Sequence[Update]) -> Candidates:
        size = self._plan.probe_size
        if self._may_enlarge and queue[-1].transitions <= budget.SHORT_PAST:
            size = budget.SHORT_PAST
        elif self._may_enlarge and queue[0].number in self._after_rest and queue[0].one_in == 1:
            size = budget.PROBE_AFTER_REST
        count = budget.candidate_count(size, len(queue))
        return self._sampler.draw_candidates(reservoir, count, size)

    def draw_probe(self, candidates: Candidates | None, scores: Scores | None) -> Probe:
        """Without candidates, the whole `eval_set`."""
        if candidates is not None:
            return self._sampler.draw_probe(candidates, scores)
        assert self._settings.fixed_transitions is not None
        return whole_probe(self._settings.fixed_transitions)

    def learn(self, probe: Probe, feedback: Feedback) -> None:
        if probe.reservoir is not None:
            self._sampler.learn(probe, feedback.td_errors)
            self._sampler.judge(probe, feedback.changes)
        self._pairs += len(feedback.misses)
        self._misses += feedback.misses.sum(axis=0)
        self._replan()

    def describe(self, probe: Probe) -> str:
        size, reservoir = len(probe.transitions), probe.reservoir
        if reservoir is None:
            return f"all {size:,} of eval_set"
        if size == len(reservoir) and (limit := self._settings.reservoir_size):
            return f"all of a uniform sample of up to {limit:,} past transitions"
        if size == reservoir.settled:
            return "all past transitions"
        return f"{size:,} weighted ones that stand for all past transitions"

    def _replan(self) -> None:
        misses = budget.Misses(*self._misses / self._pairs)
        self._plan = budget.plan(self._settings, self._sizes, misses, self._sampler.size_needed)
