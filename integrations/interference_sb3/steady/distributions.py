"""SB3's two usual action distributions, with cheaper checks of their input.

Torch's checks take a tenth of a small network's `learn()`, and only NaN can fail them here. So
these look for that alone, and leave it to torch to raise its usual error.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution


class _QuickCategorical(CategoricalDistribution):
    def proba_distribution(self, action_logits: torch.Tensor) -> _QuickCategorical:
        check = not _is_finite(action_logits)
        self.distribution = torch.distributions.Categorical(None, action_logits, check)
        return self

    def log_prob(self, actions: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.distribution.logits
        if actions.shape != logits.shape[:-1]:
            return super().log_prob(actions)
        return logits.gather(-1, actions.long().unsqueeze(-1)).squeeze(-1)

    def sample(self) -> torch.Tensor:
        """The draw that `torch.multinomial` makes, without its checks."""
        probabilities = self.distribution.probs.detach()
        races = torch.empty_like(probabilities).exponential_()
        return probabilities.div(races).argmax(dim=-1)


class _QuickGaussian(DiagGaussianDistribution):
    def proba_distribution(
        self, mean_actions: torch.Tensor, log_std: torch.Tensor
    ) -> _QuickGaussian:
        spread = torch.ones_like(mean_actions) * log_std.exp()
        check = not _is_finite(mean_actions.detach() / spread.detach())
        self.distribution = torch.distributions.Normal(mean_actions, spread, check)
        return self


_QUICK = {CategoricalDistribution: _QuickCategorical, DiagGaussianDistribution: _QuickGaussian}


@contextmanager
def quick_checks(policy: Any) -> Iterator[None]:
    """Only inside, since SB3's `kl_divergence` wants two distributions of the very same class."""
    stock = policy.action_dist
    quick = _QUICK.get(type(stock))
    if quick is not None:
        policy.action_dist = quick(stock.action_dim)
    try:
        yield
    finally:
        policy.action_dist = stock


def _is_finite(values: torch.Tensor) -> bool:
    return math.isfinite(values.detach().sum().item())
