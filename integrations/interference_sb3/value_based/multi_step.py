"""Targets that span a few steps, read from SB3's plain replay buffer."""

import weakref
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from interference_sb3.value_based import replay

STEPS = 3
_AHEAD = np.arange(STEPS)[:, None]
_EXPONENTS = np.arange(STEPS + 1, dtype=np.float32)


class MultiStep(BaseAlgorithm):
    """Goes before an off-policy algorithm among a class's bases."""

    replay_buffer: Any
    batch_size: int
    gamma: float
    learning_starts: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._counts_own_steps = "n_steps" in kwargs
        """The user's number takes the place of ours, even if it is 1."""
        self._breaks = Breaks()
        super().__init__(*args, **kwargs)

    @property
    def target_steps(self) -> int:
        """The most steps of rewards that a target spans."""
        return STEPS if self._uses_multi_step else int(getattr(self.replay_buffer, "n_steps", 1))

    def train(self, *args: Any, **kwargs: Any) -> None:
        if not self._uses_multi_step:
            return super().train(*args, **kwargs)  # type: ignore[misc,no-any-return]
        self._breaks.follow(self.replay_buffer)
        with sampling_several_steps(self.replay_buffer, self.gamma):
            return super().train(*args, **kwargs)  # type: ignore[misc,no-any-return]

    @property
    @abstractmethod
    def _wants_multi_step(self) -> bool: ...

    @property
    def _uses_multi_step(self) -> bool:
        buffer = self.replay_buffer
        if self._counts_own_steps or not (self._wants_multi_step and replay.is_plain(buffer)):
            return False
        patch = vars(buffer).get("sample")  # A user's own must not be replaced.
        return patch is None or getattr(patch, "func", None) is _sample

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        started = super()._setup_learn(*args, **kwargs)
        if self._uses_multi_step:  # before the monitor reads a loaded buffer
            self._breaks.follow(self.replay_buffer)
        return started

    def _store_transition(self, replay_buffer: Any, *args: Any, **kwargs: Any) -> None:
        is_marked = self._uses_multi_step and replay_buffer is self.replay_buffer
        if is_marked:
            self._breaks.follow(replay_buffer)
        super()._store_transition(replay_buffer, *args, **kwargs)  # type: ignore[misc]
        if is_marked:
            is_past_the_start = self.num_timesteps - self.n_envs >= self.learning_starts
            # Only our DQN and its kin explore later too, and say when.
            is_greedy = getattr(self, "_chose_greedily", is_past_the_start)
            self._breaks.add(replay_buffer, was_random=not is_greedy)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_breaks"]


class Breaks:
    """Marks the steps that a return must not run past, as if a time limit had ended them.

    One-step samples stay as they were: there, such a mark only undoes a `done`.
    """

    def __init__(self) -> None:
        self._buffer: Any = lambda: None
        self._seen = 0, False

    def __reduce__(self) -> tuple[Any, ...]:
        return Breaks, ()

    def follow(self, buffer: ReplayBuffer) -> None:
        """Look at what others have written: a user may fill a buffer in any order."""
        (position, was_full), now = self._seen, (buffer.pos, buffer.full)
        if self._buffer() is buffer and now == self._seen:
            return
        count = buffer.size() - 1
        if self._buffer() is buffer and was_full == buffer.full:
            count = min(count, (buffer.pos - position) % buffer.buffer_size)
        for slot in range(buffer.pos - count, buffer.pos):
            _mark_jumps_to(buffer, slot)
        self._buffer, self._seen = weakref.ref(buffer), now

    def add(self, buffer: ReplayBuffer, was_random: bool) -> None:
        """Call after each stored step. The reward of a random action says nothing of the policy."""
        slot = buffer.pos - 1
        if not buffer.handle_timeout_termination:  # Then SB3 leaves an old mark in place.
            buffer.timeouts[slot] = 0
        if buffer.size() > 1 and was_random:
            buffer.timeouts[slot - 1, buffer.dones[slot - 1] == 0] = 1
        elif buffer.size() > 1:
            _mark_jumps_to(buffer, slot)
        self._seen = buffer.pos, buffer.full


@contextmanager
def sampling_several_steps(buffer: ReplayBuffer, gamma: float) -> Iterator[None]:
    """Only inside, so that everybody else finds the buffer that they expect."""
    vars(buffer)["sample"] = partial(_sample, buffer, float(gamma))
    try:
        yield
    finally:
        del vars(buffer)["sample"]


def _mark_jumps_to(buffer: ReplayBuffer, slot: int) -> None:
    reached, start = buffer.next_observations[slot - 1], buffer.observations[slot]
    if reached.tobytes() != start.tobytes():  # Quick, and they are mostly equal.
        differs = (reached != start).reshape(buffer.n_envs, -1).any(axis=1)
        buffer.timeouts[slot - 1, differs & (buffer.dones[slot - 1] == 0)] = 1


def _sample(buffer: Any, gamma: float, batch_size: int, env: Any = None) -> ReplayBufferSamples:
    """What SB3's `NStepReplayBuffer` gives, from a plain buffer and in fewer NumPy calls."""
    size = buffer.buffer_size
    first, envs = replay.draw(buffer, batch_size)
    slots = (first + _AHEAD) % size
    rows = slots * buffer.n_envs + envs
    is_open = buffer.dones.take(rows) + buffer.timeouts.take(rows) == 0
    goes_on = np.logical_and.accumulate((is_open & (slots != (buffer.pos - 1) % size))[:-1])
    further, powers = goes_on.sum(axis=0), gamma**_EXPONENTS
    rewards = buffer._normalize_reward(buffer.rewards.take(rows), env) * powers[:-1, None]
    rewards[1:] *= goes_on
    last = (first + further) % size * buffer.n_envs + envs
    returns, discounts = rewards.sum(axis=0)[:, None], powers[further + 1, None]
    return replay.gather(buffer, env, rows[0], last, returns, discounts)
