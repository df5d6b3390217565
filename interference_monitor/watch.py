"""One stretch of training: capture → choose → evaluate → results → outputs."""

import atexit
import math
import os
import weakref
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from interference_monitor.diagnosis.alarms import is_time_to_look, new_findings
from interference_monitor.diagnosis.divergence import divergence_in
from interference_monitor.evaluation.evaluator import Evaluator
from interference_monitor.results.outputs import HostLogger, Outputs
from interference_monitor.results.windows import Axis, Window, window_for
from interference_monitor.run import Run
from interference_monitor.sampling.reservoir import Fetch
from interference_monitor.sampling.schedule import Update
from interference_monitor.td import Learner
from interference_monitor.transitions import Transitions

Result = TypeVar("Result")

_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()


class Watch:
    """Saves updates as they happen, and measures them in batches. It is never reopened.

    Training's hooks reach every method through `guard`, except `catch_up` and `close`, which
    guard themselves.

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
        self._first_window_ends = self._step + width
        self._preview: Window | None = None
        self._outputs = Outputs(run.history, run.settings.name)
        self._learner: Learner | None = None
        self._evaluator: Evaluator | None = None
        self._queue: list[Update] = []
        self._begun: Update | None = None
        self._offered_until: int | None = None
        self.is_measuring, self.is_closed = True, False
        self._left_at = perf_counter()
        _watches.add(self)

    def guard(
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
            if self.is_measuring:  # Updates and timesteps are still counted.
                self.is_measuring = False
                self._discard_queue()
                self._run.reservoir.withdraw_offers()
                self._outputs.announce_failure(
                    f"Measuring stopped at update {progress.updates:,}: {error!r}"
                )
            return None
        finally:
            self._left_at = perf_counter()
            progress.monitor_seconds += self._left_at - began

    def follow(self, learner: Learner, example: Transitions | None = None) -> None:
        """Measure this learner from now on. Its networks are checked on the first real transition.

        :param example: one, as the networks take it, for use before any has been observed.
        """
        self._measure_queue()
        self._discard_queue()
        self._learner = learner
        self._run.history.describe(td_error=learner.description)
        self.prepare(example)

    def prepare(self, example: Transitions | None = None) -> None:
        """Copy and check the networks, if that is still to do and there is a transition."""
        run, learner = self._run, self._learner
        if self._evaluator or not (learner and self.is_measuring):
            return
        if fixed := run.settings.fixed_transitions or (example is None and self._first_seen()):
            normaliser = learner.normaliser()
            example = normaliser(fixed[:1]) if normaliser else fixed[:1]
        if example is None:
            return
        evaluator = Evaluator(learner, run.settings, example)
        before, now = run.history.info.blocks, evaluator.blocks.names
        if before not in ([], now):
            raise ValueError(
                f"The network's blocks changed from {before} to {now}. "
                "Measure it with a new monitor or callback."
            )
        run.history.describe(blocks=now, block_weights=evaluator.blocks.weights)
        run.chooser.fit(evaluator.sizes)
        self._evaluator = evaluator

    def write_to(
        self,
        folder: str | os.PathLike[str] | None,
        writer: SummaryWriter | None,
        logger: HostLogger | None = None,
    ) -> None:
        """The record goes into `folder`, by default beside the events of `writer`."""
        self._publish()
        folder = folder or (writer.get_logdir() if writer else None)
        self._outputs = Outputs(self._run.history, self._run.settings.name, folder, writer, logger)

    def note(self, text: str) -> None:
        """Add a remark on this run to the summary and the record."""
        self._run.history.note(text)

    def report(self, kind: str, timestep: int, **facts: Any) -> None:
        """Note an incident, unless there has been one of its kind, and raise what follows."""
        history = self._run.history
        if kind not in (seen := history.info.incidents):
            history.describe(incidents=seen | {kind: {"timestep": timestep, **facts}})
            self._raise_findings()

    def observe(self, *step: Any) -> None:
        """Take the five parts of a transition, or of one from each environment."""
        run = self._run
        if run.settings.eval_set is None and self.is_measuring:
            count = run.reservoir.observe(*step)
        else:
            count = math.prod(np.shape(step[2]))
        self._progress.timestep += count

    def offer(self, fetch: Fetch, start: int, stop: int, timestep: int) -> None:
        """Take transitions by number, up to `timestep`. `fetch` must read them until `settle`."""
        self._run.reservoir.offer(fetch, start, stop)
        self._offered_until = timestep

    def settle(self) -> None:
        """Move all that was offered or observed into the reservoir now."""
        if self._is_due():
            self._measure_queue()
        self._run.reservoir.settle()

    def forget_transitions(self) -> None:
        self._measure_queue()
        self._run.empty_reservoir()

    def add_return(self, episode_return: float) -> None:
        self._run.windows.add_return(self._step, episode_return)

    def advance(self, timestep: int | None = None) -> None:
        """Between updates: store what has piled up, and write a window that has been left."""
        if timestep is not None:
            self._progress.timestep = timestep
        if self._run.reservoir.is_backed_up:
            self.settle()
        if self._step > self._run.windows.end:
            self._close_window()

    def begin_update(self, timestep: int | None = None) -> None:
        """Save the weights if this update is to be measured. Replaces one that never ended."""
        run, progress, self._begun = self._run, self._progress, None
        if timestep is not None:
            progress.timestep = timestep
        if (progress.timestep if self._by_timestep else progress.updates + 1) > run.windows.end:
            self._close_window()
        elif self._is_due():
            self._measure_queue()
        if self._evaluator is None:
            self.prepare()
        evaluator, learner = self._evaluator, self._learner
        if not (evaluator and learner):
            return
        if not progress.updates and run.settings.eval_set and not run.history.window_count:
            self._measure_start(evaluator, self._next_update(learner, 1))
        if evaluator.actor and run.windows.is_empty:
            evaluator.actor.before_update(progress.updates)
        if one_in := run.chooser.stands_for(evaluator.gauge.step):
            evaluator.snapshots.save_start(len(self._queue))
            self._begun = self._next_update(learner, one_in)

    def end_update(self) -> None:
        run, progress, update, self._begun = self._run, self._progress, self._begun, None
        progress.updates += 1
        if update and self._evaluator and (update.transitions or run.settings.eval_set):
            self._evaluator.snapshots.save_end(len(self._queue))
            self._queue.append(update)
        if run.windows.end == math.inf:
            run.windows.open(self._step)

    def extend_update(self) -> None:
        """Count what changed the network since `end_update` as part of that update."""
        if self._evaluator and self._queue and self._queue[-1].number == self._progress.updates:
            self._evaluator.snapshots.save_end(len(self._queue) - 1)

    def end_iteration(self) -> None:
        """Say that the target network changed. An iteration with no update is none."""
        progress = self._progress
        if length := progress.updates - progress.iteration_start:
            self._run.chooser.end_iteration(progress.updates, length)
            progress.longest_iteration = self._longest_iteration()
            progress.iteration, progress.iteration_start = progress.iteration + 1, progress.updates

    def catch_up(self) -> None:
        """Bring the history up to date, for a reader."""
        self.aside(self._measure_all)
        self.aside(self._publish)

    def close(self, is_piece: bool = False) -> None:
        """Measure what waits, write the last window and the summary, and let go of the networks.

        :param is_piece: training is done in pieces. TensorBoard cannot take a point back, so a
            short piece leaves its last one to the next piece, to another `close` or to the exit.
        """
        if not self.is_closed:
            for action in (self._measure_all, self._discard_queue, self._write_last):
                self.aside(action)
            if not is_piece:
                self.aside(partial(self._raise_findings, has_ended=True))
            self._learner, self.is_closed = None, True
            self._publish()
            self._outputs.write_totals()
        if self._preview and not (is_piece and self._step < self._first_window_ends):
            self._outputs.draw_window(self._preview)
            self._run.windows.keep_preview()
            self._preview = None
        self._outputs.draw_late_findings(self._step)

    @property
    def _step(self) -> int:
        return self._progress.timestep if self._by_timestep else self._progress.updates

    def aside(self, action: Callable[[], None]) -> None:
        """`guard` outside of training's hooks. The time before it, as after a crash, is idle."""
        waited = perf_counter() - self._left_at
        self._left_at += waited
        self.guard(action)
        self._left_at -= waited

    def _next_update(self, learner: Learner, one_in: int) -> Update:
        progress, offered = self._progress, self._run.reservoir.offered
        place = progress.updates + 1, progress.timestep, progress.iteration
        return Update(*place, one_in, offered, learner.gamma, learner.normaliser())

    def _measure_start(self, evaluator: Evaluator, first: Update) -> None:
        """On a fixed set, the first window would come after the damage."""
        measured = evaluator.measure_now(first, self._run.chooser.draw_probe(None, None))
        # The step at which a run is resumed may have a point already.
        step = self._step - 1 if self._progress.was_resumed else 0
        window = self._run.windows.add_start(step, measured)
        self._outputs.record_window(window)
        self._outputs.draw_window(window)

    def _first_seen(self) -> Transitions | None:
        reservoir = self._run.reservoir
        reservoir.settle(1)
        return reservoir.transitions if len(reservoir) else None

    def _is_due(self) -> bool:
        queue, run = self._queue, self._run
        if not (queue and self._evaluator):
            return False
        is_full = len(queue) == self._evaluator.snapshots.capacity
        return is_full or run.chooser.is_due(queue, run.reservoir.offered)

    def _discard_queue(self) -> None:
        """With the copies and snapshots."""
        self._evaluator, self._begun, self._queue = None, None, []

    def _measure_queue(self) -> None:
        if self._evaluator and self._evaluator.is_outdated():
            self._discard_queue()  # The saved weights may be those of a discarded layer.
            self.note("A layer was replaced, so the updates around that were not measured.")
        run, evaluator, queue = self._run, self._evaluator, self._queue
        if not (queue and evaluator):
            return
        saved = evaluator.load(queue, noise_seed=int(run.noise_rng.integers(2**63)))
        candidates = scores = None
        if run.settings.eval_set is None:
            run.reservoir.settle(queue[-1].transitions)
            candidates = run.chooser.draw_candidates(run.reservoir, queue)
            if candidates.need_scores:
                scores = evaluator.score(saved, candidates.transitions)
        probe = run.chooser.draw_probe(candidates, scores)
        measured, feedback = evaluator.measure(saved, probe, with_companions=run.windows.is_empty)
        run.chooser.learn(probe, feedback)
        self._queue = []  # Only now, so that Ctrl-C loses none of them.
        run.windows.add(measured)
        run.history.describe(rows=run.chooser.describe(probe))
        if saved.target_moved and not self._progress.iteration:
            self._progress.target_moves_unmarked = True
        if self._begun:
            evaluator.snapshots.move_start_to_front(len(queue))

    def _measure_all(self) -> None:
        """NaN weights stay NaN, so a look now also finds those from an unmeasured update."""
        self._measure_queue()
        reservoir, timestep = self._run.reservoir, self._progress.timestep
        reservoir.settle()
        if reservoir.first_nonfinite:
            number, field = reservoir.first_nonfinite
            newest = timestep if self._offered_until is None else self._offered_until
            self.report("bad_data", max(0, newest + number + 1 - reservoir.offered), field=field)
        if self._evaluator and not self._evaluator.has_finite_weights():
            self.report("nonfinite_weights", timestep)

    def _close_window(self) -> None:
        self._measure_all()
        if window := self._run.windows.close():
            self._record(window)
            self._outputs.draw_window(window)

    def _write_last(self) -> None:
        if self._step >= self._run.windows.end:
            self._close_window()
        elif preview := self._run.windows.preview(self._step):
            self._record(preview)
            self._preview = preview
        self._publish()
        self._outputs.write_summary(self._run.summary, self._step)

    def _record(self, window: Window) -> None:
        self._publish()
        self._outputs.record_window(window)
        is_diverging = not self._run.history.info.diverged and divergence_in(window.columns)
        if is_diverging or is_time_to_look(self._run.history):
            self._raise_findings()

    def _raise_findings(self, has_ended: bool = False) -> None:
        for finding in new_findings(self._run.history, self._run.greedy, has_ended):
            self._outputs.announce_finding(finding.kind, str(finding), self._step)

    def _longest_iteration(self) -> int:
        progress = self._progress
        if progress.target_moves_unmarked and not progress.iteration:
            return 0
        return max(progress.longest_iteration, progress.updates - progress.iteration_start)

    def _publish(self) -> None:
        progress = self._progress
        self._run.history.describe(
            timestep=progress.timestep,
            updates=progress.updates,
            longest_iteration=self._longest_iteration(),
            monitor_seconds=progress.monitor_seconds,
            total_seconds=progress.monitor_seconds + progress.training_seconds,
        )


@atexit.register
def _close_all() -> None:
    """Ctrl-C and exceptions skip `close`; the last window still reaches the disk."""
    for watch in list(_watches):
        watch.close()
