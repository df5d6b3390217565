"""The paper's tile-coded inputs."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from interference_monitor import whole_number

_UNBOUNDED = 1e30  # Some environments write "no bound" as the largest float32.


class TileCodingExtractor(BaseFeaturesExtractor):
    """Codes each dimension apart, as one active bin in each of several shifted tilings.

    A tiling has `tiles + 1` bins, the extra one for its shift. Values outside the bounds count
    as the bound.

    :param low: one number, or one per dimension, in place of the space's. So is `high`.
    """

    low: torch.Tensor
    width: torch.Tensor
    shifts: torch.Tensor

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        tilings: int = 8,
        tiles: int = 4,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
    ) -> None:
        if not isinstance(observation_space, spaces.Box):
            raise ValueError(f"Tile coding needs a Box of observations, not {observation_space}.")
        tilings, tiles = whole_number("tilings", tilings, 1), whole_number("tiles", tiles, 1)
        lowest = _bounds("low", observation_space.low if low is None else low, observation_space)
        highest = _bounds(
            "high", observation_space.high if high is None else high, observation_space
        )
        if (lowest >= highest).any():
            raise ValueError(f"Tile coding needs `low` < `high`, but has {lowest} and {highest}.")
        super().__init__(observation_space, len(lowest) * tilings * (tiles + 1))
        self._tiles = tiles
        self.register_buffer("low", torch.tensor(lowest))
        self.register_buffer("width", torch.tensor((highest - lowest) / tiles))
        self.register_buffer("shifts", torch.arange(tilings) / tilings)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        positions = ((observations.flatten(1) - self.low) / self.width).clamp(0, self._tiles)
        bins = (positions[..., None] + self.shifts).long().flatten(1)
        bins += torch.arange(0, self.features_dim, self._tiles + 1, device=bins.device)
        return observations.new_zeros(len(bins), self.features_dim).scatter_(1, bins, 1)


def _bounds(name: str, values: ArrayLike, space: spaces.Box) -> np.ndarray:
    bounds = np.asarray(values, dtype=np.float64).reshape(-1)
    if bounds.size not in (1, space.low.size):
        raise ValueError(f"`{name}` needs 1 or {space.low.size} numbers, but has {bounds.size}.")
    bounds = np.broadcast_to(bounds, space.low.size)
    if unbounded := np.flatnonzero(~(np.abs(bounds) < _UNBOUNDED)).tolist():
        raise ValueError(
            f"Tile coding needs finite bounds, but `{name}` has none in dimensions {unbounded}. "
            "Pass `low` and `high` in `features_extractor_kwargs`."
        )
    return bounds.astype(np.float32)
