"""Partitions of a network's weights into the blocks that an update is attributed to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from interference_monitor.evaluation.replica import Replica
from interference_monitor.evaluation.tracing import Structure
from interference_monitor.settings import BlockSpec

REST = "other"


@dataclass(frozen=True)
class Blocks:
    """Block names, input side first, and the position in them of each tensor's block."""

    names: list[str]
    of_tensor: list[int]
    weights: list[int]
    """How many each block has."""


def partition(spec: BlockSpec, replica: Replica, structure: Structure) -> Blocks:
    """Split the tensors that the value depends on."""
    layers = {number: layer_of(replica.names[number]) for number in structure.used}
    if spec == "layers":
        labels = layers
    elif spec == "head":
        heads = {layers[number] for number in structure.heads}
        labels = {number: "head" if layer in heads else "trunk" for number, layer in layers.items()}
    else:
        assert isinstance(spec, Mapping)
        labels = _label_by_modules(spec, replica, layers)
    # A constant such as an input scale is no block: nothing could ever be blamed on it.
    trained = [n for n in structure.used if isinstance(replica.tensors[n], nn.Parameter)]
    names = list(dict.fromkeys(labels[number] for number in trained))
    if not names:
        raise ValueError("The network's output depends on none of its parameters.")
    if spec == "head":
        names.sort(reverse=True)
    positions = {name: position for position, name in enumerate(names)}
    label_of_layer = {layers[number]: labels[number] for number in trained}
    return Blocks(
        names,
        [
            positions.get(labels.get(number) or label_of_layer.get(layer_of(name), ""), 0)
            for number, name in enumerate(replica.names)
        ],
        [sum(replica.tensors[n].numel() for n in trained if labels[n] == name) for name in names],
    )


def layer_of(tensor_name: str) -> str:
    """The module that owns a tensor, seeing through `torch.nn.utils.parametrize`."""
    owner, reparametrised, _ = tensor_name.partition(".parametrizations.")
    return owner if reparametrised else tensor_name.rpartition(".")[0] or tensor_name


def _label_by_modules(
    spec: Mapping[str, str | Sequence[str]], replica: Replica, layers: dict[int, str]
) -> dict[int, str]:
    modules = dict(replica.module.named_modules(remove_duplicate=False))
    labels: dict[int, str] = {}
    for block, names in spec.items():
        for name in [names] if isinstance(names, str) else names:
            module = modules.get(name, nn.Module())
            owned = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
            members = [number for number in layers if id(replica.tensors[number]) in owned]
            if not any(isinstance(replica.tensors[number], nn.Parameter) for number in members):
                problem = "has no weights that the value uses" if name in modules else "is unknown"
                raise ValueError(
                    f"Module {name!r} of block {block!r} {problem}. Choose from "
                    f"{list(dict.fromkeys(layers.values()))}, or a module that holds some of them."
                )
            for number in members:
                if labels.setdefault(number, block) != block:
                    raise ValueError(
                        f"Layer {layers[number]!r} is in both {labels[number]!r} and {block!r}. "
                        "Blocks must not overlap."
                    )
    return {number: labels.get(number, REST) for number in layers}
