"""Targets that span a few steps, from the replay buffer that SB3 has built anyway."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples

_STEPS = 3
_AHEAD = np.arange(_STEPS)[:, None]
_EXPONENTS = np.arange(_STEPS + 1, dtype=np.float32)


class MultiStepBuffer(ReplayBuffer):
    """Shares the contents of a plain buffer, and is saved as one.

    SB3's n-step buffer takes each step to follow the one before, unless an episode ended. That is
    wrong where `learn()` has reset the environments, or a user has added steps from elsewhere.
    This one marks such places as time limits, so that no return runs across them.
    """

    __slots__ = ("gamma",)  # Kept out of the contents.
    n_steps = _STEPS

    def __init__(self, plain: ReplayBuffer, gamma: float) -> None:
        self.__dict__ = plain.__dict__
        self.gamma = gamma
        for slot in range(self.pos - self.size() + 1, self.pos):
            self._mark_breaks_before(slot)

    @staticmethod
    def fits(buffer: Any) -> bool:
        """Any other class has its own idea of a sample. SB3 has no n-step one for dicts."""
        return type(buffer) is ReplayBuffer and not buffer.optimize_memory_usage

    def add(self, *args: Any, **kwargs: Any) -> None:
        slot = self.pos
        if not self.handle_timeout_termination:  # Then SB3 would leave an old mark in place.
            self.timeouts[slot] = 0
        super().add(*args, **kwargs)
        if self.size() > 1:
            self._mark_breaks_before(slot)

    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> ReplayBufferSamples:
        """SB3's samples in half the time, which is a tenth of a small DQN's."""
        envs = np.random.randint(0, self.n_envs, size=len(batch_inds))
        slots = (batch_inds + _AHEAD) % self.buffer_size
        rows = slots * self.n_envs + envs
        dones, timeouts = self.dones.take(rows), self.timeouts.take(rows)
        goes_on = (dones + timeouts == 0) & (slots != (self.pos - 1) % self.buffer_size)
        counted = np.logical_and.accumulate(goes_on[:-1])
        further = counted.sum(axis=0)
        powers = self.gamma**_EXPONENTS
        rewards = self._normalize_reward(self.rewards.take(rows), env) * powers[:-1, None]
        rewards[1:] *= counted
        last = (batch_inds + further) % self.buffer_size, envs
        columns = (
            self._normalize_obs(self.observations[batch_inds, envs], env),
            self.actions[batch_inds, envs],
            self._normalize_obs(self.next_observations[last], env),
            (self.dones[last] * (1 - self.timeouts[last]))[:, None],
            rewards.sum(axis=0)[:, None],
            powers[further + 1, None],
        )
        return ReplayBufferSamples(*(torch.from_numpy(c).to(self.device) for c in columns))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (ReplayBuffer,), self.__dict__

    def _mark_breaks_before(self, slot: int) -> None:
        reached, start = self.next_observations[slot - 1], self.observations[slot]
        if reached.tobytes() != start.tobytes():  # Quick, and they are mostly equal.
            differs = (reached != start).reshape(self.n_envs, -1).any(axis=1)
            self.timeouts[slot - 1, differs & np.logical_not(self.dones[slot - 1])] = 1
