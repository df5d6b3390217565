"""Steady A2C and PPO."""

import math
from typing import Any, Self

import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common import distributions
from stable_baselines3.common.utils import obs_as_tensor
from torch import nn

from interference_monitor import StepHooks, map_observations
from interference_monitor.learning import (
    Choices,
    Family,
    Gaussians,
    Hold,
    Outputs,
    Switches,
    clip_gradients,
)
from interference_sb3.steady.actor import Actor
from interference_sb3.steady.base import Steady
from interference_sb3.steady.distributions import quick_checks

_ROLLOUTS_IN_SIZES = 5_000
_SQUASHED_RANGE = 2.0  # Beyond this, tanh hardly responds.


class OnPolicy(Steady):
    """SB3 clips the gradient just before the optimizer's step. We do that in a hook on the step
    instead, which lets the hold join the gradient first.
    """

    all_remedies = ("separate_clipping", "hold", *Steady.all_remedies)
    policy: Any
    rollout_buffer: Any
    max_grad_norm: float
    normalize_advantage: bool

    advantage_size = 0.0
    """Their root mean square over the run so far."""
    _hold: Hold | None = None
    _hooks: StepHooks | None = None
    _clip_at: float | None = None
    """`max_grad_norm` during `train()`. A step that somebody else takes is left alone."""

    def learn(self, *args: Any, **kwargs: Any) -> Self:
        with quick_checks(self.policy):
            return super().learn(*args, **kwargs)

    def train(self) -> None:
        if not {"hold", "separate_clipping"}.intersection(self.remedies):
            return super().train()
        self._clip_at, self.max_grad_norm = self.max_grad_norm, math.inf
        try:
            return super().train()
        finally:
            self.max_grad_norm, self._clip_at = self._clip_at, None

    def _value_networks(self) -> list[nn.Module]:
        layers = getattr(self.policy.mlp_extractor, "value_net", None)
        return [] if layers is None else [layers]

    def _value_ends(self) -> list[nn.Module]:
        return [self.policy.value_net]

    def _link_remedies(self) -> None:
        """Before any callback starts, so that an auxiliary loss comes after clipping, as in SB3."""
        super()._link_remedies()
        if self._hooks is not None:
            self._hooks.remove()
        self._hooked = self.policy.optimizer
        self._hooks = StepHooks(self._hooked, before=self._finish_gradients)
        critic = {p for part in self._critic_only() for p in part.parameters()}
        self._clipped_together = [
            [p for p in self.policy.parameters() if (p in critic) is is_critic]
            for is_critic in (False, True)
        ]
        self._actor = Actor(self.policy)

    def _critic_only(self) -> list[nn.Module]:
        if "separate_clipping" not in self.remedies:
            return []
        own = [] if self.policy.share_features_extractor else [self.policy.vf_features_extractor]
        return [*own, *self._value_networks(), *self._value_ends()]

    def _prepare_updates(self) -> None:
        if self.policy.optimizer is not self._hooked:
            self._link_remedies()
        assert self._hooks is not None
        self._hooks.between_steps()
        buffer, share = self.rollout_buffer, 1 / min(self._rounds + 1, _ROLLOUTS_IN_SIZES)
        self.value_size = _mixed_size(self.value_size, buffer.returns, share)
        self.advantage_size = _mixed_size(self.advantage_size, buffer.advantages, share)
        if "hold" in self.remedies:
            if self._hold is None or not self._rounds:
                rng = np.random.default_rng(np.random.randint(2**31))
                self._hold = Hold(self._family(), rng)
            states, count = buffer.observations, buffer.returns.size
            axes = 1 if buffer.generator_ready else 2  # Sampling joins the steps and the envs.
            states = map_observations(lambda part: part.reshape(count, *part.shape[axes:]), states)
            self._hold.remember(states, count)

    def _finish_gradients(self) -> None:
        if self._clip_at is None:
            return
        if self._hold is not None:
            size = 1.0 if self.normalize_advantage else self.advantage_size
            self._hold.add_gradient(self._policy_at, size)
        for parameters in self._clipped_together:
            clip_gradients(parameters, self._clip_at)

    def _policy_at(self, states: Any) -> Outputs | None:
        if not self._actor.is_of(self.policy):
            self._actor = Actor(self.policy)
        return self._actor(obs_as_tensor(states, self.device))

    def _family(self) -> Family:
        kind, space = self.policy.action_dist, self.policy.action_space
        if isinstance(kind, distributions.CategoricalDistribution):
            return Choices([kind.action_dim])
        if isinstance(kind, distributions.MultiCategoricalDistribution):
            return Choices([int(size) for size in kind.action_dims])
        if isinstance(kind, distributions.BernoulliDistribution):
            return Switches()
        gaussian = distributions.DiagGaussianDistribution
        if not isinstance(kind, gaussian | distributions.StateDependentNoiseDistribution):
            raise ValueError(
                f'The hold does not know {type(kind).__name__}. Leave "hold" out of `remedies`.'
            )
        bounds = np.stack([space.low, space.high]).reshape(2, -1)
        if self.policy.squash_output:
            bounds = np.array([[-_SQUASHED_RANGE], [_SQUASHED_RANGE]])
        return Gaussians(*torch.tensor(bounds, dtype=torch.float32, device=self.device))

    def _excluded_save_params(self) -> list[str]:
        links = ["_hold", "_hooks", "_hooked", "_clipped_together", "_actor"]
        return [*super()._excluded_save_params(), *links]


class A2C(OnPolicy, stable_baselines3.A2C):
    """SB3's A2C with `remedies`."""


class PPO(OnPolicy, stable_baselines3.PPO):
    """SB3's PPO with `remedies`."""


def _mixed_size(size: float, values: np.ndarray, share: float) -> float:
    """The root mean square, if `values` make up `share` of all and the others have `size`."""
    new = torch.from_numpy(values).double().square().mean().item()
    return math.sqrt(share * new + (1 - share) * size * size)
