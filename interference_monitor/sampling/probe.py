"""The weighted transitions on which updates are measured, and the means that they give."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from interference_monitor.sampling.regression import Regression
from interference_monitor.sampling.reservoir import Reservoir
from interference_monitor.transitions import Transitions

DEVIATIONS = 24


@dataclass(frozen=True)
class Probe:
    """Transitions, and what turns a value for each into a mean and its sampling error.

    The error comes as random deviations whose variance is that of the estimate. Deviations add up
    like the estimates do, so they carry the error into any weighted sum of updates.
    """

    transitions: Transitions
    matrix: torch.Tensor
    """A row for each transition: its weight, then its part in each deviation."""
    arrivals: np.ndarray
    """For each transition, how many came before it."""
    reservoir: Reservoir | None = None
    """Where it was drawn from. None for a fixed set."""
    regression: Regression | None = None

    @property
    def weights(self) -> np.ndarray:
        return self.matrix[:, 0].numpy()

    def future_of(self, known: np.ndarray) -> np.ndarray:
        """For updates that each knew `known` transitions, which of ours came after them."""
        future: np.ndarray = self.arrivals >= known[:, None]
        return future

    def means(self, values: torch.Tensor, known: np.ndarray) -> np.ndarray:
        """From (..., updates, transitions) to (..., updates, 1 + deviations), in float64.

        Each update uses only its own past, so waiting to measure adds no bias. Its `values` on
        later transitions are set to 0, and one with no past at all gets NaN.
        """
        future, regression = self.future_of(known), self.regression
        later: Any = ..., *np.nonzero(future)
        of_later = np.nan_to_num(values.numpy()[later], posinf=0, neginf=0)
        values.numpy()[later] = 0
        sums = values @ self.matrix
        masses = torch.from_numpy(~future).double() @ self.matrix
        mean = sums[..., :1] / masses[:, :1]
        # Around the mean, the noise in the sum of the weights cancels.
        means = (sums - mean * masses) / masses[:, :1]
        if regression:
            centred = values - mean
            centred.numpy()[later] += of_later
            means += regression.correction(centred, known, later)
        means[..., :1] += mean
        return means.numpy()


def whole_probe(transitions: Transitions) -> Probe:
    """Every transition with the same weight, and so no sampling error."""
    matrix = torch.zeros(len(transitions), 1 + DEVIATIONS, dtype=torch.float64)
    matrix[:, 0] = 1 / len(transitions)
    return Probe(transitions, matrix, np.full(len(transitions), -1))
