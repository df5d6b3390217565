"""On a small network, autograd and `Optimizer.step` take longer than the arithmetic they run."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_STATE = ("exp_avg", "exp_avg_sq", "step")
_ONE = torch.ones((), dtype=torch.float32, device="cpu")
_relu_backward = torch.ops.aten.threshold_backward.default


class ReluNetwork:
    """Linear layers with biases and a ReLU between each two, differentiated by hand."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self._layers = [(layer.weight, layer.bias) for layer in layers]

    def forward(self, inputs: torch.Tensor) -> list[torch.Tensor]:
        """The input of each layer, then the output. Call both passes without gradients."""
        values = [inputs]
        for weight, bias in self._layers[:-1]:
            values.append(functional.linear(values[-1], weight, bias).relu_())
        return [*values, functional.linear(values[-1], *self._layers[-1])]

    def backward(self, values: list[torch.Tensor], gradient: torch.Tensor) -> None:
        """Set each parameter's `grad`, given the gradient at the output."""
        for index in reversed(range(len(self._layers))):
            weight, bias = self._layers[index]
            weight.grad = gradient.T.mm(values[index]) if weight.requires_grad else None
            bias.grad = gradient.sum(dim=0) if bias.requires_grad else None
            if index:
                gradient = _relu_backward(gradient.mm(weight), values[index], 0)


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
    group = optimizer.param_groups[0]
    parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
    states = list(map(optimizer.state.get, parameters))
    if not (
        type(optimizer) is torch.optim.Adam
        and group["fused"]
        and len(optimizer.param_groups) == 1
        and not (group["amsgrad"] or group["weight_decay"] or group["maximize"])
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not (_global_optimizer_pre_hooks or _global_optimizer_post_hooks)
        and "step" not in vars(optimizer)  # a scheduler wraps it
        and states
        and all(states)
    ):
        optimizer.step()
        return
    averages, squares, steps = ([state[name] for state in states if state] for name in _STATE)
    with torch.no_grad():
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
