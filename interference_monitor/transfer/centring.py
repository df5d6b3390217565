"""Mean-only batch norm for the time of training, which is then folded into the biases.

In a game such as Pong nearly all of each frame is constant. That part swamps the gradient, and a
plain optimizer stays for thousands of steps at predicting the commonest action.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from interference_monitor.td import Inputs

_MOSTLY_CONSTANT = 10


def is_mostly_constant(sample: Inputs) -> bool:
    parts = sample.values() if isinstance(sample, dict) else [sample]
    moments = (torch.var_mean(part.float(), dim=0, correction=0) for part in parts)
    return any(mean.square().sum() > _MOSTLY_CONSTANT * var.sum() > 0 for var, mean in moments)


@contextmanager
def centred(network: nn.Module, sample_pass: Callable[[], object]) -> Iterator[None]:
    """Inside, layers give Wx − mean(Wx) + b. Entering and leaving keep the sample's outputs."""
    with torch.no_grad(), _hooked(network, bias_gains=1):
        sample_pass()
    with _hooked(network, bias_gains=0):
        yield
    with torch.no_grad(), _hooked(network, bias_gains=-1):
        sample_pass()


def _hooked(network: nn.Module, bias_gains: int) -> ExitStack:
    hooks = ExitStack()
    for layer in network.modules():
        bias = layer.bias if isinstance(layer, nn.Linear | nn.Conv2d) else None
        if bias is not None and bias.requires_grad:
            hooks.enter_context(layer.register_forward_hook(partial(_centre, bias_gains)))
    return hooks


def _centre(bias_gains: int, layer: Any, _: Any, output: torch.Tensor) -> torch.Tensor:
    is_image = isinstance(layer, nn.Conv2d)
    mean = output.mean(dim=(0, 2, 3) if is_image else tuple(range(output.ndim - 1))) - layer.bias
    if bias_gains:
        layer.bias.add_(mean, alpha=bias_gains)
    return output if bias_gains == 1 else output - (mean[:, None, None] if is_image else mean)
