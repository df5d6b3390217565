"""Policies for our DQN, FQI and API. Each carries the rule by which it is updated."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from interference_monitor.learning import OML, ORL, SRNN, Joint, OnlineAware, UpdateRule
from interference_sb3.value_based.networks import is_settled_in


class Policy(DQNPolicy):
    """SB3's `DQNPolicy` with fused Adam. It takes the fields of `rule_class` as arguments too."""

    rule_class: Any = Joint
    extractor_class: Any = None
    """None chooses by the observation space."""
    is_trained_by_its_rule = False

    def __init__(self, observation_space: spaces.Space[Any], *args: Any, **kwargs: Any) -> None:
        options = [name for name in self.rule_class.__dataclass_fields__ if name in kwargs]
        self._rule_options = {name: kwargs.pop(name) for name in options}
        extractor = self.extractor_class or default_extractor(observation_space)
        kwargs.setdefault("features_extractor_class", extractor)
        given = kwargs.get("optimizer_kwargs") or {}
        is_adam = kwargs.get("optimizer_class", torch.optim.Adam) is torch.optim.Adam
        if is_adam and "foreach" not in given:
            kwargs["optimizer_kwargs"] = {"fused": True} | given
        super().__init__(observation_space, *args, **kwargs)
        self.update_rule = self._make_rule()

    def set_training_mode(self, mode: bool) -> None:
        if mode and self.rule_class is not Joint and not self.is_trained_by_its_rule:
            raise TypeError(
                f"Stable-Baselines3's DQN would train {type(self).__name__} as a plain network. "
                "Use `from interference_sb3 import DQN` (or FQI or API) instead."
            )
        if mode != self.training or not is_settled_in(self.q_net, mode):
            super().set_training_mode(mode)

    def _make_rule(self) -> UpdateRule:
        rule: UpdateRule = self.rule_class(**self._rule_options)
        return rule

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self._rule_options


class MlpPolicy(Policy):
    extractor_class = FlattenExtractor


class CnnPolicy(Policy):
    extractor_class = NatureCNN


class MultiInputPolicy(Policy):
    extractor_class = CombinedExtractor


class ORLPolicy(Policy):
    """Two stages: the trunk, then the head."""

    rule_class = ORL


class SRNNPolicy(Policy):
    """Two stages, with sparse features. Takes `sparsity` and `penalty_weight`."""

    rule_class = SRNN

    def _make_rule(self) -> UpdateRule:
        if self.net_arch and self.activation_fn not in (nn.ReLU, nn.Sigmoid):
            raise ValueError(
                "SRNN's penalty is defined for ReLU and sigmoid units, but `activation_fn` is "
                f"{self.activation_fn.__name__}."
            )
        sigmoid = bool(self.net_arch) and self.activation_fn is nn.Sigmoid
        return SRNN(**{"sigmoid": sigmoid} | self._rule_options)


class OMLPolicy(Policy):
    """Online-aware meta-learning, to second order. Takes `inner_steps` and `inner_rate`."""

    rule_class = OML


class OnlineAwarePolicy(Policy):
    """Reptile. Takes `inner_steps`, `rate_scale` and `meta_rate`."""

    rule_class = OnlineAware


def default_extractor(space: spaces.Space[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return CombinedExtractor
    return NatureCNN if is_image_space(space) else FlattenExtractor
