"""SB3's Q-network as a trunk and a head, without the bookkeeping of each call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.dqn.policies import QNetwork
from torch import nn
from torch.nn import functional

from interference_monitor.learning import ReluNetwork
from interference_sb3.tiles import TileCodingExtractor

_MODE_FREE = (
    QNetwork,
    FlattenExtractor,
    TileCodingExtractor,
    nn.Sequential,
    nn.Flatten,
    nn.Linear,
    nn.ReLU,
    nn.Tanh,
)


class QFunction:
    """Shares the network's parameters. Anything customised or hooked is called as it is."""

    def __init__(self, network: QNetwork) -> None:
        self._network, self._live = network, getattr(network, "q_net", network)._modules
        self._children = list(self._live.values())
        self.head: nn.Linear | None = None
        self.plain: ReluNetwork | None = None
        self._layers: list[Callable[[Any], torch.Tensor]] = [network]
        self._last: Callable[[torch.Tensor], torch.Tensor] = nn.Identity()
        if type(network).forward is QNetwork.forward and _is_plain(network.q_net, nn.Sequential):
            *hidden, head = network.q_net
            if _is_plain(head, nn.Linear) and _is_plain(network, type(network)):
                self.head, self._last = head, _bare(head)  # type: ignore[assignment]
                self._layers = [_features(network), *map(_bare, hidden)]
                if self._layers[0] is torch.Tensor.float:
                    self.plain = _as_relu_network([*hidden, head])

    def is_of(self, network: QNetwork) -> bool:
        """False once the user has rebuilt the network or replaced one of its layers."""
        return network is self._network and list(self._live.values()) == self._children

    def trunk(self, inputs: Any) -> torch.Tensor:
        for layer in self._layers:
            inputs = layer(inputs)
        features: torch.Tensor = inputs
        return features

    def __call__(self, observations: Any) -> torch.Tensor:
        return self._last(self.trunk(observations))


def depends_on_mode(network: nn.Module) -> bool:
    """Whether training mode might make a difference, as it does with dropout or batch norm."""
    return any(type(module) not in _MODE_FREE for module in network.modules())


def initialise_he(network: QNetwork) -> None:
    """A custom extractor is left alone: it may hold pretrained weights."""
    is_stock = type(network.features_extractor) in (NatureCNN, CombinedExtractor)
    for module in (network if is_stock else network.q_net).modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
            if module.bias is not None:
                nn.init.zeros_(module.bias)


def _features(network: QNetwork) -> Callable[[Any], torch.Tensor]:
    space, extractor = network.observation_space, network.features_extractor
    is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
    if is_vector and _is_plain(extractor, FlattenExtractor) and type(network) is QNetwork:
        return torch.Tensor.float
    return partial(network.extract_features, features_extractor=extractor)


def _as_relu_network(layers: list[Any]) -> ReluNetwork | None:
    linear = layers[::2]
    is_simple = (
        all(_is_plain(layer, nn.Linear) and layer.bias is not None for layer in linear)
        and all(_is_plain(layer, nn.ReLU) for layer in layers[1::2])
        and not any(p._backward_hooks for layer in linear for p in layer.parameters())
    )
    return ReluNetwork(linear) if is_simple else None


def _bare(layer: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    if _is_plain(layer, nn.Linear):
        weight, bias = layer.weight, layer.bias
        return lambda inputs: functional.linear(inputs, weight, bias)
    return torch.relu if _is_plain(layer, nn.ReLU) else layer


def _is_plain(module: nn.Module, cls: type) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks
    return type(module) is cls and not any(hooks)
