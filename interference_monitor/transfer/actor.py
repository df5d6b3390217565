"""What the transfer methods need of a network that chooses actions."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from interference_monitor.td import Inputs
from interference_monitor.transfer.layers import layers_of
from interference_monitor.transitions import map_observations


class Actor:
    """A module that gives one score for each action. An integration overrides what differs."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self.device = next(network.parameters()).device
        self._head: nn.Module | None = None

    def inputs(self, observations: Any) -> Inputs:
        """Rows as the environment gave them, made ready for `outputs`."""
        to_tensor = partial(torch.as_tensor, dtype=torch.float32, device=self.device)
        inputs: Inputs = map_observations(to_tensor, observations)
        return inputs

    def labels(self, actions: np.ndarray) -> torch.Tensor:
        if actions.size != len(actions) or (actions % 1).any():
            raise ValueError("Each action must be one whole number: the index of an output.")
        return torch.as_tensor(actions.reshape(-1), device=self.device)

    def outputs(self, inputs: Inputs) -> torch.Tensor:
        """What the last layer gives: logits or Q-values."""
        outputs: torch.Tensor = self.network(inputs)
        return outputs

    def imitation_loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(outputs, labels.long())

    def hits(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor | None:
        """Whether each greedy action is the label. None for continuous actions."""
        return outputs.argmax(dim=1) == labels

    def as_seen(self, inputs: Inputs) -> Inputs:
        """`inputs` after the preprocessing that `outputs` does, such as one-hot coding."""
        return inputs

    def head(self, inputs: Inputs) -> nn.Module:
        """The last layer that has weights."""
        if self._head is None:
            with evaluating(self.network):
                self._head = layers_of(self.network, partial(self.outputs, inputs))[-1].module
        return self._head

    def features_and_outputs(self, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
        """The features are what the head takes in."""
        seen: list[torch.Tensor] = []
        with self.head(inputs).register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            outputs = self.outputs(inputs)
        return seen[-1].flatten(1), outputs


def distillation_loss(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    """The KL divergence of the student's softmax from the teacher's, given their logits.

    >>> round(distillation_loss(torch.zeros(1, 2), torch.tensor([[50.0, 0.0]])).item(), 4)
    0.6931
    """
    ours, theirs = student.log_softmax(dim=1), teacher.detach().log_softmax(dim=1)
    return functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Evaluation mode inside, and afterwards each module's own mode again."""
    modes = [(module, module.training) for module in network.modules()]
    try:
        network.eval()
        yield
    finally:
        for module, mode in modes:
            module.training = mode
