"""Steps with rewards, from which a pre-trained Q-network learns its values."""

from operator import setitem
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from interference_monitor import Transitions, map_observations
from interference_monitor.transfer import chained, continues
from interference_sb3.transfer.actors import PolicyActor
from interference_sb3.transfer.playing import playing

PRACTICE_NOISE = 0.2
"""The share of random actions. Without some, the other actions' values would stay unknown."""


def practise(actor: PolicyActor, model: Any, steps: int, seed: int) -> Transitions:
    """The model's play in its own environment, with each environment's steps in order."""
    generator, count, rows = np.random.default_rng(seed), model.n_envs, []
    with playing(actor, model, model.get_env()) as player:
        for _ in range(-(-steps // count)):
            seen = map_observations(np.copy, player.observations)
            actions = np.where(
                generator.random(count) < PRACTICE_NOISE,
                generator.integers(model.action_space.n, size=count),
                player.choose(),
            )
            reached, rewards, dones, infos = player.step(actions)
            reached, terminated = map_observations(np.copy, reached), dones.copy()
            for env in np.flatnonzero(dones):
                terminated[env] = not infos[env].get("TimeLimit.truncated", False)
                if (last := infos[env].get("terminal_observation")) is not None:
                    map_observations(
                        lambda part, row, at=env: setitem(part, at, row), reached, last
                    )
            rows.append(Transitions(seen, actions, rewards.copy(), reached, terminated))
    return Transitions.concatenate(rows)[np.arange(len(rows) * count).reshape(-1, count).T.ravel()]


def with_learned_rewards(rows: Transitions, model: Any) -> Transitions:
    """On the scale that the model's updates will see. A new `VecNormalize` takes it from `rows`."""
    wrapper = model.get_vec_normalize_env()
    if wrapper is None or not wrapper.norm_reward:
        return rows
    if wrapper.training and wrapper.ret_rms.count < len(rows):
        so_far, totals = 0.0, []
        for reward, goes_on in zip(rows.rewards, chained(rows, continues(rows)), strict=True):
            totals.append(wrapper.gamma * so_far + reward)
            so_far = totals[-1] * goes_on
        wrapper.ret_rms.update(np.array(totals))
    return rows.replace(rewards=wrapper.normalize_reward(rows.rewards))


def store(rows: Transitions, buffer: Any) -> None:
    """Add rows to one of SB3's own buffers, as far as they fit beside what it holds.

    Each environment gets a run of them. A jump between two rows is marked as a time limit is.
    """
    is_stock = type(buffer) in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
    if not is_stock or buffer.optimize_memory_usage:
        return
    length = min(len(rows) // buffer.n_envs, buffer.buffer_size - buffer.size())
    is_cut, firsts = ~continues(rows), np.arange(buffer.n_envs) * length
    is_cut[firsts + length - 1] = True
    is_cut &= ~rows.terminated & buffer.handle_timeout_termination
    for offset in range(length):
        step, cuts = rows[firsts + offset], is_cut[firsts + offset]
        buffer.add(
            step.observations,
            step.next_observations,
            step.actions,
            step.rewards,
            step.terminated | cuts,
            [{"TimeLimit.truncated": cut} for cut in cuts],
        )
