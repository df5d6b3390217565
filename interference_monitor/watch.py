"""One stretch of training: capture → choose → evaluate → results → outputs."""

import atexit
import math
import os
import weakref
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from interference_monitor.backlog import Backlog
from interference_monitor.reporter import Reporter
from interference_monitor.results.outputs import HostLogger
from interference_monitor.results.windows import Axis, window_for
from interference_monitor.run import Run
from interference_monitor.sampling.budget import LONG_REST, Pace
from interference_monitor.sampling.reservoir import Fetch
from interference_monitor.td import Learner
from interference_monitor.transitions import Transitions

_USUAL_TIMESTEPS_PER_UPDATE = 4

_watches: weakref.WeakSet[Watch] = weakref.WeakSet()


class Watch:
    """Saves updates as they happen, and measures them in batches. It is never reopened.

    Training's hooks reach every method through `guard`, except those that mark updates and
    iterations, `catch_up` and `close`. These guard themselves, so that an update that is not
    measured costs as few calls as can be.

    :param x_axis: what windows count.
    :param total_timesteps: where training is planned to end, which sets the default window.
    """

    def __init__(
        self,
        run: Run,
        x_axis: Axis = "timestep",
        timestep: int = 0,
        total_timesteps: float = math.inf,
    ) -> None:
        if x_axis not in ("timestep", "update"):
            raise ValueError(f'`x_axis` must be "timestep" or "update", but is {x_axis!r}.')
        width = run.settings.window or window_for(total_timesteps)
        goes_on = x_axis == "update" or timestep >= run.progress.timestep
        run.windows.resume(x_axis, width, goes_on)
        self._run, self._progress = run, run.progress
        if not run.history.info.td_error:
            self._progress.was_resumed = x_axis == "timestep" and timestep > 0
        self._progress.timestep, self._by_timestep = timestep, x_axis == "timestep"
        self._planned_windows = max(1, total_timesteps / width)
        self._first_window_ends = self._step + width
        self._reporter = Reporter(run)
        self._learner: Learner | None = None
        self._backlog: Backlog | None = None
        self._schedule, self._windows = run.chooser.schedule, run.windows
        self._is_routine = self._is_planned = self._is_begun = False
        self.bring_news: Callable[[], None] = lambda: None
        """Called before an update that needs all transitions and episodes so far."""
        self.bring_steps: Callable[[], None] = lambda: None
        """Called at any time, also after a crash, for transitions that have been held back."""
        self._offered_until: int | None = None
        self.is_measuring, self.is_closed = True, False
        self._left_at = perf_counter()
        _watches.add(self)

    def guard[Result](
        self, action: Callable[..., Result], *args: Any, may_refuse: bool = False
    ) -> Result | None:
        """The one boundary. It counts our time, and a failure inside ends only the measuring.

        :param may_refuse: let a `ValueError` through, for a set-up that is wrong from the start.
        """
        if self.is_closed:
            return None
        began, progress = perf_counter(), self._progress
        if progress.monitor_seconds:  # Before our first call, training has not begun.
            progress.training_seconds += began - self._left_at
        try:
            return action(*args)
        except Exception as error:
            if may_refuse and isinstance(error, ValueError):
                raise
            self.fail(error)
            return None
        finally:
            self._left_at = perf_counter()
            progress.monitor_seconds += self._left_at - began

    def count_time(self, seconds: float) -> None:
        """Of our work outside of `guard`."""
        self._progress.hook_seconds += seconds

    def fail(self, error: Exception) -> None:
        """End the measuring. Updates and timesteps are still counted."""
        if self.is_measuring:
            self.is_measuring = False
            self._discard_backlog()
            self._run.reservoir.withdraw_offers()
            self._reporter.outputs.announce_failure(
                f"Measuring stopped at update {self._progress.updates:,}: {error!r}"
            )

    def follow(self, learner: Learner, example: Transitions | None = None) -> None:
        """Measure this learner from now on. Its networks are checked on the first real transition.

        :param example: one, as the networks take it, for use before any has been observed.
        """
        self._measure_queue()
        self._discard_backlog()
        self._learner = learner
        self._run.history.describe(td_error=learner.description)
        self.prepare(example)

    def prepare(self, example: Transitions | None = None) -> None:
        """Copy and check the networks, if that is still to do and there is a transition."""
        run, learner = self._run, self._learner
        if self._backlog or not (learner and self.is_measuring):
            return
        if fixed := run.settings.fixed_transitions or (example is None and self._first_seen()):
            normaliser = learner.normaliser()
            example = normaliser(fixed[:1]) if normaliser else fixed[:1]
        if example is not None:
            self._backlog = Backlog(run, learner, example)

    def write_to(
        self,
        folder: str | os.PathLike[str] | None,
        writer: SummaryWriter | None,
        logger: HostLogger | None = None,
    ) -> None:
        """The record goes into `folder`, by default beside the events of `writer`."""
        self._reporter.write_to(folder, writer, logger)

    def note(self, text: str) -> None:
        """Add a remark on this run to the summary and the record."""
        self._run.history.note(text)

    def report(self, kind: str, timestep: int, **facts: Any) -> None:
        """Note an incident, unless there has been one of its kind, and raise what follows."""
        history = self._run.history
        if kind not in (seen := history.info.incidents):
            history.describe(incidents=seen | {kind: {"timestep": timestep, **facts}})
            self._reporter.raise_findings(self._step)

    def observe(self, *step: Any, timestep: int | None = None) -> None:
        """Take the five parts of one transition or of many, which by default count as timesteps."""
        run = self._run
        if run.settings.eval_set is None and self.is_measuring:
            count = run.reservoir.observe(*step)
        else:
            count = math.prod(np.shape(step[2]))
        self._offered_until = timestep
        self._progress.timestep = self._progress.timestep + count if timestep is None else timestep

    def offer(self, fetch: Fetch, skim: Fetch, numbers: range, timestep: int) -> None:
        """Take transitions by number, up to `timestep`. See `Reservoir.offer`."""
        self._run.reservoir.offer(fetch, skim, numbers.start, numbers.stop)
        self._offered_until = timestep

    def settle(self) -> None:
        """Move all that was offered or observed into the reservoir now."""
        if self._backlog and self._backlog.is_due:
            self._measure_queue()
        self._run.reservoir.settle()

    def forget_transitions(self) -> None:
        self._measure_queue()
        self._run.empty_reservoir()

    def add_return(self, episode_return: float, timestep: int | None = None) -> None:
        if timestep is not None:
            self._progress.timestep = timestep
        self._run.windows.add_return(self._step, episode_return)

    @property
    def timesteps_left_in_window(self) -> int:
        return -self._progress.timestep % self._windows.width

    def advance(self, timestep: int | None = None) -> None:
        """Between updates: store what has piled up, and write a window that has been left."""
        if timestep is not None:
            self._progress.timestep = timestep
        if self._run.reservoir.is_backed_up:
            self.settle()
        if self._step > self._run.windows.end:
            self._leave_window(self._step)

    def begin_update(self, timestep: int | None = None, began: float | None = None) -> None:
        """Save the weights if this update is to be measured. Replaces one that never ended.

        :param began: the `perf_counter` at which the caller's hook was entered.
        """
        if self.is_closed:
            return
        began = perf_counter() if began is None else began
        progress, self._is_begun = self._progress, False
        if timestep is not None:
            progress.timestep = timestep
        step = progress.timestep if self._by_timestep else progress.updates + 1
        if step > self._windows.end or not self._is_routine:
            self.guard(self._get_ready, step)
            began = self._left_at
        if self._is_planned:
            try:
                one_in = self._schedule.stands_for()
            except Exception as error:
                self.fail(error)
                return
            progress.hook_seconds += perf_counter() - began
            if one_in:
                self.guard(self._save_start, one_in)

    def end_update(self) -> None:
        if not self.is_closed:
            self._progress.updates += 1
            if self._is_begun or self._windows.end == math.inf:
                self.guard(self._save_end)

    def extend_update(self) -> None:
        """Count what changed the network since `end_update` as part of that update."""
        if self._backlog:
            self._backlog.extend()

    def end_iteration(self) -> None:
        """Say that the target network changed. An iteration with no update is none."""
        progress = self._progress
        if (length := progress.updates - progress.iteration_start) and not self.is_closed:
            if length >= LONG_REST:
                self._run.chooser.end_rest(progress.updates)
            if length > progress.longest_iteration:
                progress.longest_iteration = progress.longest_so_far()
            progress.iteration, progress.iteration_start = progress.iteration + 1, progress.updates

    def catch_up(self) -> None:
        """Bring the history up to date, for a reader."""
        self.aside(self._measure_all)
        self.aside(self._reporter.publish)

    def close(self, is_piece: bool = False) -> None:
        """Measure what waits, write the last window and the summary, and let go of the networks.

        :param is_piece: training is done in pieces. TensorBoard cannot take a point back, so a
            short piece leaves its last one to the next piece, to another `close` or to the exit.
        """
        reporter = self._reporter
        if not self.is_closed:
            last = partial(self._measure_queue, with_companions=True)
            for action in (
                self.bring_steps,
                last,
                self._look_for_nan,
                self._discard_backlog,
                self._write_last,
            ):
                self.aside(action)
            if not is_piece:
                self.aside(partial(reporter.raise_findings, self._step, has_ended=True))
            self._learner, self.is_closed = None, True
            self.bring_news = self.bring_steps = lambda: None
            reporter.publish()
            reporter.outputs.write_totals()
        if not (is_piece and self._step < self._first_window_ends):
            reporter.draw_preview()
        reporter.outputs.draw_late_findings(self._step)

    @property
    def _step(self) -> int:
        return self._progress.timestep if self._by_timestep else self._progress.updates

    def aside(self, action: Callable[[], None]) -> None:
        """`guard` outside of training's hooks. The time before it, as after a crash, is idle."""
        waited = perf_counter() - self._left_at
        self._left_at += waited
        self.guard(action)
        self._left_at -= waited

    def _get_ready(self, step: int) -> None:
        """All that an update may need besides its place in the schedule."""
        run, progress = self._run, self._progress
        if step > run.windows.end:
            self.bring_news()
            self._leave_window(step)
        if not self._is_planned:  # Only now is it known how long the past is.
            self.bring_news()
            self.prepare()
        if not (backlog := self._backlog):
            return
        if not self._is_planned:
            self._plan(backlog)
            if run.settings.eval_set and not (progress.updates or run.history.window_count):
                # On a fixed set, the first window would come after the damage. The step at which
                # a run is resumed may have a point already.
                before = self._step - 1 if progress.was_resumed else 0
                self._reporter.write_start(before, backlog.measure_start())
        actor = backlog.evaluator.actor
        self._is_routine = not (actor and run.windows.is_empty and actor.looks_at(progress.updates))

    def _save_start(self, one_in: int) -> None:
        self.bring_news()
        if self._backlog and self._backlog.is_due:
            self._measure_queue(with_companions=False)
        if not self._is_planned:
            self._get_ready(self._step)
        if self._backlog:
            self._backlog.begin(one_in)
            self._is_begun = True

    def _save_end(self) -> None:
        is_begun, self._is_begun = self._is_begun, False
        if is_begun and self._backlog:
            self._backlog.end()
        if self._windows.end == math.inf:
            self._windows.open(self._step)
            self._progress.window_start = self._progress.updates - 1

    def _plan(self, backlog: Backlog) -> None:
        run = self._run
        width = run.windows.width
        updates = self._progress.window_updates or width / _USUAL_TIMESTEPS_PER_UPDATE
        run.chooser.plan(
            run.reservoir.offered, Pace(width, updates, updates * self._planned_windows)
        )
        self._schedule.read_weights, self._is_planned = backlog.evaluator.head_reader(), True

    def _first_seen(self) -> Transitions | None:
        reservoir = self._run.reservoir
        reservoir.settle(1)
        return reservoir.transitions if len(reservoir) else None

    def _discard_backlog(self) -> None:
        self._backlog, self._schedule.read_weights = None, list
        self._is_routine = self._is_planned = False

    def _measure_queue(self, with_companions: bool | None = None) -> None:
        """By default with the companions if the window has none, since no update may follow."""
        if with_companions is None:
            with_companions = not self._windows.has_signals
        if self._backlog and self._backlog.evaluator.is_outdated():
            self._discard_backlog()  # The saved weights may be those of a discarded layer.
            self.note("A layer was replaced, so the updates around that were not measured.")
        if self._backlog and self._is_planned:
            self._backlog.measure(with_companions)
            self._plan(self._backlog)

    def _measure_all(self) -> None:
        self.bring_steps()
        self._measure_queue()
        self._look_for_nan()

    def _look_for_nan(self) -> None:
        """NaN weights stay NaN, so a look now also finds those from an unmeasured update."""
        self.settle()
        reservoir, timestep = self._run.reservoir, self._progress.timestep
        if reservoir.first_nonfinite:
            number, field = reservoir.first_nonfinite
            newest = timestep if self._offered_until is None else self._offered_until
            self.report("bad_data", max(0, newest + number + 1 - reservoir.offered), field=field)
        if self._backlog and not self._backlog.evaluator.has_finite_weights():
            self.report("nonfinite_weights", timestep)

    def _leave_window(self, step: int) -> None:
        """Close it, or keep it open for another width."""
        run, progress = self._run, self._progress
        progress.window_updates = progress.updates_in_window / run.windows.widths
        if self._can_close():
            self._close_window()
        else:
            run.windows.extend(step)
            self._look_for_nan()

    def _can_close(self) -> bool:
        run = self._run
        is_sick = not self.is_measuring or "nonfinite_weights" in run.history.info.incidents
        has_updates = not run.windows.is_empty or (self._backlog and not self._backlog.is_empty)
        return bool(
            run.settings.window
            or is_sick
            or (has_updates and run.windows.widths >= run.chooser.widths)
        )

    def _close_window(self) -> None:
        self._measure_queue(with_companions=True)
        self._look_for_nan()
        self._is_routine = False
        self._reporter.write_window(self._step)

    def _write_last(self) -> None:
        if self._step >= self._windows.end and self._can_close():
            self._close_window()
        else:
            self._reporter.record_preview(self._step)
        self._reporter.write_summary(self._step)


@atexit.register
def _close_all() -> None:
    """Ctrl-C and exceptions skip `close`; the last window still reaches the disk."""
    for watch in list(_watches):
        watch.close()
