"""The formulas of "Measuring and Mitigating Interference in Reinforcement Learning", parts 3, 5."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:  # Reading a record does not wait for torch.
    import torch

TAIL_ONE_IN = 10


def accuracy_change(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """The rise in the square of each TD error, in float64.

    The factored form keeps the sign right when the change is tiny beside the error.

    >>> import torch
    >>> accuracy_change(torch.tensor([2.0, 2.0]), torch.tensor([3.0, 1.0]))
    tensor([ 5., -3.], dtype=torch.float64)
    """
    before, after = before.double(), after.double()
    return (after + before).mul_(after - before)


def pointwise_interference(changes: ArrayLike) -> np.ndarray:
    """Each accuracy change clipped at zero. NaN stays NaN.

    >>> pointwise_interference([5.0, -3.0])
    array([5., 0.])
    """
    return np.maximum(np.asarray(changes, dtype=np.float64), 0.0)


def update_interference(changes: ArrayLike) -> float:
    """The mean accuracy change of one update over transitions, clipped at zero.

    >>> update_interference([5.0, -3.0]), update_interference([1.0, -3.0])
    (1.0, 0.0)
    """
    return float(pointwise_interference(np.mean(np.asarray(changes, dtype=np.float64))))


def tail_mean(values: ArrayLike) -> float:
    """The mean of the largest ⌈n/10⌉ values; NaN if there are none or one of them is NaN.

    Over an iteration's updates this is iteration interference, and over those, interference
    across iterations. The paper's E[X | X ≥ 90th percentile] would turn into the plain mean
    once more than 90% of the values are zero.

    >>> tail_mean([0.0] * 18 + [2.0, 4.0])
    3.0
    """
    ordered = np.sort(np.asarray(values, dtype=np.float64))  # NaN sorts last, into the tail
    size = math.ceil(len(ordered) / TAIL_ONE_IN)
    return float(ordered[-size:].mean()) if size else math.nan


def iteration_forgetting(performances: ArrayLike) -> np.ndarray:
    """The best earlier performance minus each one. The first has nothing to forget, so NaN.

    >>> iteration_forgetting([10.0, 50.0, 20.0, 45.0])
    array([ nan, -40.,  30.,   5.])
    """
    values = np.asarray(performances, dtype=np.float64)
    forgetting: np.ndarray = np.fmax.accumulate(np.append(math.nan, values))[:-1] - values
    return forgetting


def block_percentages(changes: Mapping[str, ArrayLike]) -> dict[str, float]:
    """Each block's clipped accuracy changes as a percentage of all blocks'; empty if none harmed.

    >>> block_percentages({"trunk": [3.0, -9.0], "head": [0.5, 0.5]})
    {'trunk': 75.0, 'head': 25.0}
    """
    harm = {block: float(pointwise_interference(part).sum()) for block, part in changes.items()}
    total = sum(harm.values())
    return {block: 100 * part / total for block, part in harm.items()} if total > 0 else {}
