"""SB3's Q-network without the bookkeeping of each call, for as long as that skips nothing."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.dqn.policies import QNetwork
from torch import nn
from torch.nn import functional

from interference_monitor.learning import Normalised, Perceptron
from interference_sb3.tiles import TileCodingExtractor

_MODE_FREE = {
    QNetwork,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
    Normalised,
    TileCodingExtractor,
    nn.Conv2d,
    nn.Flatten,
    nn.Linear,
    nn.ModuleDict,
    nn.ReLU,
    nn.Sequential,
    nn.Sigmoid,
    nn.Tanh,
}
# Torch has no public way to ask whether a module or a tensor has hooks.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
_GRADIENT_HOOKS = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")
_COMPILED = "_compiled_call_impl"
_FORWARDS = "forward", "forward_actor", "extract_features"
_OWN_METHODS = {*_FORWARDS, "train", "set_training_mode", _COMPILED}


class View:
    """Whether a network's layers may be run without calling it. Ask `is_of` before each use."""

    def __init__(self, network: nn.Module) -> None:
        self.module: nn.Module = network
        self.parameters = list(network.parameters())
        modules = list(network.modules())
        self._hooks = [getattr(m, name) for m in modules for name in _HOOKS] + _GLOBAL_HOOKS
        self._attributes = [vars(module) for module in modules]
        self._live = [d.values() for m in modules for d in (m._modules, m._parameters)]
        self._members = list(chain(*self._live))
        self._sized = self._attributes + self._live
        self._device_type = self.parameters[0].device.type
        self._sizes, self._was_hooked = list(map(len, self._sized)), self._is_hooked()

        is_patched = any(_OWN_METHODS & names.keys() for names in self._attributes)
        self.is_untouched = not (is_patched or self._was_hooked)
        """Whether nothing in it is hooked, patched or compiled."""

    def is_of(self, network: nn.Module) -> bool:
        """False once a layer, a parameter, a method or a hook has come or gone."""
        return (
            network is self.module
            and self._is_hooked() == self._was_hooked
            and list(map(len, self._sized)) == self._sizes
            and all(map(is_, chain(*self._live), self._members))
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must be a view of the copied network."""
        return type(self), (self.module,)

    def _is_hooked(self) -> bool:
        on_gradient, after_accumulation = _GRADIENT_HOOKS
        return (
            any(self._hooks)
            or any(map(on_gradient, self.parameters))
            or any(map(after_accumulation, self.parameters))
            or torch.is_anomaly_enabled()
            or torch.is_autocast_enabled(self._device_type)
        )


class QFunction(View):
    """A Q-network's shortcuts. One that is not untouched is called whole, as SB3 calls it."""

    def __init__(self, network: QNetwork) -> None:
        super().__init__(network)
        is_mode_free = all(type(module) in _MODE_FREE for module in network.modules())
        self.ignores_mode = self.is_untouched and is_mode_free
        self.head = _head(network)
        self.trunk: Callable[[Any], torch.Tensor] | None = None
        self.by_hand: Perceptron | None = None
        if self.is_untouched and self.head is not None and _is_plain_linear(self.head):
            features, layers = _features(network), list(network.q_net)
            self.trunk = partial(_in_turn, [features, *map(_bare, layers[:-1])])
            self._last = _bare(self.head)
            if features is torch.Tensor.float:
                self.by_hand = as_perceptron(layers)

    def __call__(self, observations: Any) -> torch.Tensor:
        if self.by_hand is not None and not torch.is_grad_enabled():
            return self.by_hand.outputs(self.by_hand.forward(observations))
        if self.trunk is not None:
            return self._last(self.trunk(observations))
        values: torch.Tensor = self.module(observations)
        return values


def is_settled_in(module: nn.Module, training: bool) -> bool:
    """Whether `module.train(training)` would do nothing. Asking takes a tenth of the time."""
    pending: list[Any] = [module]
    for each in pending:
        if type(each) not in _MODE_FREE or each.training != training:
            return False
        pending += each._modules.values()
    return True


def initialise_he(network: QNetwork) -> None:
    """A custom extractor is left alone: it may hold pretrained weights."""
    is_stock = type(network.features_extractor) in (NatureCNN, CombinedExtractor)
    for module in (network if is_stock else network.q_net).modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
            if module.bias is not None:
                nn.init.zeros_(module.bias)


def _head(network: QNetwork) -> nn.Linear | None:
    """The last layer, if SB3's `forward` leads through it and a hook on it would be called."""
    if type(network).forward is not QNetwork.forward or type(network.q_net) is not nn.Sequential:
        return None
    is_compiled = _COMPILED in vars(network) or _COMPILED in vars(network.q_net)
    last = network.q_net[-1]
    return last if isinstance(last, nn.Linear) and not is_compiled else None


def _features(network: QNetwork) -> Callable[[Any], torch.Tensor]:
    extractor = network.features_extractor
    if type(network) is QNetwork and only_casts(network.observation_space, extractor):
        return torch.Tensor.float
    return partial(network.extract_features, features_extractor=extractor)


def only_casts(space: spaces.Space[Any], extractor: nn.Module) -> bool:
    """Whether the features are the observations as floats."""
    is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
    return (
        is_vector and type(extractor) is FlattenExtractor and type(extractor.flatten) is nn.Flatten
    )


def as_perceptron(layers: list[Any]) -> Perceptron | None:
    """None unless they are one."""
    linear, between = layers[::2], layers[1::2]
    normalised = all(type(layer) is Normalised for layer in between)
    kinds = {type(layer.activation if normalised else layer) for layer in between}
    is_simple = (
        len(linear) > len(between)
        and all(map(_is_plain_linear, linear))
        and kinds in (set(), {nn.ReLU}, {nn.Tanh})
        # A tied parameter's gradient is a sum over its uses.
        and len({p for layer in linear for p in layer.parameters()}) == 2 * len(linear)
    )
    return Perceptron(linear, normalised, tanh=nn.Tanh in kinds) if is_simple else None


def _is_plain_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and type(layer.weight) is type(layer.bias) is nn.Parameter


def _bare(layer: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    if _is_plain_linear(layer):
        weight, bias = layer.weight, layer.bias
        return lambda inputs: functional.linear(inputs, weight, bias)
    if type(layer) is Normalised:
        activation, shape = _bare(layer.activation), layer.shape
        return lambda inputs: activation(torch.layer_norm(inputs, shape))
    return torch.relu if type(layer) is nn.ReLU else layer


def _in_turn(layers: list[Callable[[Any], torch.Tensor]], inputs: Any) -> torch.Tensor:
    for layer in layers:
        inputs = layer(inputs)
    outputs: torch.Tensor = inputs
    return outputs
