"""Bring a model's transitions, episode returns and timesteps to the watch."""

from collections import deque
from collections.abc import Callable
from statistics import median_low
from time import perf_counter
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from interference_monitor import Settings, Transitions, Watch
from interference_sb3 import internals
from interference_sb3.monitoring.buffers import BufferReader, ReadingPosition
from interference_sb3.monitoring.sequences import SequenceReader, is_recurrent
from interference_sb3.monitoring.steps import StepReader

# How late a finished window may be written when no update follows it.
_IDLE_STEPS = 64
_MOST_STEPS, _BYTES_AT_ONCE = 256, 200_000
_TIMED_NOTES = 9


class Feed:
    """Brings the time and episode returns, which is all that a monitor with an `eval_set` needs."""

    note_step: Callable[[dict[str, Any]], None] | None = None
    """To be called instead at the steps that `on_step` leaves out."""

    def __init__(self, model: Any, watch: Watch) -> None:
        self._model, self._watch = model, watch
        self._last_episode = (model.ep_info_buffer or [None])[-1]
        # SB3 keeps only its last episodes, and each environment may end one at each step.
        kept = getattr(model.ep_info_buffer, "maxlen", None) or _IDLE_STEPS
        self._most_idle = max(1, min(_IDLE_STEPS, kept // model.n_envs))

    def start(self) -> None:
        """Bring what has been stored already."""

    def on_step(self, loop: dict[str, Any]) -> int:
        """Called before SB3 stores a step. Returns after how many steps to call it again."""
        self._report_time()
        # A window's point must be logged before SB3 logs a later step, or W&B would drop it.
        return min(self._most_idle, self._watch.timesteps_left_in_window // self._model.n_envs + 1)

    def catch_up(self) -> None:
        """Bring the transitions that are complete."""

    def hand_over(self) -> None:
        """Bring those that are held here. Unlike `catch_up`, this is safe at any time."""

    def finish(self) -> None:
        self.catch_up()
        self._report_time()

    def _report_time(self) -> None:
        self.report_episodes()
        self._watch.advance(self._model.num_timesteps)

    def report_episodes(self) -> None:
        episodes = self._model.ep_info_buffer
        if episodes and episodes[-1] is not self._last_episode:
            new = internals.new_episodes(self._model, self._last_episode)
            self._last_episode = episodes[-1]
            for episode in new:
                self._watch.add_return(float(episode["r"]), self._model.num_timesteps)


class RolloutFeed(Feed):
    """Must see every step, so it only has them noted, and hands them on many at a time."""

    def __init__(self, model: Any, watch: Watch) -> None:
        super().__init__(model, watch)
        self._reader = (SequenceReader if is_recurrent(model) else StepReader)(model)
        self._most, self._steps_held, self._steps_between = 1, 0, 0
        self._times: deque[float] = deque(maxlen=_TIMED_NOTES)

    def on_step(self, loop: dict[str, Any]) -> int:
        self.note_step = self._reader.note if self._watch.is_measuring else None
        if self.note_step:
            began = perf_counter()
            self.note_step(loop)
            # Timing every note would add half to its cost, so these stand for those in between.
            self._times.append(perf_counter() - began)
            self._watch.count_time(self._steps_between * median_low(self._times))
        self._steps_held += self._steps_between + 1
        if self._steps_held >= self._most:
            self.hand_over()
        steps = min(self._most - self._steps_held, super().on_step(loop))
        self._steps_between = steps - 1
        return steps

    def catch_up(self) -> None:
        self.hand_over()

    def hand_over(self) -> None:
        self._steps_held = 0
        if steps := self._reader.take():
            self._watch.observe(*steps, timestep=self._reader.timestep)
            if self._most == 1:
                step_bytes = Transitions(*steps).nbytes / len(steps[2]) * self._model.n_envs
                self._most = max(2, min(_MOST_STEPS, int(_BYTES_AT_ONCE / step_bytes)))


class ReplayFeed(Feed):
    """Offers transitions by number, and has them read in bulk before the buffer overwrites them."""

    def __init__(self, model: Any, watch: Watch, position: ReadingPosition) -> None:
        super().__init__(model, watch)
        self._position = position
        self._reader = BufferReader(model, position)
        self._steps_to_read = 0
        self._is_storing = False
        self._expected: Any = None

    def start(self) -> None:
        if self._reader.is_new and self._reader.buffer.size():
            self._watch.forget_transitions()  # A loaded buffer may repeat what was seen.
        self.catch_up()
        self._watch.settle()

    def on_step(self, loop: dict[str, Any]) -> int:
        if not self._watch.is_measuring:
            return super().on_step(loop)
        self.catch_up(unstored=self._model.n_envs)
        if self._steps_to_read <= 0:
            self._watch.settle()
            self._steps_to_read = self._reader.steps_between_reads
        self._is_storing = True
        if self._reader.needs_checking:
            self._expected = internals.step_to_store(self._model, loop)
        steps = min(super().on_step(loop), 1 if self._expected else self._steps_to_read)
        self._steps_to_read -= steps
        return steps

    def catch_up(self, unstored: int = 0) -> None:
        if not self._watch.is_measuring:
            return
        if self._model.replay_buffer is not self._reader.buffer:
            self._reader = BufferReader(self._model, self._position)
            self._expected = None
            self.start()
        if self._expected is not None:
            self._reader.check_latest(self._expected)
            self._expected = None
        reader, timestep = self._reader, self._model.num_timesteps - unstored
        numbers = range(*reader.new_numbers(self._is_storing))
        self._watch.offer(reader.fetch, reader.skim, numbers, timestep)
        self._is_storing = False


def feed_for(model: Any, watch: Watch, settings: Settings, position: ReadingPosition) -> Feed:
    if settings.eval_set is not None:
        return Feed(model, watch)
    if isinstance(model, OffPolicyAlgorithm):
        return ReplayFeed(model, watch, position)
    return RolloutFeed(model, watch)
