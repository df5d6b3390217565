"""Where in an image the last convolution finds evidence for an action."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from interference_monitor.transfer.actor import Actor, evaluating

type Form = Literal["standard", "positive_weights"]

_NORMS = (nn.BatchNorm2d, nn.GroupNorm, nn.InstanceNorm2d)


def grad_cam(
    network: nn.Module | Actor,
    inputs: Any,
    *,
    action: Any = None,
    form: Form = "standard",
    layer: nn.Module | None = None,
    size: tuple[int, ...] | None = None,
    normalise: bool = True,
) -> torch.Tensor:
    """A heat map for each row of `inputs`. The network and its gradients stay as they are.

    With feature maps A and weights α, the mean gradient of the action's score over each map,
    "standard" is ReLU(Σ αA) (Selvaraju et al., 2017) and "positive_weights" is Σ ReLU(α)A
    (de la Cruz, Du and Taylor, 2018).

    :param action: one for all rows, or one for each. By default the greedy one.
    :param layer: whose output is A. By default, and for a container, the last convolution after
        its activation.
    :param size: the height and width to stretch to, by default those of `inputs`.
    :param normalise: scale each map so that its largest value is 1.
    """
    if form not in get_args(Form.__value__):
        raise ValueError(f"`form` must be one of {get_args(Form.__value__)}, but is {form!r}.")
    actor = network if isinstance(network, Actor) else Actor(network)
    inputs = actor.inputs(inputs) if isinstance(inputs, np.ndarray) else inputs
    with torch.inference_mode(False), torch.enable_grad(), evaluating(actor.network):
        maps, gradients = _maps_and_gradients(
            lambda: actor.outputs(inputs), layer or actor.network, action
        )
    weights = gradients.mean(dim=(2, 3), keepdim=True)
    heat = ((weights if form == "standard" else weights.relu()) * maps.detach()).sum(1, True).relu()
    heat = functional.interpolate(heat, size or inputs.shape[-2:], mode="bilinear")[:, 0]
    if normalise:
        peaks = heat.amax(dim=(1, 2), keepdim=True)
        heat = heat / torch.where(peaks > 0, peaks, 1)
    return heat


def _maps_and_gradients(
    forward: Callable[[], torch.Tensor], layer: nn.Module, action: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    # A `detach` may be part of a formula, so it is ignored only where it cuts off the maps.
    for ignores_detach in (False, True):
        with _KeepGraph(ignores_detach):
            scores, maps = _tapped(forward, layer)
        chosen = scores.argmax(dim=1) if action is None else _checked(action, scores)
        score = scores.gather(1, chosen[:, None]).sum()
        if score.requires_grad:
            (gradients,) = torch.autograd.grad(score, maps, allow_unused=True)
            if gradients is not None:
                return maps, gradients
    raise ValueError(
        "No gradient leads from the action's score to the feature maps. Choose a `layer` that "
        "the score is computed from."
    )


class _KeepGraph(TorchFunctionMode):
    """Records all that follows from the maps, and nothing else, whatever mode a layer asks for.

    A frozen backbone often runs under `no_grad` or `inference_mode`.
    """

    def __init__(self, ignores_detach: bool) -> None:
        super().__init__()
        self._ignored = (torch.detach, torch.Tensor.detach) if ignores_detach else ()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        follows_maps = _follows_maps([*args, *kwargs.values()])
        if follows_maps and func in self._ignored:
            return args[0]
        with torch.inference_mode(False), torch.set_grad_enabled(follows_maps):
            return func(*args, **kwargs)


def _follows_maps(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_follows_maps, value))
    is_weight = isinstance(value, nn.Parameter)
    return isinstance(value, torch.Tensor) and value.requires_grad and not is_weight


def _tapped(
    forward: Callable[[], torch.Tensor], layer: nn.Module
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result of `forward`, and the feature maps as a leaf of its graph."""
    leaves = [module for module in layer.modules() if next(module.children(), None) is None]
    maps = passed_on = None

    def tap(module: nn.Module, args: Any, output: Any) -> Any:
        nonlocal maps, passed_on
        is_activation = type(module).__module__ == nn.ReLU.__module__
        follows = bool(args) and args[0] is passed_on and (is_activation or type(module) in _NORMS)
        if isinstance(output, torch.Tensor) and output.ndim == 4:  # noqa: SIM102
            if module is layer or isinstance(module, nn.Conv2d) or follows:
                maps = output.data.requires_grad_()  # `detach` may be ignored just now.
                passed_on = output = maps.clone()  # The next layer may work in place.
        return output

    with ExitStack() as hooks:
        for module in leaves:
            hooks.enter_context(module.register_forward_hook(tap))
        scores = forward()
    if maps is None:
        raise ValueError(
            f"Grad-CAM needs the feature maps of a convolution, and {type(layer).__name__} gives "
            'none. Use a network such as "CnnPolicy".'
        )
    return scores, maps


def _checked(action: Any, scores: torch.Tensor) -> torch.Tensor:
    rows, count = scores.shape
    chosen = torch.as_tensor(action, device=scores.device).reshape(-1)
    is_valid = ((chosen >= 0) & (chosen < count) & (chosen % 1 == 0)).all()
    if len(chosen) not in (1, rows) or not is_valid:
        raise ValueError(f"`action` must be 1 or {rows} numbers from 0 to {count - 1}: {action!r}.")
    return chosen.long().expand(rows)
