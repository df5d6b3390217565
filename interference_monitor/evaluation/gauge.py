"""The one look that every update gets, measured or not."""

import math
from collections.abc import Callable
from typing import Any

import torch

from interference_monitor.evaluation.replica import Replica
from interference_monitor.evaluation.tracing import Structure

_WEIGHTS = 16


def head_reader(network: Replica, structure: Structure) -> Callable[[], list[Any]]:
    """Reads the head's live bias, or a few of its weights, until `param.data = ...` moves them."""
    live = network.live_tensors()
    head = min((live[n] for n in sorted(structure.heads) or structure.used), key=torch.numel)
    some = head.detach().flatten()[:: math.ceil(head.numel() / _WEIGHTS)]
    # Between two updates torch's code has left the caches, so Python's own is much quicker.
    return some.numpy().data.tolist if some.is_cpu and some.dtype is torch.float32 else some.tolist
