"""The loss that lets pre-training learn from observations without actions."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from interference_monitor.td import Inputs

_WIDTH = 256
_LARGEST_SIDE = 32


class Reconstruction(nn.Module):
    """Decodes the observation from the last hidden layer. Giving the mean for all scores 1."""

    def __init__(self, features: int, sample: Inputs, generator: np.random.Generator) -> None:
        super().__init__()
        self._scales = [_centre_and_spread(part) for part in _parts(sample)]
        size = sum(centre.numel() for centre, _ in self._scales)
        self.decoder = nn.Sequential(
            _linear(features, _WIDTH, generator), nn.ReLU(), _linear(_WIDTH, size, generator)
        )

    def forward(self, features: torch.Tensor, seen: Inputs) -> torch.Tensor:
        parts = zip(_parts(seen), self._scales, strict=True)
        targets = [((part - centre) / spread).flatten(1) for part, (centre, spread) in parts]
        return functional.mse_loss(self.decoder(features), torch.cat(targets, dim=1))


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
