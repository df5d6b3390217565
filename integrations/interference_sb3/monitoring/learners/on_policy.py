"""PPO, A2C, MaskablePPO and TRPO."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3 import A2C
from stable_baselines3.common.policies import ActorCriticPolicy

from interference_monitor import Batch, Outputs, Randomness, Replica, Workload
from interference_sb3.monitoring.learners.actions import clipped, randomness_of
from interference_sb3.monitoring.learners.base import ModelLearner

_STEPS_BETWEEN_LOOKS = 500
_ROUNDING = 1e-5


class ValueLearner(ModelLearner):
    """The one-step TD error of V. GAE returns exist only for the newest rollout, not the past."""

    description = "r + gamma * V_frozen(s') - V(s), with V_frozen from before the rollout's updates"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.network = self.actor = model.policy
        self._frozen = Replica(model.policy)
        self.target = self._frozen.module
        self._rollout = object()
        self._trained_rewards: tuple[float, ...] = ()
        self._next_look = 0
        # A2C's one update starts from the weights that are to be frozen, so the copy can wait.
        has_one_update = type(model).train is A2C.train and not list(model.policy.buffers())
        self.follows_rollouts = not has_one_update
        rollout = model.n_steps * model.n_envs
        batch_size = min(getattr(model, "batch_size", rollout), rollout)
        epochs = getattr(model, "n_epochs", getattr(model, "n_critic_updates", 1))
        updates = max(1, epochs * rollout / batch_size)
        steps = model.n_steps / updates
        self.workload = Workload(3 * batch_size, 1.6, env_steps=1.5 * steps, copied_steps=steps)

    def forward(self, network: Any, batch: Batch) -> Outputs:
        values: torch.Tensor = network.predict_values(batch.observations)
        return values

    def next_values(self, target: Any, batch: Batch) -> torch.Tensor:
        values: torch.Tensor = target.predict_values(batch.next_observations)
        return values.reshape(-1)

    def distribution(self, network: Any, batch: Batch) -> Any:
        """SB3's distribution of actions. None for a policy with masks, which are not kept."""
        if not isinstance(network, ActorCriticPolicy):
            return None
        return network.get_distribution(batch.observations)

    def greedy_actions(self, network: Any, batch: Batch) -> torch.Tensor | None:
        if (distribution := self._sound_distribution(network, batch)) is None:
            return None
        actions: torch.Tensor = distribution.mode()
        if not isinstance(self.model.action_space, Box):
            return actions.long()
        return actions if network.squash_output else self._clip(actions)

    def randomness(self, actor: Any, batch: Batch) -> Randomness | None:
        scale = torch.tanh if actor.squash_output else self._clip
        return randomness_of(self._sound_distribution(actor, batch), scale)

    def _clip(self, actions: torch.Tensor) -> torch.Tensor:
        return clipped(actions, self.model.action_space)

    def _sound_distribution(self, network: Any, batch: Batch) -> Any:
        try:
            return self.distribution(network, batch)
        except ValueError:  # torch's distributions refuse a diverged actor's NaN
            return None

    def iteration(self) -> Hashable:
        return self._rollout if self.follows_rollouts else object()

    def before_saving(self) -> None:
        if not self.follows_rollouts:
            self.on_rollout_end()
        self._note_trained_rewards()

    def _note_trained_rewards(self) -> None:
        """A callback may have added a bonus to the rollout. Undoing GAE shows those rewards."""
        model, buffer = self.model, self.model.rollout_buffer
        if model.num_timesteps < self._next_look or not buffer.full:
            return
        self._next_look = model.num_timesteps + _STEPS_BETWEEN_LOOKS
        shape = buffer.buffer_size, buffer.n_envs  # Sampling flattens some arrays, env by env.
        returns, values, starts = (
            array if array.shape == shape else array.reshape(shape[::-1]).T
            for array in (buffer.returns, buffer.values, buffer.episode_starts)
        )
        following = values[1:] + buffer.gae_lambda * (returns[1:] - values[1:])
        rewards = (returns[:-1] - buffer.gamma * following)[starts[1:] == 0]
        if len(rewards) and np.isfinite(rewards).all():
            rounding = _ROUNDING * max(np.abs(returns).max(), np.abs(values).max())
            beyond_rounding = np.sign(rewards) * np.maximum(np.abs(rewards) - rounding, 0)
            seen = np.append(self._trained_rewards, beyond_rounding)
            self._trained_rewards = seen.min(), seen.max()

    def trained_rewards(self) -> tuple[float, ...]:
        return self._trained_rewards

    def on_rollout_end(self) -> None:
        if self._frozen.is_outdated():
            self._frozen = Replica(self.network)
            self.target = self._frozen.module
        self._frozen.load_live()
        self._frozen.follow_attributes()
        self._rollout = object()


class TRPOLearner(ValueLearner):
    """The line search moves a shared extractor, and counts toward the first critic update."""

    starts_with_rollout_end = True
