"""Samples of SB3's plain replay buffer, read from its arrays in half the time."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples

_SAMPLING = {name: getattr(ReplayBuffer, name) for name in ("sample", "_get_samples", "to_torch")}


def is_plain(buffer: Any) -> bool:
    """Any other buffer has its own idea of a sample, or keeps no next observations."""
    return type(buffer) is ReplayBuffer and not buffer.optimize_memory_usage


def sample(buffer: Any, count: int, env: Any) -> ReplayBufferSamples:
    """What `buffer.sample` gives, from the same random numbers."""
    if not is_plain(buffer) or _is_patched(buffer):
        samples: ReplayBufferSamples = buffer.sample(count, env=env)
        return samples
    slots, envs = draw(buffer, count)
    rows = slots * buffer.n_envs + envs
    rewards = buffer._normalize_reward(buffer.rewards.take(rows)[:, None], env)
    return gather(buffer, env, rows, rows, rewards)


def draw(buffer: ReplayBuffer, count: int) -> tuple[np.ndarray, np.ndarray | int]:
    """Slots and environments, as SB3 draws them. A choice of one uses no random number."""
    slots = np.random.randint(0, buffer.size(), size=count)
    return slots, np.random.randint(0, buffer.n_envs, size=count) if buffer.n_envs > 1 else 0


def gather(
    buffer: Any,
    env: Any,
    first: np.ndarray,
    last: np.ndarray,
    rewards: np.ndarray,
    *discounts: np.ndarray,
) -> ReplayBufferSamples:
    """Transitions from the rows `first` to `last`, which count through slots and environments."""
    columns: Iterable[np.ndarray] = (
        buffer._normalize_obs(_rows(buffer.observations, first), env),
        _rows(buffer.actions, first),
        buffer._normalize_obs(_rows(buffer.next_observations, last), env),
        (buffer.dones.take(last) * (1 - buffer.timeouts.take(last)))[:, None],
        rewards,
        *discounts,
    )
    return ReplayBufferSamples(*(torch.from_numpy(part).to(buffer.device) for part in columns))


def _rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`take` is quicker than indexing by slot and environment."""
    return array.reshape(-1, *array.shape[2:]).take(rows, axis=0)


def _is_patched(buffer: ReplayBuffer) -> bool:
    for name, function in _SAMPLING.items():
        if getattr(getattr(buffer, name), "__func__", None) is not function:
            return True
    return False
