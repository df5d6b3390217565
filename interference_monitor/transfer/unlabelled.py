"""The losses that let pre-training learn from observations without actions."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from interference_monitor.td import Inputs
from interference_monitor.transfer.actor import Actor
from interference_monitor.transfer.rows import PASS_ROWS, count_rows, take_rows
from interference_monitor.transitions import Transitions

TEMPERATURE = 0.2
_WIDTH = 256
_LARGEST_SIDE = 32
_PASSES_FOR_THE_ORDER = 8


class UnlabelledLoss(nn.Module):
    """Is called with the features and inputs of a labelled batch, followed by what `draw` gave."""

    def draw(self, count: int) -> list[Any]:
        """Batches of `count` observations each."""
        raise NotImplementedError


class Succession(UnlabelledLoss):
    """Picks each observation's successor out of a batch, by the last hidden layer of both.

    What lasts from step to step helps with that, and noise does not. This is the InfoNCE loss of
    van den Oord et al., "Representation Learning with Contrastive Predictive Coding" (2018).
    """

    def __init__(self, width: int, pairs: tuple[Any, Any], generator: np.random.Generator) -> None:
        super().__init__()
        self._pairs, self._generator = pairs, generator
        self.predictor = _linear(width, width, generator)

    def draw(self, count: int) -> list[Any]:
        rows = self._generator.integers(count_rows(self._pairs[0]), size=count)
        return [take_rows(observations, rows) for observations in self._pairs]

    def forward(self, features: torch.Tensor, _inputs: Inputs) -> torch.Tensor:
        _, before, after = features.chunk(3)
        likeness = functional.normalize(self.predictor(before)) @ functional.normalize(after).T
        own = torch.arange(len(before), device=features.device)
        return functional.cross_entropy(likeness / TEMPERATURE, own)


class Reconstruction(UnlabelledLoss):
    """Decodes the observation from the last hidden layer. Always giving the mean costs `weight`."""

    def __init__(
        self, actor: Actor, observations: Any, weight: float, generator: np.random.Generator
    ) -> None:
        super().__init__()
        self._actor, self._observations = actor, observations
        self._weight, self._generator = weight, generator
        sample = actor.inputs(self.draw(PASS_ROWS)[0])
        self._scales = [_centre_and_spread(part) for part in _parts(actor.as_seen(sample))]
        size = sum(centre.numel() for centre, _ in self._scales)
        first = _linear(_width(actor, observations), _WIDTH, generator)
        self.decoder = nn.Sequential(first, nn.ReLU(), _linear(_WIDTH, size, generator))

    def draw(self, count: int) -> list[Any]:
        rows = self._generator.integers(count_rows(self._observations), size=count)
        return [take_rows(self._observations, rows)]

    def forward(self, features: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        parts = zip(_parts(self._actor.as_seen(inputs)), self._scales, strict=True)
        targets = [((part - centre) / spread).flatten(1) for part, (centre, spread) in parts]
        return self._weight * functional.mse_loss(self.decoder(features), torch.cat(targets, dim=1))


def unlabelled_loss(
    actor: Actor, rows: Any, reconstruction_weight: float | None, generator: np.random.Generator
) -> UnlabelledLoss | None:
    """`rows` are `Transitions` or observations. None if those are in no order to learn from."""
    observations = rows.observations if isinstance(rows, Transitions) else rows
    if not count_rows(observations):
        raise ValueError("`unlabelled` has no rows.")
    if reconstruction_weight is not None:
        if not 0 <= reconstruction_weight < np.inf:
            raise ValueError(
                f"`reconstruction_weight` is {reconstruction_weight!r}. Give 0 or more."
            )
        return Reconstruction(actor, observations, reconstruction_weight, generator).to(
            actor.device
        )
    if isinstance(rows, Transitions):
        pairs = observations, rows.next_observations
    else:
        pairs = take_rows(rows, slice(-1)), take_rows(rows, slice(1, None))
        if not _are_alike(actor, pairs, generator):
            warnings.warn(
                "`unlabelled` is not used, since neighbouring rows are no more alike than any two. "
                "Give one environment's observations in the order of time, or `Transitions`.",
                stacklevel=1,
            )
            return None
    return Succession(_width(actor, observations), pairs, generator).to(actor.device)


def _are_alike(actor: Actor, pairs: tuple[Any, Any], generator: np.random.Generator) -> bool:
    """Whether more rows than by chance are nearer to their partner than to another's."""
    order = generator.permutation(count_rows(pairs[0]))[: _PASSES_FOR_THE_ORDER * PASS_ROWS]
    votes: list[float] = []
    for start in range(0, len(order), PASS_ROWS):
        rows = order[start : start + PASS_ROWS]
        before, after = (_flat(actor.as_seen(actor.inputs(take_rows(p, rows)))) for p in pairs)
        near, far = ((before - other).square().sum(dim=1) for other in (after, after.roll(1, 0)))
        votes += (far - near).sign().tolist()
    return bool(sum(votes) > 2 * np.sqrt(np.count_nonzero(votes)))


def _flat(inputs: Inputs) -> torch.Tensor:
    parts = inputs.values() if isinstance(inputs, dict) else [inputs]
    return torch.cat([part.float().reshape(len(part), -1) for part in parts], dim=1)


@torch.no_grad()
def _width(actor: Actor, observations: Any) -> int:
    return actor.features_and_outputs(actor.inputs(take_rows(observations, slice(2))))[0].shape[1]


def _linear(inputs: int, outputs: int, generator: np.random.Generator) -> nn.Module:
    """Initialised as torch does it, but without drawing from torch's generator."""
    layer: nn.Module = nn.utils.skip_init(nn.Linear, inputs, outputs)
    for parameter in layer.parameters():
        parameter.data.copy_(torch.tensor(generator.uniform(-1, 1, parameter.shape) / inputs**0.5))
    return layer


def _parts(inputs: Inputs) -> list[torch.Tensor]:
    parts = [part.float() for part in (inputs.values() if isinstance(inputs, dict) else [inputs])]
    return [_shrunk(part) if part.ndim == 4 else part.reshape(len(part), -1) for part in parts]


def _shrunk(images: torch.Tensor) -> torch.Tensor:
    steps = [-(-side // _LARGEST_SIDE) for side in images.shape[2:]]
    return images if steps == [1, 1] else functional.avg_pool2d(images, steps, ceil_mode=True)


def _centre_and_spread(part: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Pixels share one spread, so that those that rarely change do not outweigh the rest."""
    variance, centre = torch.var_mean(part, dim=0, correction=0)
    spread = (variance.mean() if part.ndim == 4 else variance).sqrt()
    return centre, torch.where(spread > 1e-6, spread, 1.0)
