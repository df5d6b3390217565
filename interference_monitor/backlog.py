"""The updates that have been saved, and wait to be measured together."""

from interference_monitor.evaluation.changes import Measurements
from interference_monitor.evaluation.evaluator import Evaluator
from interference_monitor.run import Run
from interference_monitor.sampling.schedule import Update
from interference_monitor.td import Learner
from interference_monitor.transitions import Transitions


class Backlog:
    """It holds the copies and snapshots of one learner, so dropping it frees them.

    :param example: a real transition, as the networks take it.
    """

    def __init__(self, run: Run, learner: Learner, example: Transitions) -> None:
        self._run, self._learner = run, learner
        evaluator = self.evaluator = Evaluator(learner, run.settings, example)
        before, now = run.history.info.blocks, evaluator.blocks.names
        if before not in ([], now):
            raise ValueError(
                f"The network's blocks changed from {before} to {now}. "
                "Measure it with a new monitor or callback."
            )
        run.history.describe(blocks=now, block_weights=evaluator.blocks.weights)
        run.chooser.fit(evaluator.sizes)
        self._queue: list[Update] = []
        self.begun: Update | None = None

    @property
    def is_due(self) -> bool:
        """Whether the queue must be measured before another update or transition joins."""
        queue, run = self._queue, self._run
        return len(queue) == self.evaluator.snapshots.capacity or (
            bool(queue)
            and run.chooser.is_due(queue[0], run.progress.updates + 1, run.reservoir.offered)
        )

    @property
    def is_empty(self) -> bool:
        return not self._queue

    def begin(self, one_in: int) -> None:
        self.evaluator.snapshots.save_start(len(self._queue))
        self.begun = self._next_update(one_in)

    def end(self) -> None:
        update, self.begun = self.begun, None
        if update and (update.transitions or self._run.settings.eval_set):
            self.evaluator.snapshots.save_end(len(self._queue))
            self._queue.append(update)

    def extend(self) -> None:
        """Count what changed the network since the last update's end as part of it."""
        if self._queue and self._queue[-1].number == self._run.progress.updates:
            self.evaluator.snapshots.save_end(len(self._queue) - 1)

    def measure_start(self) -> Measurements:
        """The live weights on the `eval_set`, before the first update."""
        probe = self._run.chooser.draw_probe(None, None)
        return self.evaluator.measure_now(self._next_update(1), probe)

    def measure(self, with_companions: bool) -> None:
        """Add all that waits to the open window."""
        run, evaluator, queue = self._run, self.evaluator, self._queue
        if not queue:
            return
        saved = evaluator.load(queue, noise_seed=int(run.noise_rng.integers(2**63)))
        candidates = errors = None
        if run.settings.eval_set is None:
            run.reservoir.settle(queue[-1].transitions)
            candidates = run.chooser.draw_candidates(run.reservoir, queue)
            if candidates.need_scores:
                errors = evaluator.score(saved, candidates.transitions)
        probe = run.chooser.draw_probe(candidates, errors)
        measured, feedback = evaluator.measure(saved, probe, with_companions)
        run.chooser.learn(probe, feedback)
        self._queue = []  # Only now, so that Ctrl-C loses none of them.
        run.windows.add(measured)
        run.history.describe(rows=run.chooser.describe(probe))
        if saved.target_moved and not run.progress.iteration:
            run.progress.target_moves_unmarked = True
        if self.begun:
            evaluator.snapshots.move_start_to_front(len(queue))

    def _next_update(self, one_in: int) -> Update:
        progress, offered = self._run.progress, self._run.reservoir.offered
        place = progress.updates + 1, progress.timestep, progress.iteration
        return Update(*place, one_in, offered, self._learner.gamma, self._learner.normaliser())
