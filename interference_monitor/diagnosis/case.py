"""All that the rules may know of one run."""

import math
import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from interference_monitor.diagnosis.course import Course, Fall
from interference_monitor.diagnosis.returns import known
from interference_monitor.results.history import History, RunInfo, Table, latest_branch

LEAST_EPISODES = 12
LEAST_TIMESTEPS = 2_000
"""Before it, a flat return says nothing."""


@dataclass(frozen=True)
class Case:
    history: History
    greedy: History | None = None
    first_nan: int | None = None
    """The timestep of the first measured update that was not finite, if known."""

    @property
    def info(self) -> RunInfo:
        return self.history.info

    @cached_property
    def all_windows(self) -> Table:
        return self.history.windows

    @cached_property
    def windows(self) -> Table:
        return latest_branch(self.all_windows)

    @cached_property
    def training(self) -> Course:
        return Course.of_training(self.history, self.windows)

    @cached_property
    def evaluated(self) -> Course:
        return Course.of_evaluations(self.history, self.greedy or History())

    @property
    def was_pretrained(self) -> bool:
        return self.training.was_pretrained or self.evaluated.was_pretrained

    @property
    def has_risen(self) -> bool:
        return self.training.has_risen or self.evaluated.has_risen

    @cached_property
    def fall(self) -> Fall | None:
        return self._seen_fall() or self._raised_fall()

    def _raised_fall(self) -> Fall | None:
        """It stands however small it looks later, and also after `learn()` has counted anew."""
        raised = self.info.raised.get("collapse") or self.info.raised.get("setback") or {}
        if "fall" not in raised:
            return None
        fall = Fall(**raised["fall"])
        course = self.training if fall.source == "training" else self.evaluated
        last = course.last if course.points else fall.last
        return fall._replace(last=last, is_made_up=last >= fall.made_up_at)

    def _seen_fall(self) -> Fall | None:
        """Of the greedy return, or else of the training return if the greedy one did not hold."""
        if self.greedy is None and not self.training.fall:
            return None
        greedy, fall = self.evaluated, self.training.fall
        if greedy.fall or not fall or self._explores_more(fall):
            return greedy.fall
        before, after = greedy.timesteps < fall.since, greedy.timesteps >= fall.since
        before &= self.was_pretrained | (greedy.timesteps > fall.best_at / 2)  # or it saw no peak
        if after.sum() < 2 or not before.any():
            return fall
        best = greedy.means[before][-3:].max()
        return fall if best - greedy.means[after].min() > (fall.best - fall.worst) / 3 else None

    def _explores_more(self, fall: Fall) -> bool:
        timesteps, rates = known(self.windows, "exploration")
        if not len(rates):
            return False
        before = rates[timesteps <= max(fall.best_at, timesteps[0])][-1]
        return bool(rates[timesteps >= min(fall.since, timesteps[-1])][:2].max() > before + 0.1)

    @property
    def is_flat(self) -> bool:
        """Whether a policy that began untrained has had its chance, and is no better."""
        has_learned = self.has_risen or self.training.fall or self.evaluated.fall
        if "no_learning" in self.info.raised:  # In an earlier `learn()`.
            return not (has_learned or self.fall)
        return not (self.was_pretrained or has_learned or self.fall or self.why_too_short)

    @property
    def why_not_judged(self) -> str | None:
        if self.why_too_short or not self.was_pretrained or self.has_risen or self.fall:
            return self.why_too_short
        return "the policy came trained, and its return has held. Only you know if that is good."

    @cached_property
    def why_too_short(self) -> str | None:
        training, greedy = self.training, self.evaluated
        is_pooled = training.least_episodes > 1
        has_episodes = training.points >= 3 and (
            training.episodes >= LEAST_EPISODES or not is_pooled
        )
        if not has_episodes and greedy.points < 2:
            what = "episodes" if is_pooled else "points of return"
            return f"the run is too short, with only {training.episodes} {what}."
        length = max(self.info.timestep, *self.windows["timestep"][-1:], 0)
        if length < LEAST_TIMESTEPS and not (self.has_risen or self.fall):
            return (
                f"the return has not risen, but that says little before step {LEAST_TIMESTEPS:,}."
            )
        return None

    @property
    def algorithm(self) -> str | None:
        """None in a loop of the user's own."""
        return self.info.setup.get("algorithm")

    @property
    def has_continuous_actions(self) -> bool:
        return "actor/saturation" in self.windows

    def setting(self, name: str) -> float:
        """A number, or where one of SB3's schedules starts. Else NaN, which fails every test."""
        text = self.info.setup.get(name, "nan")
        scheduled = re.search(r"Schedule\((?:val|start)=([^,)]+)", text)
        try:
            return float(scheduled[1] if scheduled else text)
        except ValueError:
            return math.nan

    def largest(self, column: str) -> float:
        values = known(self.windows, column)[1]
        return float(values.max()) if len(values) else math.nan

    @property
    def learning_rate(self) -> float:
        """The highest that was used."""
        return float(np.fmax(self.largest("learning_rate"), self.setting("learning_rate")))
