"""Bring a model's transitions to the monitor."""

from typing import Any

from interference_monitor import InterferenceMonitor
from interference_sb3.internals import BufferReader, StepReader, new_episodes

# How late a finished window may be written when no update follows it.
_IDLE_STEPS = 64


class Feed:
    """Brings the time and episode returns, which is all that a monitor with an `eval_set` needs."""

    def __init__(self, model: Any, monitor: InterferenceMonitor) -> None:
        self._model, self._monitor = model, monitor

    def start(self) -> None:
        """Called when a stretch of training starts."""
        self._last_episode = (self._model.ep_info_buffer or [None])[-1]

    def on_step(self, loop: dict[str, Any]) -> int:
        """Called before SB3 stores a step. Returns after how many steps to call it again."""
        self._report_episodes()
        self._monitor.advance(self._model.num_timesteps)
        return _IDLE_STEPS

    def finish(self) -> None:
        """Called when a stretch of training ends."""
        self.catch_up()
        self._report_episodes()
        self._monitor.advance(self._model.num_timesteps)

    def _report_episodes(self) -> None:
        episodes = self._model.ep_info_buffer
        if episodes and episodes[-1] is not self._last_episode:
            for episode in new_episodes(self._model, self._last_episode):
                self._monitor.observe_return(episode["r"])
            self._last_episode = episodes[-1]

    def catch_up(self) -> None:
        """Called before each update."""


class RolloutFeed(Feed):
    def start(self) -> None:
        super().start()
        self._reader = StepReader(self._model)

    def on_step(self, loop: dict[str, Any]) -> int:
        self._report_episodes()
        self._monitor.observe(*self._reader.read(loop))
        return 1


class ReplayFeed(Feed):
    """Offers rows by number, and has them read in bulk before the buffer overwrites them."""

    def __init__(self, model: Any, monitor: InterferenceMonitor) -> None:
        super().__init__(model, monitor)
        self._reader = BufferReader(model.replay_buffer)
        self._steps_to_read = 0

    def start(self) -> None:
        super().start()
        self._read_now()
        self._steps_to_read = 0

    def on_step(self, loop: dict[str, Any]) -> int:
        if self._steps_to_read <= 0:
            self._read_now()
        steps = min(super().on_step(loop), self._steps_to_read)
        self._steps_to_read -= steps
        return steps

    def catch_up(self) -> None:
        buffer = self._model.replay_buffer
        if buffer is not self._reader.buffer:
            self._reader = BufferReader(buffer)
            if buffer.size():  # A loaded buffer is the past, and may repeat what was seen.
                self._monitor.forget_past()
            self._read_now()
        self._monitor.offer(self._reader.fetch, *self._reader.new_rows())

    def _read_now(self) -> None:
        self.catch_up()
        self._monitor.read_offers()
        self._steps_to_read = max(1, self._reader.spare_slots // 2)
