"""LayerNorm before each activation of a value network, which keeps TD learning from diverging."""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import nn

_MARK = "is_layer_normalised"
_NARROWEST = 8  # Normalising takes two degrees of freedom from a layer.


class Normalised(nn.Module):
    """`activation` after a LayerNorm that has no parameters.

    The weights keep their names, but not their meaning. The buffer makes `load_state_dict` tell
    them from those of a plain network.
    """

    def __init__(self, activation: nn.Module, width: int) -> None:
        super().__init__()
        self.activation, self.shape = activation, (width,)
        self.register_buffer(_MARK, torch.ones(()))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.activation(torch.layer_norm(inputs, self.shape))
        return outputs


def add_layer_norm(network: nn.Module) -> int:
    """Normalise each linear layer that an activation follows in a `Sequential`. Returns how many.

    >>> add_layer_norm(nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1)))
    1
    """
    places = [
        (layers, index, layer.out_features)
        for layers in network.modules()
        if isinstance(layers, nn.Sequential)
        for index, (layer, following) in enumerate(pairwise(layers), start=1)
        if isinstance(layer, nn.Linear)
        and layer.out_features >= _NARROWEST
        and type(following).__module__ == nn.ReLU.__module__
    ]
    for layers, index, width in places:
        device = layers[index - 1].get_parameter("weight").device
        layers[index] = Normalised(layers[index], width).to(device)
    return len(places)


def normalised_layers(names: Iterable[str]) -> set[str]:
    """The linear layers that LayerNorm follows, by the `names` in a state dict.

    >>> normalised_layers(["net.0.weight", "net.1.is_layer_normalised", "net.2.weight"])
    {'net.0'}
    """
    places = (name.rsplit(".", 2) for name in names if name.endswith(f".{_MARK}"))
    return {f"{layers}.{int(index) - 1}" for layers, index, _ in places}


def match_layer_norm(module: nn.Module, names: Iterable[str]) -> None:
    """Add LayerNorm to a plain `module`, so that it can load a state dict with these `names`."""
    for layer in normalised_layers(names):
        add_layer_norm(module.get_submodule(layer.rpartition(".")[0]))
