"""From SB3's action distributions to what the actor's signals need."""

from collections.abc import Callable
from typing import Any

import torch
from gymnasium.spaces import Box
from torch.distributions import Bernoulli, Categorical, Normal

from interference_monitor import Randomness


def clipped(actions: torch.Tensor, space: Box) -> torch.Tensor:
    """As SB3 clips them, with their range mapped to [-1, 1]."""
    low, high = (actions.new_tensor(bound).flatten() for bound in (space.low, space.high))
    return (2 * (actions - low) / (high - low).clamp(min=1e-12) - 1).clamp(-1, 1)


def randomness_of(
    distribution: Any, scale: Callable[[torch.Tensor], torch.Tensor]
) -> Randomness | None:
    """None for a user's own kind. `scale` takes draws of a Gaussian to [-1, 1]."""
    inner = getattr(distribution, "distribution", None)
    if isinstance(inner, Normal):
        width = scale(inner.mean + inner.stddev) - scale(inner.mean - inner.stddev)
        return Randomness(inner.entropy().sum(dim=1), width.mean(dim=1) / 4)
    if isinstance(inner, Bernoulli):
        greedy = torch.maximum(inner.probs, 1 - inner.probs).prod(dim=1)
        return Randomness(inner.entropy().sum(dim=1), 1 - greedy)
    parts: list[Any] = inner if isinstance(inner, list) else [inner]
    if not all(isinstance(part, Categorical) for part in parts):
        return None
    greedy = torch.stack([part.probs.amax(dim=1) for part in parts]).prod(dim=0)
    return Randomness(torch.stack([part.entropy() for part in parts]).sum(dim=0), 1 - greedy)
