"""Advantage learning (Baird 1999; Bellemare et al. 2016), which makes the best action stand out.

Actions often differ in value by less than one update moves that value, so the greedy action keeps
changing. Wider gaps leave the best action and its value as they are, and make it harder to unseat.
"""

import torch

GAP_SHARE = 0.5
"""At the fixed point, gaps are 1 / (1 − this) times as wide."""


def gap_penalty(values: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
    """What to take off each TD target, from the frozen network's `values` at the same states.

    >>> gap_penalty(torch.tensor([[1.0, 3.0], [1.0, 3.0]]), torch.tensor([[0], [1]])).tolist()
    [[1.0], [0.0]]
    """
    return (values.amax(dim=1, keepdim=True) - values.gather(1, actions)).mul_(GAP_SHARE)
