"""On a small network, autograd and `Optimizer.step` take longer than the arithmetic they run."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from interference_monitor import products

_STATE = ("exp_avg", "exp_avg_sq", "step")
_ONE = torch.ones((), dtype=torch.float32, device="cpu")
_relu_backward = torch.ops.aten.threshold_backward.default
_tanh_backward = torch.ops.aten.tanh_backward.default
_layer_norm_backward = torch.ops.aten.native_layer_norm_backward.default
_LAYER_NORM_EPS = 1e-5


class Pass(NamedTuple):
    """What a forward pass through the trunk leaves for the backward one."""

    inputs: list[torch.Tensor]
    """Of each layer. The last are the head's."""
    norms: list[tuple[Any, ...]]
    """The input of each LayerNorm, its shape, its mean and its inverse deviation."""


class Perceptron:
    """Linear layers with biases and a ReLU or a tanh between each two, differentiated by hand.

    Call every method without gradients.

    :param normalised: whether each activation comes after a LayerNorm without parameters.
    """

    def __init__(self, layers: Sequence[nn.Linear], normalised: bool, tanh: bool) -> None:
        *self._trunk, self._head = [(layer.weight, layer.bias) for layer in layers]
        self._normalised, self._tanh = normalised, tanh

    @property
    def is_trainable(self) -> bool:
        return any(w.requires_grad or b.requires_grad for w, b in (self._head, *self._trunk))

    def forward(self, observations: torch.Tensor) -> Pass:
        values, norms = [observations.float()], []
        for weight, bias in self._trunk:
            hidden = raw = products.linear(values[-1], weight, bias)
            if self._normalised:
                shape = bias.shape
                hidden, *moments = torch.native_layer_norm(raw, shape, None, None, _LAYER_NORM_EPS)
                norms.append((raw, shape, *moments))
            values.append(hidden.tanh_() if self._tanh else hidden.relu_())
        return Pass(values, norms)

    def outputs(self, forward: Pass) -> torch.Tensor:
        return products.linear(forward.inputs[-1], *self._head)

    def backward(self, forward: Pass, gradient: torch.Tensor) -> None:
        """Add to each parameter's `grad`, given the gradient at the outputs."""
        _add_gradients(*self._head, forward.inputs[-1], gradient)
        self.backward_from_features(forward, products.input_gradient(gradient, self._head[0]))

    def backward_from_features(self, forward: Pass, gradient: torch.Tensor) -> None:
        """The same for the trunk's parameters, given the gradient at the head's input."""
        for index in reversed(range(len(self._trunk))):
            weight, bias = self._trunk[index]
            outputs = forward.inputs[index + 1]
            if self._tanh:
                gradient = _tanh_backward(gradient, outputs)
            else:
                gradient = _relu_backward(gradient, outputs, 0)
            if self._normalised:
                norm, only_inputs = forward.norms[index], (True, False, False)
                gradient = _layer_norm_backward(gradient, *norm, None, None, only_inputs)[0]
            _add_gradients(weight, bias, forward.inputs[index], gradient)
            if index:
                gradient = products.input_gradient(gradient, weight)


def _add_gradients(
    weight: torch.Tensor, bias: torch.Tensor, inputs: torch.Tensor, gradient: torch.Tensor
) -> None:
    if weight.requires_grad:
        _accumulate(weight, products.weight_gradient(gradient, inputs))
    if bias.requires_grad:
        _accumulate(bias, gradient.sum(dim=0))


def _accumulate(parameter: torch.Tensor, gradient: torch.Tensor) -> None:
    if (earlier := parameter.grad) is None:
        parameter.grad = gradient
    else:
        earlier.add_(gradient)


def clip_gradients(parameters: Iterable[nn.Parameter], max_norm: float) -> None:
    """`clip_grad_norm_`, without its sorting by device and type."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if gradients and max_norm < math.inf:
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if not norm.is_cpu or norm.item() > max_norm:
            torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))


def zero_grad(optimizer: torch.optim.Optimizer) -> None:
    """`optimizer.zero_grad()`, without the profiler's bookkeeping unless it is overridden."""
    if getattr(optimizer.zero_grad, "__func__", None) is not torch.optim.Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def step(optimizer: torch.optim.Optimizer) -> None:
    """`optimizer.step()`, straight to the kernel for a fused Adam that nobody has hooked."""
    groups = optimizer.param_groups
    moving = [[p for p in group["params"] if p.grad is not None] for group in groups]
    states = [list(map(optimizer.state.get, parameters)) for parameters in moving]
    if (
        type(optimizer) is torch.optim.Adam
        and all(map(_is_plain_and_fused, groups))
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not (_global_optimizer_pre_hooks or _global_optimizer_post_hooks)
        and "step" not in vars(optimizer)  # a scheduler wraps it
        and all(part and all(part) for part in states)
    ):
        with torch.no_grad():
            for arguments in zip(groups, moving, states, strict=True):
                _fused_adam(*arguments)
    else:
        optimizer.step()


def _is_plain_and_fused(group: dict[str, Any]) -> bool:
    return group["fused"] and not (group["amsgrad"] or group["weight_decay"] or group["maximize"])


def _fused_adam(group: dict[str, Any], parameters: list[Any], states: list[Any]) -> None:
    averages, squares, steps = ([state[name] for state in states] for name in _STATE)
    # On the CPU a Python number would be made a tensor anew for each parameter.
    torch._foreach_add_(steps, [_ONE] * len(steps) if steps[0].is_cpu else 1)
    torch._fused_adam_(
        parameters,
        [parameter.grad for parameter in parameters],
        averages,
        squares,
        [],
        steps,
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=0.0,
        eps=group["eps"],
        amsgrad=False,
        maximize=False,
    )
