"""A network as a list of the layers that have weights, input side first."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from interference_monitor.evaluation.tracing import trace


@dataclass(eq=False)
class Layer:
    """A module that owns parameters, with the statistics of modules beside it that own none."""

    name: str
    module: nn.Module
    tensors: list[torch.Tensor]
    companions: list[nn.Module] = field(default_factory=list)

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [tensor for tensor in self.tensors if isinstance(tensor, nn.Parameter)]

    @property
    def form(self) -> str:
        """Layers of the same form do the same with the same weights."""
        shapes = ", ".join("×".join(map(str, tensor.shape)) or "1" for tensor in self.tensors)
        steps = [
            f"{name} {getattr(self.module, name)}"
            for name in ("stride", "padding", "dilation", "groups")
            if hasattr(self.module, name)
        ]
        return f"{type(self.module).__name__}({', '.join([shapes, *steps])})"


def keeps_statistics(module: nn.Module) -> bool:
    """Whether it keeps running averages of its inputs, as batch norm and CrossQ's renorm do."""
    return hasattr(module, "momentum") and next(module.buffers(recurse=False), None) is not None


def layers_of(network: nn.Module, forward: Callable[[], Any] | None = None) -> list[Layer]:
    """In the order in which `forward` uses them, or without it, in which they were registered."""
    owners = _owners(network)
    if forward is not None:
        owner_of = [owner for owner in owners for _ in owner.tensors]
        with torch.no_grad():
            used = trace(forward, [tensor for owner in owners for tensor in owner.tensors]).used
        owners = list(dict.fromkeys(owner_of[number] for number in used))
    return _with_companions(owners)


def layers_among(network: nn.Module, modules: Iterable[nn.Module]) -> list[Layer]:
    """Those of `modules`, in that order, under the names that they have in `network`."""
    owners = {owner.module: owner for owner in _owners(network)}
    return _with_companions([owners[part] for part in dict.fromkeys(modules) if part in owners])


def _owners(network: nn.Module) -> list[Layer]:
    """Every module that has parameters or buffers of its own."""
    owners = []
    for name, module in network.named_modules():
        if "parametrizations" in name.split("."):
            continue
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if (inner := dict(module.named_children()).get("parametrizations")) is not None:
            tensors += [*inner.parameters(), *inner.buffers()]
        if tensors:
            owners.append(Layer(name or type(module).__name__, module, tensors))
    return owners


def _with_companions(owners: list[Layer]) -> list[Layer]:
    """A module that has only buffers joins the layer before it."""
    layers = [owner for owner in owners if owner.parameters]
    previous = layers[0] if layers else None
    for owner in owners:
        if owner.parameters:
            previous = owner
        elif previous is not None:
            previous.tensors += owner.tensors
            previous.companions.append(owner.module)
    return layers
