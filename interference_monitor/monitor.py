"""The monitor for any PyTorch training loop."""

import atexit
import math
import os
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal

from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter

from interference_monitor.evaluation.measurements import Measurements
from interference_monitor.hooks import StepHooks
from interference_monitor.meter import Meter
from interference_monitor.results.history import History
from interference_monitor.results.outputs import Log, Output
from interference_monitor.results.windows import DEFAULT_WINDOW, window_for
from interference_monitor.sampling.reservoir import Fetch
from interference_monitor.settings import Settings, paper_recipe
from interference_monitor.td import Learner
from interference_monitor.transitions import Transitions

if TYPE_CHECKING:
    from interference_monitor.diagnosis import Summary

_unclosed: "weakref.WeakSet[InterferenceMonitor]" = weakref.WeakSet()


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
        self._settings = Settings(**settings)
        self._history = History()
        self._info = self._history.info
        self._meter = Meter(learner, self._settings, self._receive)
        self._info.td_error = learner.description
        self._hooks: list[StepHooks] = []
        self._iteration = self._iteration_start = 0
        self._target_moves_unmarked = self._failed = False
        self._log: Log | None = None
        self._own_writer = None
        self.summarise: Callable[[], object] = self.summary
        """What goes to TensorBoard's text tab. An integration may know more than `summary`."""
        if writer is None and log_dir is not None:
            writer = self._own_writer = SummaryWriter(os.fspath(log_dir))
        self.start(learner, folder=log_dir, writer=writer, x_axis=x_axis)

    @classmethod
    def paper(cls, learner: Learner, **overrides: Any) -> "InterferenceMonitor":
        """The paper's recipe: a reservoir of 1,000, every row, every update."""
        return cls(learner, **paper_recipe(overrides))

    def observe(
        self, observation: Any, action: Any, reward: Any, next_observation: Any, terminated: Any
    ) -> None:
        """Note one transition, or one from each of several environments. Arrays are copied.

        `next_observation` may be None where the episode terminated.
        """
        if next_observation is None and terminated:
            next_observation = observation
        began = perf_counter()
        count = self._meter.observe(observation, action, reward, next_observation, terminated)
        for hooks in self._hooks:
            hooks.between_steps()
        self._info.monitor_seconds += perf_counter() - began
        if self._meter.past.is_backed_up:
            self.read_offers()
        self.advance(self._info.timestep + count)

    def observe_return(self, episode_return: float) -> None:
        """Note the return of a finished episode. Optional; collapse is judged by these."""
        if self._log is not None:
            self._log.add_return(float(episode_return))

    def attach(self, optimizer: Optimizer) -> "InterferenceMonitor":
        """Take every step of `optimizer` as an update, until `close`. Returns the monitor."""
        if self._log is None:
            raise RuntimeError("The monitor is closed.")
        if self._hooks:
            raise RuntimeError("Already attached. For several optimizers use `monitor.update()`.")
        self._hooks.append(StepHooks(optimizer, self.begin_update, self.end_update))
        return self

    @contextmanager
    def update(self) -> Iterator[None]:
        """Take all that changes the network inside this block as one update."""
        if self._hooks:
            raise RuntimeError("`attach` already marks the updates. Use one of the two.")
        self.begin_update()
        yield
        self.end_update()

    def end_iteration(self) -> None:
        """Say that the target network changed. An iteration with no update is none."""
        if self._info.updates > self._iteration_start:
            self._meter.end_iteration(
                self._info.updates, self._info.updates - self._iteration_start
            )
            self._iteration += 1
            self._iteration_start = self._info.updates

    @property
    def history(self) -> History:
        """Everything so far. Reading it measures the updates that were still waiting."""
        self._measure_saved()
        return self._history

    @property
    def transitions(self) -> Transitions:
        """A copy of the reservoir: a uniform sample of the past, fit to be an `eval_set`."""
        if self._settings.eval_set is not None:
            raise ValueError("A monitor with an `eval_set` keeps no transitions.")
        self._measure_saved()
        past = self._meter.past
        return past.sample(past.count).rows.map(lambda column: column.copy())

    def summary(self) -> "Summary":
        """The run in a few lines; print it."""
        from interference_monitor.diagnosis import summarise  # noqa: PLC0415

        return summarise(self.history)

    def close(self) -> None:
        """Remove the hooks and write the last window. `history` and `summary` keep working."""
        _unclosed.discard(self)
        while self._hooks:
            self._hooks.pop().remove()
        self._measure_saved()
        self._meter.release()
        if self._log is not None:
            with self._guarded():
                self._log.close(self._step, self.summarise)
            self._log = None
        if self._own_writer is not None:
            self._own_writer.close()
            self._own_writer = None

    # The rest is for integrations, which drive the monitor from a library's own hooks.

    def start(
        self,
        learner: Learner,
        *,
        sample: Transitions | None = None,
        folder: str | os.PathLike[str] | None = None,
        writer: SummaryWriter | None = None,
        x_axis: Literal["timestep", "update"] = "timestep",
        timestep: int = 0,
        total_timesteps: float | None = None,
    ) -> None:
        """Begin another stretch of training, keeping the history and the past.

        With a `sample` row or an `eval_set`, an unfit network is refused here and now.
        """
        if x_axis not in ("timestep", "update"):
            raise ValueError(f'`x_axis` must be "timestep" or "update", but is {x_axis!r}.')
        if self._log is not None:
            self.close()
        self._meter.learner, self._meter.wants_companions = learner, True
        self._by_timestep, self._failed = x_axis == "timestep", False
        self._info.timestep = timestep
        if sample is not None or self._meter.has_rows:
            self._prepare(sample)
        if folder is None and writer is not None:
            folder = writer.get_logdir()
        width = DEFAULT_WINDOW if total_timesteps is None else window_for(total_timesteps)
        output = Output(self._history, self._settings.name, folder, writer)
        self._log = Log(output, self._settings.window or width)
        self._clock, self._clock_step = perf_counter(), (timestep, self._info.updates)
        _unclosed.add(self)

    def set_learner(self, learner: Learner) -> None:
        """Go on with networks that were rebuilt in the middle of training."""
        self._measure_saved()
        self._meter.release()
        self._meter.learner = learner

    def begin_update(self, timestep: int | None = None) -> None:
        """Save the weights if this update is to be measured. Replaces one that never ended."""
        meter, info, log = self._meter, self._info, self._log
        if log is None:
            raise RuntimeError("The monitor is closed.")
        if timestep is not None:
            info.timestep = timestep
        if (info.timestep if self._by_timestep else info.updates + 1) > log.window_end:
            self._close_window(log)
        elif meter.is_due():
            self._measure_saved()
        began = perf_counter()
        if meter.estimator is None and not self._failed and meter.has_rows:
            with self._guarded() if info.blocks else nullcontext():  # Refuse only at the start.
                self._prepare(None)
        meter.begin(info.updates + 1, info.timestep, self._iteration)
        info.monitor_seconds += perf_counter() - began

    def end_update(self) -> None:
        began = perf_counter()
        info, log = self._info, self._log
        info.updates += 1
        self._meter.end()
        if log is not None and log.window_end == math.inf:
            log.open_window(self._step)
        length = info.updates - self._iteration_start
        if length > info.longest_iteration and (self._iteration or not self._target_moves_unmarked):
            info.longest_iteration = length
        info.monitor_seconds += perf_counter() - began

    def extend_update(self) -> None:
        """Count what changed the network since `end_update` as part of that update."""
        self._meter.extend()

    def advance(self, timestep: int) -> None:
        """Set the timestep, and write the open window if that leaves it."""
        self._info.timestep = timestep
        if self._by_timestep and self._log is not None and timestep > self._log.window_end:
            self._close_window(self._log)

    def offer(self, fetch: Fetch, start: int, stop: int) -> None:
        """Note transitions by number. `fetch` must be able to read them until `read_offers`."""
        self._meter.past.offer(fetch, start, stop)

    def read_offers(self) -> None:
        """Move all that was offered or observed into the reservoir now."""
        if self._meter.is_due():
            self._measure_saved()
        began = perf_counter()
        self._meter.past.sample(self._meter.past.count)
        self._info.monitor_seconds += perf_counter() - began

    def forget_past(self) -> None:
        """Empty the reservoir."""
        self._measure_saved()
        self._meter.forget_past()

    def note(self, text: str) -> None:
        """Add a remark on this run to the summary and the record."""
        if text not in self._info.notes:
            self._info.notes.append(text)

    @property
    def _step(self) -> int:
        return self._info.timestep if self._by_timestep else self._info.updates

    def _prepare(self, sample: Transitions | None) -> None:
        blocks = self._meter.prepare(sample).block_names
        if self._info.blocks not in ([], blocks):
            raise ValueError(
                f"The network's blocks changed from {self._info.blocks} to {blocks}. "
                "Measure it with a new monitor or callback."
            )
        self._info.blocks = blocks

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Whatever goes wrong in here, it must not cost the user's run."""
        try:
            yield
        except Exception as error:
            self._failed = True
            self._meter.release()
            problem = f"Measuring stopped at update {self._info.updates:,}: {error!r}"
            self.note(problem)
            warnings.warn(f"{self._settings.name}: {problem}", RuntimeWarning, stacklevel=4)

    def _measure_saved(self) -> None:
        began = perf_counter()
        if self._meter.estimator is not None and self._meter.estimator.is_outdated():
            self._meter.release()  # The saved weights may be those of a discarded layer.
            self.note("A layer was replaced, so the updates around that were not measured.")
        with self._guarded():
            self._meter.measure_saved()
        now = perf_counter()
        # Time since a crash or a close, when nothing has moved, is not training.
        if self._clock_step != (step := (self._info.timestep, self._info.updates)):
            self._info.monitor_seconds += now - began
            self._info.total_seconds += now - self._clock
            self._clock, self._clock_step = now, step

    def _receive(self, measured: Measurements) -> None:
        if measured.target_moved and not self._iteration:
            self._target_moves_unmarked, self._info.longest_iteration = True, 0
        self._info.rows = self._meter.describe_rows()
        if self._log is not None:
            self._log.add(measured)

    def _close_window(self, log: Log) -> None:
        self._measure_saved()
        began = perf_counter()
        with self._guarded():
            log.close_window(self._step)
        self._meter.wants_companions = True
        self._info.monitor_seconds += perf_counter() - began


@atexit.register
def _close_all() -> None:
    """Ctrl-C and exceptions skip `close`; the last window still reaches the disk."""
    for monitor in list(_unclosed):
        monitor.close()
