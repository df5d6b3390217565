"""The callback that users add to `learn()`."""

from __future__ import annotations  # Sphinx would evaluate them, and matplotlib is optional.

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from interference_monitor import BlockSpec, History, Run, Settings, Transitions, Watch, paper_recipe
from interference_monitor.diagnosis import LIVE_KINDS, Summary, plot
from interference_sb3 import internals, layout
from interference_sb3.greedy.callback import history_of
from interference_sb3.monitoring.attachment import Attachment, Bookmark
from interference_sb3.monitoring.learners import stock_class

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure

_NESTED = (
    "InterferenceCallback must see every step, so it cannot sit inside another callback such as "
    "EveryNTimesteps. Pass it to `learn(callback=[...])` itself, and thin it with `measure_every`."
)
_NOT_STARTED = (
    "InterferenceCallback got a step outside of `learn()`. If you call `collect_rollouts()` "
    "yourself, call `callback.on_training_start(locals(), globals())` first, and "
    "`callback.on_training_end()` after training."
)
_attached: weakref.WeakSet[InterferenceCallback] = weakref.WeakSet()


class InterferenceCallback(BaseCallback):
    """Measures how much each gradient step raises the squared TD error on past transitions.

    :param reservoir_size: past transitions to keep; by default 32,000, or as many as fit 100 MB.
    :param probe_size: weighted transitions from the reservoir to measure on; 128 to 1,024 if unset.
    :param measure_every: measure one update in this many, on average, favouring large steps.
        "auto" chooses from the sizes of the run; docs/evidence/performance.md has the cost.
    :param blocks: "head" (trunk and head), "layers", or a mapping from block name to module names.
    :param eval_set: measure on all of these transitions, or a saved file of them, and not the past.
    :param window: timesteps for each point of the curves; by default 2,000, less in a run of
        under 20,000, and more in one of over two million or where the budget is tight.
    :param name: the prefix of tags and files.
    :param seed: of the monitor's own random numbers. Training's are never touched.
    :param companions: also track Q's bound, policy churn, dormant units and the features' rank.
    :param gradient_alignment: also track the first-order form, at a backward pass per update.
    :param stop_on: kinds of finding, such as "divergence", that end `learn()` when they are raised.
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
        stop_on: str | Iterable[str] = (),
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
        self._stop_on = {stop_on} if isinstance(stop_on, str) else set(stop_on or ())
        if unknown := self._stop_on - set(LIVE_KINDS):
            raise ValueError(f"`stop_on` takes {', '.join(LIVE_KINDS)}, but has {unknown.pop()!r}.")
        self._run, self._bookmark = Run(self._settings), Bookmark()
        self._model_of_run: weakref.ref[Any] | None = None
        self._watch: Watch | None = None
        self._attachment: Attachment | None = None
        self._steps_to_skip = 0
        self._note_step: Callable[[dict[str, Any]], None] | None = None
        self._saw_training_start = self._saw_rollout_start = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings and the results, and no hold on a model."""
        run, copied = self._current_run(), Run(self._settings)
        copied.history, copied.greedy = run.history, run.greedy
        links = "model", "_model_of_run", "_watch", "_attachment", "_note_step"
        return (
            vars(self)
            | dict.fromkeys(links)
            | {"_run": copied, "_bookmark": None, "locals": {}, "globals": {}}
        )

    @classmethod
    def paper(cls, **overrides: Any) -> Self:
        """The paper's recipe: a reservoir of 1,000, all of it, at every update."""
        return cls(**paper_recipe(overrides))

    @property
    def history(self) -> History:
        """All that was measured on the latest model, over all its `learn()` calls."""
        return self._current_run().history

    @property
    def transitions(self) -> Transitions:
        """A uniform sample of the past, to save or to pass as another callback's `eval_set`."""
        if not self._run.history.info.td_error:
            raise ValueError("There are no transitions before training has started.")
        return self._with_env_actions(self._current_run().transitions())

    def summary(self) -> Summary:
        """The run in a few lines; print it."""
        return self._current_run().summary()

    def plot(self, figure: Figure | SubFigure | None = None) -> Figure:
        """The return, interference, Q with its bounds, and layers, with the findings marked.

        It needs the `report` extra.

        :param figure: an empty one to draw in, such as `pyplot.figure()` for a window.
        """
        run = self._current_run()
        return plot(run.history, run.greedy, figure)

    @contextmanager
    def offline(self, model: BaseAlgorithm) -> Iterator[InterferenceCallback]:
        """Measure direct calls of `model.train()`. The curves then count updates."""
        if not isinstance(model, OffPolicyAlgorithm):
            raise ValueError("Offline training needs an algorithm with a replay buffer.")
        self.close()
        internals.give_logger(model)
        self._attach(model, is_offline=True)
        try:
            yield self
        finally:
            self._detach(has_ended=True)

    def close(self) -> None:
        """Let go of the model and write the last window. A `learn()` that returns does this."""
        self._detach()
        if self._watch is not None:
            self._watch.close()

    def _init_callback(self) -> None:
        self._saw_training_start = self._saw_rollout_start = False

    def _on_training_start(self) -> None:
        self._saw_training_start = True
        if self.parent is not None:
            self.parent = None  # SB3 would leave it set for a later, proper `learn()`.
            raise ValueError(_NESTED)
        if self._model_of_run and isinstance(self.model, weakref.ProxyType):  # See `_detach`.
            self.model = cast(BaseAlgorithm, self._model_of_run())
        self._attach(self.model, is_offline=False)

    def _on_rollout_start(self) -> None:
        # An EventCallback does not pass this call on. By now every other callback has started.
        if not self._saw_rollout_start and self._attachment is not None:
            self._run.greedy = history_of(self._attachment.model)
        self._saw_rollout_start = True

    def _on_step(self) -> bool:
        self._steps_to_skip -= 1
        if self._steps_to_skip <= 0:
            return self._look()
        if self._note_step:
            try:
                self._note_step(self.locals)
            except Exception as error:
                self._steps_to_skip = 0
                cast(Watch, self._watch).fail(error)
            return not (self._stop_on and self._must_stop())
        return True

    def _look(self) -> bool:
        """The step at which more is to do than to take note of it."""
        if not self._saw_training_start:
            raise ValueError(_NOT_STARTED)
        if not self._saw_rollout_start:
            raise ValueError(_NESTED)
        if self._attachment is None:
            return True
        self._steps_to_skip = self._attachment.on_step(self.locals) or 1
        self._note_step = self._attachment.feed.note_step
        return not (self._stop_on and self._must_stop())

    def _on_rollout_end(self) -> None:
        if self._attachment is not None:
            self._attachment.on_rollout_end()

    def _on_training_end(self) -> None:
        self._detach(has_ended=True, is_piece=not self.locals.get("reset_num_timesteps", True))

    def _must_stop(self) -> bool:
        """Each kind stops a run only once, so that a stopped run can go on."""
        history = self._run.history
        if kinds := self._stop_on & (history.info.raised.keys() - self._run.has_stopped_for):
            self._run.has_stopped_for |= kinds
            history.note(
                f"`stop_on` ended training at timestep {self.num_timesteps:,}, for {min(kinds)}."
            )
        return bool(kinds)

    def _detach(self, has_ended: bool = False, is_piece: bool = False) -> None:
        attachment, self._attachment, self._note_step = self._attachment, None, None
        if attachment is not None:
            attachment.close(has_ended, is_piece)
            _attached.discard(self)
            self.model = attachment.model
            internals.let_go_of_model(self)

    def _current_run(self) -> Run:
        if self._attachment is not None:
            self._attachment.watch.catch_up()
        return self._run

    def _attach(self, model: Any, is_offline: bool) -> None:
        stock_class(model)
        self._refuse_namesakes(model)
        if self._attachment is not None:  # An exception ended the last `learn()`.
            self._attachment.close()
        run, bookmark = self._run, self._bookmark
        if self._model_of_run is None or self._model_of_run() is not model:
            run, bookmark = Run(self._settings_for(model)), Bookmark()
        self._attachment = Attachment(model, run, bookmark, is_offline)
        self._watch = self._attachment.watch
        self._run, self._bookmark, self._model_of_run = run, bookmark, weakref.ref(model)
        self._with_env_actions: Callable[[Transitions], Transitions] = partial(
            layout.with_env_actions,
            space=model.action_space,
            is_off_policy=isinstance(model, OffPolicyAlgorithm),
        )
        self._steps_to_skip = 0
        _attached.add(self)

    def _refuse_namesakes(self, model: Any) -> None:
        for other in list(_attached):
            attachment = other._attachment
            if attachment is None or attachment.model is not model:
                continue
            if not attachment.is_current:
                attachment.close()
            elif other._settings.name == self._settings.name:
                raise ValueError(
                    f"Two InterferenceCallbacks are called {self._settings.name!r}, so their "
                    "curves would mix. Give one of them another `name`."
                )

    def _settings_for(self, model: Any) -> Settings:
        if (eval_set := self._settings.fixed_transitions) is None:
            return self._settings
        if not (internals.has_raw_observations(model) and internals.has_raw_rewards(model)):
            raise ValueError(
                "`eval_set` cannot be normalised, because another wrapper changes steps "
                "after VecNormalize. Make VecNormalize the outermost wrapper."
            )
        return replace(self._settings, eval_set=layout.for_model(eval_set, model))
