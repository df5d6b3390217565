"""The monitor's hold on a model during one `learn()` call or offline block."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

from stable_baselines3 import HerReplayBuffer

from interference_monitor import Run, StepHooks, Watch
from interference_sb3 import internals, layout
from interference_sb3.logger import LoggerOutputs
from interference_sb3.monitoring.buffers import ReadingPosition
from interference_sb3.monitoring.feeds import Feed, feed_for
from interference_sb3.monitoring.learners import ModelLearner, learner_for, stock_class
from interference_sb3.monitoring.sequences import is_recurrent, sequence_length, trained_length


@dataclass
class Bookmark:
    """Where the last attachment to a model left off."""

    iteration: Hashable = None
    buffer: ReadingPosition = field(default_factory=ReadingPosition)


class Attachment:
    """Hooks on the model's optimizers. Nothing is stored on the model, and nothing is patched.

    Every call from SB3 or torch goes through `Watch.guard`, or reports a failure to `Watch.fail`.
    """

    def __init__(self, model: Any, run: Run, bookmark: Bookmark, is_offline: bool) -> None:
        self.model, self._run, self._bookmark = model, run, bookmark
        self._call = internals.LearnCall(model)
        self._hooks: list[StepHooks] = []
        self._begun_early, self._is_offline = False, is_offline
        if is_offline:
            self.watch = Watch(run, "update", model.num_timesteps)
        else:
            self.watch = Watch(run, "timestep", model.num_timesteps, internals.planned_end(model))
        self.feed = Feed(model, self.watch)
        try:
            self.watch.guard(self._start, may_refuse=True)
        except ValueError:
            self._unhook()
            self.watch.close()
            raise
        self.on_step = partial(self.watch.guard, self.feed.on_step)
        """Takes the loop's variables. Returns after how many steps to call it again, or None."""

    @property
    def is_current(self) -> bool:
        return not self.watch.is_closed and self._call.is_current

    def on_rollout_end(self) -> None:
        try:  # DQN ends a rollout at each update, and mostly needs nothing.
            is_calm = (
                not self._learner.follows_rollouts and self._learner.optimizer is self._optimizer
            )
        except Exception as error:
            self.watch.fail(error)
        else:
            if not is_calm:
                self.watch.guard(self._on_rollout_end)

    def close(self, has_ended: bool = False, is_piece: bool = False) -> None:
        """`has_ended` if training ends just now, and not some time ago with an exception."""
        self._unhook()
        if self.is_current:
            (self.watch.guard if has_ended else self.watch.aside)(self.feed.finish)
        self.watch.close(is_piece)

    def _start(self) -> None:
        model, watch = self.model, self.watch
        is_first = not self._run.history.info.td_error
        self._hook(learner_for(model))
        self.feed = feed_for(model, watch, self._run.settings, self._bookmark.buffer)
        self.feed.start()
        watch.bring_news, watch.bring_steps = self._bring_news, self.feed.hand_over
        watch.follow(self._learner, layout.example_transition(model))
        self._run.history.describe(setup=internals.describe_setup(model))
        if is_first:
            self._run.history.describe(was_loaded=internals.has_updates(model))
        if not model.num_timesteps:
            self._run.history.describe(was_pretrained=internals.is_pretrained(model))
        folder, writer = internals.log_destination(model)
        logger = LoggerOutputs(model.logger, writer, self._is_offline, is_first and not folder)
        watch.write_to(folder, writer, logger)
        for note in _notes(model, self._run, is_first):
            watch.note(note)
        if not self._is_offline and (lost := internals.what_started_over(model)):
            watch.report("started_over", model.num_timesteps, **lost)

    def _hook(self, learner: ModelLearner) -> None:
        watch = self.watch
        self._learner, self._optimizer = learner, learner.optimizer
        self._hooks = [
            StepHooks(self._optimizer, self._before_step, watch.end_update),
            *learner.further_hooks(watch),
        ]

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _on_rollout_end(self) -> None:
        if self._learner.optimizer is not self._optimizer:
            # The user rebuilt it, and perhaps the networks too, as for a reset of the weights.
            self._unhook()
            self._hook(learner_for(self.model))
            self.watch.follow(self._learner)
            self.watch.note(
                "The optimizer was replaced. A new one is seen from a rollout's end on."
            )
        self._learner.on_rollout_end()
        if self._learner.starts_with_rollout_end:
            self._begun_early = False
            self._before_step()
            self._begun_early = True

    def _before_step(self) -> None:
        """Most updates are not measured, and get by with a few comparisons."""
        began, model, watch = perf_counter(), self.model, self.watch
        if model.start_time != self._call.start_time:  # An exception ended our `learn()`.
            for hooks in self._hooks:
                hooks.silence()
            watch.close()
        elif self._begun_early:
            self._begun_early = False
        else:
            if self._is_offline:  # No steps tell of a buffer that is being refilled.
                watch.guard(self.feed.catch_up)
                began = perf_counter()
            try:
                if (iteration := self._learner.iteration()) != self._bookmark.iteration:
                    self._bookmark.iteration = iteration
                    watch.end_iteration()
            except Exception as error:
                watch.fail(error)
            watch.begin_update(model.num_timesteps, began)

    def _bring_news(self) -> None:
        self.feed.catch_up()
        self.feed.report_episodes()
        self._learner.before_saving()


def _notes(model: Any, run: Run, is_first: bool) -> Iterator[str]:
    """Where what is measured differs from what the model trains on."""
    stock: Any = stock_class(model)
    if type(model).train is not stock.train:
        yield f"{type(model).__name__} has its own train(); the TD error is {stock.__name__}'s."
    buffer = getattr(model, "replay_buffer", None)
    n_steps, eval_set = internals.target_steps(model), run.settings.fixed_transitions
    if eval_set is not None:
        if n_steps > 1 and eval_set.steps is None:
            yield f"Training uses {n_steps}-step returns, but `eval_set` has single steps."
        elif n_steps == 1 and eval_set.steps is not None:
            yield "`eval_set` has returns over several steps, but training uses single ones."
        return
    if is_recurrent(model) and (length := sequence_length(model)) < trained_length(model):
        yield f"The observations are large, so the LSTM is unrolled for up to {length} steps only."
    if n_steps > 1:
        yield f"The TD error spans up to {n_steps} steps, as in training."
    if not internals.has_raw_rewards(model):
        yield "A wrapper follows VecNormalize, so rewards stay normalised as first seen."
    if isinstance(buffer, HerReplayBuffer):
        yield "HER: transitions are measured as they happened, with no relabelled goals."
    elif buffer is not None and internals.overrides(buffer, "sample"):
        yield f"{type(buffer).__name__} has its own sample(); transitions are measured as stored."
    if not internals.has_raw_observations(model):
        yield "A wrapper follows VecNormalize, so observations stay normalised as first seen."
    if is_first and model.num_timesteps and not (buffer and buffer.size()):
        yield f"Resumed with no stored transitions: the past starts at {model.num_timesteps:,}."
