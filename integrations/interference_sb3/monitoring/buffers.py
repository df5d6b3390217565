"""Transitions from a replay buffer's arrays. Its `sample` would draw from the global generator."""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from interference_monitor import Transitions, map_observations
from interference_sb3 import internals

_FIX = "Pass an `eval_set`, which needs no buffer."


@dataclass
class ReadingPosition:
    """Slots are numbered in the order in which they were written, and transitions slot by slot."""

    buffer: weakref.ref[Any] | None = None
    written: int = 0
    reported: int = 0


class BufferReader:
    """Refuses a buffer whose arrays may not hold what the model trains on."""

    def __init__(self, model: Any, position: ReadingPosition) -> None:
        buffer = model.replay_buffer
        if not isinstance(buffer, ReplayBuffer):
            raise ValueError(
                f"The replay buffer, a {type(buffer).__name__}, cannot be read. "
                "Use a subclass of SB3's ReplayBuffer, or pass an `eval_set`."
            )
        if method := internals.own_way_of_reading(buffer):
            raise ValueError(
                f"{type(buffer).__name__} has its own {method}(), so its arrays may not hold what "
                f"the model trains on. {_FIX}"
            )
        self.buffer: Any = buffer
        self._position, self._steps = position, internals.target_steps(model)
        # With both methods its own, nothing ties a subclass to its parent's arrays.
        self.needs_checking = all(internals.overrides(buffer, name) for name in ("add", "sample"))
        if buffer.buffer_size < self._steps + buffer.optimize_memory_usage:
            raise ValueError(
                f"The replay buffer holds only {buffer.buffer_size} steps of each environment, "
                "which is less than one transition. Raise `buffer_size`."
            )
        self.steps_between_reads = max(1, (buffer.buffer_size - self._steps - 2) // 2)
        self.is_new = position.buffer is None or position.buffer() is not buffer
        if self.is_new:
            position.buffer = weakref.ref(buffer)
            position.written = buffer.pos + buffer.full * buffer.buffer_size
            # Saving memory, a full buffer's oldest observation is already overwritten.
            position.reported = (buffer.pos + buffer.optimize_memory_usage) * buffer.full

    def new_numbers(self, has_stored: bool) -> tuple[int, int]:
        """Of the transitions that became complete since the last call.

        :param has_stored: whether a step was stored since. A buffer of one slot cannot tell.
        """
        buffer, position = self.buffer, self._position
        if buffer.pos < position.written and not buffer.full:  # The user emptied it.
            position.written = position.reported = 0
        size = buffer.buffer_size
        position.written += (buffer.pos - position.written) % size if size > 1 else has_stored
        start = position.reported
        position.reported = max(start, position.written - (self._steps - 1))
        return start * buffer.n_envs, position.reported * buffer.n_envs

    def check_latest(self, step: dict[str, Any]) -> None:
        """Raise unless the slot written last holds `step`. One with a reward settles the doubt."""

        def check(array: np.ndarray, seen: np.ndarray) -> None:
            stored = array[self.buffer.pos - 1]
            is_same = stored.dtype.kind in "biuf" and stored.size == seen.size
            if not (is_same and np.allclose(stored.ravel(), seen.ravel(), 1e-3, 1e-7, True)):
                name = type(self.buffer).__name__
                raise ValueError(f"{name} does not store steps as ReplayBuffer does. {_FIX}")

        for name, seen in step.items():
            map_observations(check, getattr(self.buffer, name), seen)
        self.needs_checking = not step["rewards"].any() or step["dones"].any()

    def skim(self, numbers: np.ndarray) -> Transitions:
        return self.fetch(numbers, with_observations=False)

    def fetch(self, numbers: np.ndarray, with_observations: bool = True) -> Transitions:
        buffer = self.buffer
        slots, envs = np.divmod(numbers, buffer.n_envs)
        slots %= buffer.buffer_size
        rewards, last, steps = buffer.rewards[slots, envs], slots, None
        if self._steps > 1:
            ahead = (slots[:, None] + np.arange(self._steps)) % buffer.buffer_size, envs[:, None]
            ends = (buffer.dones[ahead] + buffer.timeouts[ahead]) > 0
            steps = np.where(ends.any(axis=1), ends.argmax(axis=1) + 1, self._steps)
            rewards, last = buffer.rewards[ahead], (slots + steps - 1) % buffer.buffer_size
        seen = following = np.empty((len(numbers), 0))
        if with_observations:
            seen = map_observations(lambda array: array[slots, envs], buffer.observations)
            following = self._next_observations(last, envs)
        terminated = buffer.dones[last, envs] * (1 - buffer.timeouts[last, envs])
        return Transitions(seen, buffer.actions[slots, envs], rewards, following, terminated, steps)

    def _next_observations(self, slots: np.ndarray, envs: np.ndarray) -> Any:
        buffer = self.buffer
        if buffer.optimize_memory_usage:
            return buffer.observations[(slots + 1) % buffer.buffer_size, envs]
        return map_observations(lambda array: array[slots, envs], buffer.next_observations)
