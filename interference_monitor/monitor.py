"""The monitor for any PyTorch training loop."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, Self

from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter

from interference_monitor.diagnosis import Summary
from interference_monitor.hooks import StepHooks
from interference_monitor.results.history import History
from interference_monitor.run import Run
from interference_monitor.settings import Settings, paper_recipe
from interference_monitor.td import Learner
from interference_monitor.transitions import Transitions
from interference_monitor.watch import Watch


class InterferenceMonitor:
    """Measures how much each update raises the squared TD error on past transitions.

    Tell it each transition with `observe`, mark updates with `attach` or `update`, and call
    `end_iteration` when the target network changes.

    :param log_dir: a folder for the run record, and for events if there is no `writer`.
    :param writer: the run's TensorBoard writer. The record goes beside its events.
    :param x_axis: what windows count. Choose "update" where no environment is stepped.
    :param settings: the options of `InterferenceCallback`, such as `blocks` and `eval_set`.
    """

    def __init__(
        self,
        learner: Learner,
        *,
        log_dir: str | os.PathLike[str] | None = None,
        writer: SummaryWriter | None = None,
        x_axis: Literal["timestep", "update"] = "timestep",
        **settings: Any,
    ) -> None:
        self._run = Run(Settings(**settings))
        watch = self._watch = Watch(self._run, x_axis)
        self._hooks: StepHooks | None = None
        watch.guard(watch.follow, learner, may_refuse=True)
        self._own_writer = (
            SummaryWriter(os.path.abspath(log_dir)) if log_dir and not writer else None
        )
        watch.guard(watch.write_to, log_dir, writer or self._own_writer)
        if log_dir or writer:
            weakref.finalize(self, watch.close)

    @classmethod
    def paper(cls, learner: Learner, **overrides: Any) -> Self:
        """The paper's recipe: a reservoir of 1,000, all of it, at every update."""
        return cls(learner, **paper_recipe(overrides))

    def observe(
        self, observation: Any, action: Any, reward: Any, next_observation: Any, terminated: Any
    ) -> None:
        """Note one transition, or one from each of several environments. Arrays are copied.

        `next_observation` may be None where the episode terminated.
        """
        if next_observation is None and terminated:
            next_observation = observation
        if self._hooks:
            self._hooks.between_steps()
        watch, step = self._watch, (observation, action, reward, next_observation, terminated)
        watch.guard(watch.observe, *step, may_refuse=True)
        watch.guard(watch.advance)

    def observe_return(self, episode_return: float) -> None:
        """Note the return of a finished episode. Optional; collapse is judged by these."""
        self._watch.guard(self._watch.add_return, float(episode_return))

    def attach(self, optimizer: Optimizer) -> Self:
        """Take every step of `optimizer` as an update, until `close`. Returns the monitor."""
        self._check_open("Already attached. For several optimizers use `monitor.update()`.")
        self._hooks = StepHooks(optimizer, self._begin_update, self._watch.end_update)
        return self

    @contextmanager
    def update(self) -> Iterator[None]:
        """Take all that changes the network inside this block as one update."""
        self._check_open("`attach` already marks the updates. Use one of the two.")
        self._begin_update()
        yield
        self._watch.end_update()

    def end_iteration(self) -> None:
        """Say that the target network changed. An iteration with no update is none."""
        self._watch.end_iteration()

    @property
    def history(self) -> History:
        """Everything so far. Reading it measures the updates that were still waiting."""
        self._watch.catch_up()
        return self._run.history

    @property
    def transitions(self) -> Transitions:
        """A copy of the reservoir: a uniform sample of the past, fit to be an `eval_set`."""
        self._watch.catch_up()
        return self._run.transitions()

    def summary(self) -> Summary:
        """The run in a few lines; print it."""
        self._watch.catch_up()
        return self._run.summary()

    def close(self) -> None:
        """Remove the hooks and write the last window. `history` and `summary` keep working."""
        if self._hooks:
            self._hooks.remove()
        self._watch.close()
        if self._own_writer:
            with suppress(OSError):  # The watch has reported a full disk.
                self._own_writer.close()
        self._hooks = self._own_writer = None

    def _begin_update(self) -> None:
        watch = self._watch
        if not self._run.history.info.blocks:  # An unfit network is refused at its first update.
            watch.guard(watch.prepare, may_refuse=True)
        watch.begin_update()

    def _check_open(self, if_attached: str) -> None:
        if self._watch.is_closed:
            raise RuntimeError("The monitor is closed.")
        if self._hooks:
            raise RuntimeError(if_attached)
