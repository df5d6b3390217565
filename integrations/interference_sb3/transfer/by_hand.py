"""Advice for a small Q-network without autograd, which would take longer than the arithmetic."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from stable_baselines3.dqn.policies import QNetwork
from torch.nn import functional

from interference_sb3.transfer.actors import q_gap
from interference_sb3.value_based.networks import QFunction


class HandLoss(NamedTuple):
    """As much of a tensor as a gate needs."""

    item: Callable[[], float]
    backward: Callable[[], None]


class HandAdvice:
    """Gives what `QActor.advice_loss` and `distillation_loss` do, for plain ReLU layers."""

    def __init__(self, policy: Any) -> None:
        network = getattr(policy, "q_net", None)
        self._policy = policy
        self._view = QFunction(network) if isinstance(network, QNetwork) else None

    @property
    def applies(self) -> bool:
        view = self._view
        return view is not None and view.by_hand is not None and view.is_of(self._policy.q_net)

    @torch.no_grad()
    def loss(self, inputs: torch.Tensor, advice: torch.Tensor) -> HandLoss:
        """`advice` holds an action or the teacher's logits for each row."""
        network: Any = self._view and self._view.by_hand
        forward = network.forward(inputs)
        values = network.outputs(forward)
        gap, rows = q_gap(values), len(values)
        wanted = (
            advice.softmax(1)
            if advice.ndim == 2
            else torch.zeros_like(values).scatter_(1, advice.long()[:, None], 1)
        )
        ours = values.div_(gap).log_softmax(1)
        loss = functional.kl_div(ours, wanted, reduction="sum").item() * gap / rows
        gradient = ours.exp_().sub_(wanted).div_(rows)

        def backward() -> None:
            with torch.no_grad():
                network.backward(forward, gradient)

        return HandLoss(lambda: loss, backward)
