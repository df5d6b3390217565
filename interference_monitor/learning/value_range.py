"""The values that the rewards allow, which a bootstrap is clipped to so that it cannot run away."""

import torch
from torch import nn


class ValueRange(nn.Module):
    """From 0 to the least and the greatest R / (1 − d) of the transitions seen so far.

    R is a transition's reward, and d its discount, which is 0 at the end of an episode. If all
    values lie in this range, so does each target R + d·value. The true values therefore lie in it,
    and clipping leaves them a fixed point. It is a module so that a monitor can copy it with the
    rest of the target.

    >>> ValueRange().widen(torch.tensor([1.0, -5.0]), discounts=torch.tensor([0.75, 0.0]))
    [-5.0, 4.0]
    """

    ends: torch.Tensor

    def __init__(self, low: float = 0.0, high: float = 0.0) -> None:
        super().__init__()
        self.register_buffer("ends", torch.tensor([low, high]))

    def widen(self, rewards: torch.Tensor, discounts: torch.Tensor) -> list[float]:
        """Take in these transitions, and return the two ends."""
        # Without discounting, a reward of 0 sets no limit and any other an infinite one.
        limits = (rewards / (1 - discounts)).nan_to_num_(nan=0.0)
        before = self.ends.tolist()
        least, greatest = limits.aminmax()
        ends = [min(least.item(), before[0]), max(greatest.item(), before[1])]
        if ends != before:
            self.ends.copy_(torch.tensor(ends))
        return ends
