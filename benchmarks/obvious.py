"""The paper's measure written the obvious way: the baseline for cost."""

import copy
import random

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback

ROWS = 1_000


class ObviousCallback(BaseCallback):
    """Computes the TD errors of 1,000 rows three times an update: before, mid-way and after."""

    def _on_training_start(self) -> None:
        self.changes: list[tuple[float, float]] = []
        self._random = random.Random(0)
        self._seen = 0
        buffer = self.model.replay_buffer
        self._sources = [buffer.observations, buffer.actions, buffer.rewards]
        self._sources += [buffer.next_observations, buffer.dones, buffer.timeouts]
        self._rows = [np.zeros((ROWS, *part.shape[2:]), part.dtype) for part in self._sources]
        self._read = 0
        self.model.policy.optimizer.register_step_pre_hook(self._before)
        self.model.policy.optimizer.register_step_post_hook(self._after)

    def _on_step(self) -> bool:
        buffer = self.model.replay_buffer
        while self._read != buffer.pos:
            for env in range(buffer.n_envs):
                slot = self._seen if self._seen < ROWS else self._random.randrange(self._seen + 1)
                self._seen += 1
                if slot < ROWS:
                    for rows, source in zip(self._rows, self._sources, strict=True):
                        rows[slot] = source[self._read, env]
            self._read = (self._read + 1) % buffer.buffer_size
        return True

    def _before(self, *_: object) -> None:
        self._old_head = copy.deepcopy(self.model.q_net.q_net[-1].state_dict())
        self._error_before = self._squared_error()

    def _after(self, *_: object) -> None:
        head = self.model.q_net.q_net[-1]
        new_head = copy.deepcopy(head.state_dict())
        head.load_state_dict(self._old_head)
        between = self._squared_error()
        head.load_state_dict(new_head)
        self.changes.append((between - self._error_before, self._squared_error() - between))

    @torch.no_grad()
    def _squared_error(self) -> float:
        observations, actions, rewards, following, dones, timeouts = (
            torch.as_tensor(rows[: self._seen]) for rows in self._rows
        )
        next_values = self.model.q_net_target(following).amax(dim=1)
        targets = rewards + self.model.gamma * (1 - dones * (1 - timeouts)) * next_values
        values = self.model.q_net(observations).gather(1, actions).squeeze(1)
        return (targets - values).square().mean().item()
