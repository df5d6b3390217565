"""The monitor's hold on a model during one `learn()` call or offline block."""

from collections.abc import Hashable
from typing import Any

from interference_monitor import InterferenceMonitor, StepHooks
from interference_sb3.monitoring.feeds import Feed
from interference_sb3.monitoring.learners import ModelLearner, learner_for


class Stretch:
    """Hooks on the model's optimizers. Nothing is stored on the model, and nothing is patched."""

    def __init__(
        self, learner: ModelLearner, monitor: InterferenceMonitor, feed: Feed, iteration: Hashable
    ) -> None:
        self.model: Any = learner.model
        self.iteration = iteration
        self.is_open = True
        self._monitor, self._feed = monitor, feed
        self._start_time = self.model.start_time
        self._begun_early = False
        self._hook(learner)

    @property
    def is_current(self) -> bool:
        """False once another `learn()` began: an exception skips `on_training_end`."""
        return self.is_open and self.model.start_time == self._start_time

    def on_rollout_end(self) -> None:
        if not self.is_open:
            return
        if self._learner.optimizer is not self._optimizer:
            self._follow_new_optimizer()
        self._learner.on_rollout_end()
        if self._learner.starts_with_rollout_end:
            self._begun_early = False
            self._before_step()
            self._begun_early = True

    def close(self) -> None:
        for hooks in self._hooks:
            hooks.remove()
        if self.is_current:
            self._feed.finish()
        self._finish()

    def _hook(self, learner: ModelLearner) -> None:
        self._learner, self._optimizer = learner, learner.optimizer
        self._hooks = [
            StepHooks(self._optimizer, self._before_step, self._monitor.end_update),
            *learner.further_hooks(self._monitor),
        ]

    def _follow_new_optimizer(self) -> None:
        """The user rebuilt it, and perhaps the networks too, as for a reset of the weights."""
        for hooks in self._hooks:
            hooks.remove()
        self._hook(learner_for(self.model))
        self._monitor.set_learner(self._learner)
        self._monitor.note("The optimizer was replaced. A new one is seen from a rollout's end on.")

    def _before_step(self) -> None:
        if self.model.start_time != self._start_time:
            for hooks in self._hooks:
                hooks.silence()
            self._finish()
        elif self._begun_early:
            self._begun_early = False
        else:
            self._feed.catch_up()
            iteration = self._learner.iteration()
            if iteration != self.iteration:
                self.iteration = iteration
                self._monitor.end_iteration()
            self._monitor.begin_update(self.model.num_timesteps)

    def _finish(self) -> None:
        if self.is_open:
            self.is_open = False
            self._monitor.read_offers()
            self._monitor.close()
