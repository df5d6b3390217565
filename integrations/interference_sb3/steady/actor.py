"""An on-policy actor's outputs at the states that the hold remembers."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import stable_baselines3
import torch
from stable_baselines3.common import distributions
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from interference_monitor.learning import Outputs, Perceptron
from interference_monitor.transfer import evaluating
from interference_sb3.value_based.networks import View, as_perceptron, only_casts

_STOCK_POLICIES = set(stable_baselines3.PPO.policy_aliases.values())


class Actor(View):
    """Takes the quickest way through a policy that skips nothing. Ask `is_of` before each use."""

    def __init__(self, policy: Any) -> None:
        super().__init__(policy)
        self._policy = policy
        self._mode_dependent = [m for m in policy.modules() if _depends_on_mode(m)]
        self._is_stock = type(policy) in _STOCK_POLICIES and not policy.use_sde
        self._by_hand: Perceptron | None = None
        if self._is_stock and self.is_untouched and _is_plain_mlp(policy):
            self._by_hand = as_perceptron([*policy.mlp_extractor.policy_net, policy.action_net])

    def __call__(self, states: Any) -> Outputs | None:
        """None if the actor is frozen."""
        if self._by_hand is not None and self._by_hand.is_trainable:
            with torch.no_grad():
                forward = self._by_hand.forward(states)
                values = self._by_hand.outputs(forward)
            backward = partial(_backward_by_hand, self._by_hand, forward)
            return Outputs(values, self._variances(), backward)
        # Dropout's noise is no change of the policy, and old states should set no statistics.
        with ExitStack() as modes, torch.enable_grad():  # Some optimizers step without.
            for module in self._mode_dependent:
                modes.enter_context(evaluating(module))
            values, variances = self._by_autograd(states)
        if not values.requires_grad:
            return None
        return Outputs(values.detach(), variances, values.backward)

    def _by_autograd(self, states: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        policy = self._policy
        if self._is_stock:  # Building a distribution takes as long as the network does.
            features = BaseModel.extract_features(policy, states, policy.pi_features_extractor)
            latent = policy.mlp_extractor.forward_actor(features)
            return policy.action_net(latent), self._variances()
        actions = policy.get_distribution(states).distribution
        if isinstance(actions, torch.distributions.Normal):
            return actions.loc, actions.scale.detach().square()
        if isinstance(actions, list):
            return torch.cat([part.logits for part in actions], dim=1), None
        return actions.logits, None

    def _variances(self) -> torch.Tensor | None:
        is_gaussian = isinstance(self._policy.action_dist, distributions.DiagGaussianDistribution)
        return self._policy.log_std.detach().mul(2).exp_() if is_gaussian else None


def _backward_by_hand(network: Perceptron, forward: Any, gradient: torch.Tensor) -> None:
    with torch.no_grad():
        network.backward(forward, gradient)


def _is_plain_mlp(policy: Any) -> bool:
    return (
        only_casts(policy.observation_space, policy.pi_features_extractor)
        and type(policy.mlp_extractor) is MlpExtractor
        and type(policy.mlp_extractor.policy_net) is nn.Sequential
    )


def _depends_on_mode(module: nn.Module) -> bool:
    return hasattr(module, "running_mean") or type(module).__module__ == nn.Dropout.__module__
