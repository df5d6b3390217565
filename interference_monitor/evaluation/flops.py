"""The arithmetic of a pass, from which the budget estimates its time."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from interference_monitor.sampling.budget import Costs


def flops_of(function: Callable[..., Any], *args: Any) -> int:
    """Of matrix products, convolutions and tanh, which rivals them in a narrow network."""
    aten = torch.ops.aten
    ours: Any = dict.fromkeys((aten.tanh, aten.tanh_), _tanh_flops)
    ours |= dict.fromkeys((aten.mkldnn_rnn_layer, aten._cudnn_rnn), _recurrent_flops)
    with FlopCounterMode(display=False, custom_mapping=ours) as counter:
        function(*args)
    return int(counter.get_total_flops())


def _tanh_flops(shape: torch.Size, **_: Any) -> int:
    return Costs.TANH_FLOPS * shape.numel()


def _recurrent_flops(steps: torch.Size, first: Any, second: Any, *_: Any, **__: Any) -> int:
    """Torch counts nothing for a fused LSTM. cuDNN's takes its weights as one list."""
    weights = first if isinstance(first, list) else [first, second]
    return 2 * steps[:-1].numel() * sum(int(shape.numel()) for shape in weights)
