"""The one look that every update gets, measured or not."""

import math

import torch

from interference_monitor.evaluation.replica import Replica
from interference_monitor.evaluation.tracing import Structure

_WEIGHTS = 64


class StepGauge:
    """Tells how far a few weights of the head have moved.

    It only sets chances, so a poor reading costs precision and never biases a result.
    """

    def __init__(self, network: Replica, structure: Structure) -> None:
        self._network = network
        heads = sorted(structure.heads) or structure.used
        self._number = max(heads, key=lambda number: network.tensors[number].numel())
        self.follow()
        self._last = self._read()

    def follow(self) -> None:
        """Find the weights anew, since `param.data = ...` moves them."""
        weights: torch.Tensor = self._network.live_tensors()[self._number].detach().flatten()
        self._read = weights[:: math.ceil(len(weights) / _WEIGHTS)].tolist

    def step(self) -> float:
        """The distance since the last call."""
        last, self._last = self._last, self._read()
        return math.dist(last, self._last)
