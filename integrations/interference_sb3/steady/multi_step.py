"""Targets that span a few steps, from the replay buffer that SB3 has built anyway."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer


class MultiStepBuffer(NStepReplayBuffer):
    """Shares the contents of a plain buffer, and is saved as one.

    SB3's n-step buffer takes each step to follow the one before, unless an episode ended. That is
    wrong where `learn()` has reset the environments, or a user has added steps from elsewhere.
    This one marks such places as time limits, so that no return runs across them.
    """

    __slots__ = ("gamma",)  # Kept out of the contents.
    n_steps = 3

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

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (ReplayBuffer,), self.__dict__

    def _mark_breaks_before(self, slot: int) -> None:
        reached, start = self.next_observations[slot - 1], self.observations[slot]
        if reached.tobytes() != start.tobytes():  # Quick, and they are mostly equal.
            differs = (reached != start).reshape(self.n_envs, -1).any(axis=1)
            self.timeouts[slot - 1, differs & np.logical_not(self.dones[slot - 1])] = 1
