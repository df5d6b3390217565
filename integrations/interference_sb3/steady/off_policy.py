"""Steady DQN, SAC and TD3."""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import stable_baselines3
import torch
from torch import nn

from interference_monitor.learning import HeadRate
from interference_sb3.steady.base import Steady
from interference_sb3.value_based import algorithms
from interference_sb3.value_based.multi_step import MultiStep

_UPDATES_BETWEEN_SIZES = 100


class OffPolicy(MultiStep, Steady):
    """Takes the size of the values from the target network, now and then."""

    all_remedies = ("multi_step", *Steady.all_remedies)

    @property
    def _wants_multi_step(self) -> bool:
        return "multi_step" in self.remedies

    @abstractmethod
    def _target_values(self, observations: Any, actions: torch.Tensor) -> torch.Tensor: ...

    def _link_remedies(self) -> None:
        super()._link_remedies()
        self._sized_at = -math.inf

    def _prepare_updates(self) -> None:
        if self._heads and self._n_updates >= self._sized_at + _UPDATES_BETWEEN_SIZES:
            self._sized_at = self._n_updates
            data = self.replay_buffer.sample(self.batch_size, env=self._vec_normalize_env)
            with torch.no_grad():
                # With the rewards, the size is of use before the network has learned anything.
                values = data.rewards + self._target_values(data.observations, data.actions)
            self.value_size = values.square().mean().sqrt().item()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_sized_at"]


class DQN(OffPolicy, algorithms.DQN):
    """SB3's DQN with `remedies`, on the fast `train()` of `interference_sb3.DQN`."""

    all_remedies = ("squared_loss", *OffPolicy.all_remedies)
    averaged_share = 0.1
    head_rate = HeadRate(limit=7e-4)  # The maximum over actions picks up a fast head's noise.
    acting_part = "q_net"
    _greedy_predicts: ClassVar[tuple[Any, ...]] = (Steady.predict,)

    @property
    def uses_huber_loss(self) -> bool:  # type: ignore[override]
        """Huber's loss all but ignores the rare transitions that end an episode."""
        return "squared_loss" not in self.remedies

    def _value_networks(self) -> list[nn.Module]:
        return _after_extractor(self.q_net) + _after_extractor(self.q_net_target)

    def _value_ends(self) -> list[nn.Module]:
        return _after_extractor(self.q_net)

    def _target_values(self, observations: Any, actions: torch.Tensor) -> torch.Tensor:
        values: torch.Tensor = self.q_net_target(observations)
        return values.gather(1, actions.long())


class ActorCritic(OffPolicy):
    """Only the critics change. The actor stays one that SB3's own class could hold."""

    acting_part = "actor"
    head_rate = HeadRate(reach=20.0)
    critic: Any
    critic_target: Any

    @property
    def _value_optimizer(self) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = self.critic.optimizer
        return optimizer

    def _value_networks(self) -> list[nn.Module]:
        return _after_extractor(self.critic) + _after_extractor(self.critic_target)

    def _value_ends(self) -> list[nn.Module]:
        return _after_extractor(self.critic)

    def _target_values(self, observations: Any, actions: torch.Tensor) -> torch.Tensor:
        return torch.cat(self.critic_target(observations, actions), dim=1)


class SAC(ActorCritic, stable_baselines3.SAC):
    """SB3's SAC with `remedies`."""


class TD3(ActorCritic, stable_baselines3.TD3):
    """SB3's TD3 with `remedies`."""


def _after_extractor(network: nn.Module) -> list[nn.Module]:
    """An extractor is left alone: it may be shared with the actor, or hold pretrained weights."""
    return [part for name, part in network.named_children() if name != "features_extractor"]
