"""Rows of observations, which may be arrays or dicts of them."""

from typing import Any

import numpy as np
import torch

from interference_monitor.transitions import map_observations

PASS_ROWS = 256
"""The most that are read at once, so that images need not fit in memory."""


def count_rows(observations: Any) -> int:
    parts = observations.values() if isinstance(observations, dict) else [observations]
    lengths = {len(part) for part in parts}
    if len(lengths) != 1:
        raise ValueError(f"The parts of the observations differ in length: {sorted(lengths)}.")
    return lengths.pop()


def take_rows(observations: Any, rows: np.ndarray | slice) -> Any:
    return map_observations(lambda part: part[rows], observations)


def joined(*inputs: Any) -> Any:
    return map_observations(lambda *parts: torch.cat(parts), *inputs)
