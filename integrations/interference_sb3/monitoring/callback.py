"""The callback that users add to `learn()`."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from interference_monitor import (
    BlockSpec,
    History,
    InterferenceMonitor,
    Settings,
    Transitions,
    paper_recipe,
)
from interference_monitor.diagnosis import summarise
from interference_sb3 import internals, layout
from interference_sb3.greedy.callback import history_of
from interference_sb3.monitoring.attachment import Stretch
from interference_sb3.monitoring.feeds import Feed, ReplayFeed, RolloutFeed
from interference_sb3.monitoring.learners import learner_for, stock_class

if TYPE_CHECKING:
    from interference_monitor.diagnosis import Summary

_NESTED = (
    "InterferenceCallback must see every step, so it cannot sit inside another callback such as "
    "EveryNTimesteps. Pass it to `learn(callback=[...])` itself, and thin it with `measure_every`."
)
_started: "weakref.WeakSet[InterferenceCallback]" = weakref.WeakSet()


class InterferenceCallback(BaseCallback):
    """Measures how much each gradient step raises the squared TD error on past transitions.

    :param reservoir_size: past transitions to keep; by default 32,000, or as many as fit 100 MB.
    :param probe_size: weighted rows from the reservoir to measure on; by default 128 to 384.
    :param measure_every: measure one update in this many, in short runs at random places.
        "auto" chooses from the sizes of the run, to add about 5% to it.
    :param blocks: "head" (trunk and head), "layers", or a mapping from block name to module names.
    :param eval_set: measure on all of these transitions, or a saved file of them, and not the past.
    :param window: timesteps for each point of the curves; by default 2,000, less in a run of
        under 20,000 and more in one of over two million.
    :param name: the prefix of tags and files.
    :param seed: of the monitor's own random numbers. Training's are never touched.
    :param companions: also track Q's bound, policy churn, dormant units and the features' rank.
    :param gradient_alignment: also track the first-order form, at a backward pass per update.
    """

    def __init__(
        self,
        *,
        reservoir_size: int | None = None,
        probe_size: int | None = None,
        measure_every: int | Literal["auto"] = "auto",
        blocks: BlockSpec = "head",
        eval_set: Transitions | str | os.PathLike[str] | None = None,
        window: int | None = None,
        name: str = "interference",
        seed: int = 0,
        companions: bool = True,
        gradient_alignment: bool = False,
    ) -> None:
        super().__init__()
        self._settings = Settings(
            reservoir_size,
            probe_size,
            measure_every,
            blocks,
            eval_set,
            window,
            name,
            seed,
            companions,
            gradient_alignment,
        )
        self._monitor: InterferenceMonitor | None = None
        self._stretch: Stretch | None = None
        self._feed: Feed | None = None
        self._steps_to_skip = 0
        self._saw_rollout_start = False

    @classmethod
    def paper(cls, **overrides: Any) -> "InterferenceCallback":
        """The paper's recipe: a reservoir of 1,000, every row, every update."""
        return cls(**paper_recipe(overrides))

    @property
    def history(self) -> History:
        """All that was measured on the latest model, over all its `learn()` calls."""
        return History() if self._monitor is None else self._monitor.history

    @property
    def transitions(self) -> Transitions:
        """A uniform sample of the past, to save or to pass as another callback's `eval_set`."""
        if self._monitor is None or self._stretch is None:
            raise ValueError("There are no transitions before training has started.")
        return layout.from_model(self._monitor.transitions, self._stretch.model)

    def summary(self) -> "Summary":
        """The run in a few lines; print it."""
        greedy = history_of(self._stretch.model) if self._stretch else None
        return summarise(self.history, greedy)

    @contextmanager
    def offline(self, model: BaseAlgorithm) -> Iterator["InterferenceCallback"]:
        """Measure direct calls of `model.train()`. The curves then count updates."""
        if not isinstance(model, OffPolicyAlgorithm):
            raise ValueError("Offline training needs an algorithm with a replay buffer.")
        self.close()
        self._start(model, "update")
        try:
            yield self
        finally:
            self.close()

    def close(self) -> None:
        """Let go of the model and write the last window. A `learn()` that returns does this."""
        if self._stretch is not None:
            self._stretch.close()

    def _on_training_start(self) -> None:
        if self.parent is not None:
            raise ValueError(_NESTED)
        self._start(self.model, "timestep")

    def _on_rollout_start(self) -> None:
        self._saw_rollout_start = True  # An EventCallback does not pass this call on.

    def _on_step(self) -> bool:
        self._steps_to_skip -= 1
        if self._steps_to_skip <= 0:
            if self._feed is None or not self._saw_rollout_start:
                raise ValueError(_NESTED)
            self._steps_to_skip = self._feed.on_step(self.locals)
        return True

    def _on_rollout_end(self) -> None:
        if self._stretch is not None:
            self._stretch.on_rollout_end()

    def _on_training_end(self) -> None:
        self.close()

    def _start(self, model: Any, x_axis: Literal["timestep", "update"]) -> None:
        learner = learner_for(model)
        self._refuse_namesakes(model)
        self.close()
        previous, monitor, feed = self._stretch, self._monitor, self._feed
        if monitor is None or feed is None or previous is None or previous.model is not model:
            previous = None
            monitor = InterferenceMonitor(learner, **self._settings_for(model))
            feed = self._feed_for(model, monitor)
        folder, writer = internals.log_destination(model)
        monitor.history.info.setup = internals.describe_setup(model)
        monitor.summarise = self.summary
        monitor.start(
            learner,
            sample=layout.sample_row(model),
            folder=folder,
            writer=writer,
            x_axis=x_axis,
            timestep=model.num_timesteps,
            total_timesteps=internals.planned_timesteps(model) if x_axis == "timestep" else None,
        )
        feed.start()
        for note in self._notes(model, is_first=previous is None):
            monitor.note(note)
        self._monitor, self._feed, self._steps_to_skip = monitor, feed, 0
        self._stretch = Stretch(learner, monitor, feed, previous and previous.iteration)
        _started.add(self)

    def _refuse_namesakes(self, model: Any) -> None:
        for other in _started:
            stretch = other._stretch
            if stretch is None or stretch.model is not model:
                continue
            if not stretch.is_current:
                other.close()
            elif other._settings.name == self._settings.name:
                raise ValueError(
                    f"Two InterferenceCallbacks are called {self._settings.name!r}, so their "
                    "curves would mix. Give one of them another `name`."
                )

    def _settings_for(self, model: Any) -> dict[str, Any]:
        eval_set = self._settings.eval_set
        if not isinstance(eval_set, Transitions):
            return vars(self._settings)
        if not (internals.has_raw_observations(model) and internals.has_raw_rewards(model)):
            raise ValueError(
                "`eval_set` cannot be normalised, because another wrapper changes steps "
                "after VecNormalize. Make VecNormalize the outermost wrapper."
            )
        return vars(self._settings) | {"eval_set": layout.for_model(eval_set, model)}

    def _feed_for(self, model: Any, monitor: InterferenceMonitor) -> Feed:
        if self._settings.eval_set is not None:
            return Feed(model, monitor)
        return (ReplayFeed if isinstance(model, OffPolicyAlgorithm) else RolloutFeed)(
            model, monitor
        )

    def _notes(self, model: Any, is_first: bool) -> Iterator[str]:
        stock: Any = stock_class(model)
        if type(model).train is not stock.train:
            yield f"{type(model).__name__} has its own train(); the TD error is {stock.__name__}'s."
        buffer = getattr(model, "replay_buffer", None)
        n_steps, eval_set = getattr(buffer, "n_steps", 1), self._settings.eval_set
        if isinstance(eval_set, Transitions):
            if n_steps > 1 and eval_set.steps is None:
                yield f"Training uses {n_steps}-step returns, but `eval_set` has one-step rows."
            return
        if n_steps > 1:
            yield f"The TD error spans up to {n_steps} steps, as in training."
        if not internals.has_raw_rewards(model):
            yield "A wrapper follows VecNormalize, so rewards stay normalised as first seen."
        if isinstance(buffer, HerReplayBuffer):
            yield "HER: rows are the transitions as they happened, with no relabelled goals."
        if not internals.has_raw_observations(model):
            yield "A wrapper follows VecNormalize, so observations stay normalised as first seen."
        if is_first and model.num_timesteps and not (buffer and buffer.size()):
            yield f"Resumed with no stored transitions: the past starts at {model.num_timesteps:,}."
