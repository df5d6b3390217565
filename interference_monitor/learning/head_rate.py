"""A learning rate for a value network's last layer that suits the size of the values.

Adam moves each weight by about the rate, whatever the units of the reward. A head that must
output hundreds is then too slow, so the layers below it grow and saturate in its place, and
behind LayerNorm not even they can.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

_WIDTH = "head_width"


@dataclass(frozen=True)
class HeadRate:
    """Lets one step move a value by the same share of its size, in any units and at any width."""

    reach: float = 64.0
    """That share, over the learning rate, if all of the head's inputs were 1."""
    limit: float = math.inf
    """A higher learning rate makes the head no faster than this one does."""

    def __call__(self, rate: float, size: float, width: int) -> float:
        """For a head with `width` inputs and values of root mean square `size`; at least `rate`.

        >>> rule = HeadRate(limit=1e-3)
        >>> rule(1e-4, 100.0, 64), rule(1e-2, 100.0, 64), rule(1e-4, 0.5, 64)
        (0.01, 0.1, 0.0001)
        """
        return max(rate, min(rate, self.limit) * size * self.reach / width)

    def apply(self, optimizer: torch.optim.Optimizer, size: float) -> None:
        """Raise the rate of each group that `heads_apart` made."""
        if isinstance(optimizer, torch.optim.SGD):  # Its steps grow with the errors by themselves.
            return
        for group in optimizer.param_groups:
            if _WIDTH in group:
                group["lr"] = self(group["lr"], size, group[_WIDTH])


@contextmanager
def heads_apart(optimizer: torch.optim.Optimizer, heads: Sequence[nn.Linear]) -> Iterator[None]:
    """Inside, the heads have a parameter group of their own, for `HeadRate.apply`.

    Outside, the optimizer is as its owner built it, so its state is saved and loaded as usual.
    """
    ids = {id(parameter) for head in heads for parameter in (head.weight, head.bias)}
    groups = [(group, group["params"]) for group in optimizer.param_groups]
    for group, members in groups:
        if apart := [parameter for parameter in members if id(parameter) in ids]:
            group["params"] = [parameter for parameter in members if id(parameter) not in ids]
            width = max(head.in_features for head in heads)
            optimizer.param_groups.append(group | {"params": apart, _WIDTH: width})
    try:
        yield
    finally:
        del optimizer.param_groups[len(groups) :]
        for group, members in groups:
            group["params"] = members
