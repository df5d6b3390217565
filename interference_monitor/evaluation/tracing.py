"""What one traced forward pass tells about a network: its layers' order, heads and dense end."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import Parameter, functional

from interference_monitor.interception import Function, Intercept, Stop, tensors_in
from interference_monitor.td import Outputs

# A fresh layer output may be overwritten, which saves a pass over memory.
_IN_PLACE: dict[Any, Callable[[torch.Tensor], torch.Tensor]] = {
    functional.relu: torch.relu_,
    torch.relu: torch.relu_,
    torch.Tensor.relu: torch.relu_,
    torch.tanh: torch.tanh_,
    torch.Tensor.tanh: torch.tanh_,
}
ACTIVATIONS = {
    *_IN_PLACE,
    functional.elu,
    functional.gelu,
    functional.leaky_relu,
    functional.mish,
    functional.selu,
    functional.silu,
    torch.sigmoid,
}


@dataclass(frozen=True, eq=False)
class DenseLayer:
    """A linear layer, by the numbers of its tensors, and the activations that follow it."""

    weight: int
    bias: int | None
    activations: tuple[Callable[[torch.Tensor], torch.Tensor], ...]


@dataclass(frozen=True)
class Structure:
    """Tensors are named by their position in the list given to `trace`."""

    used: list[int]
    """The tensors that the outputs depend on, in the order of first use."""
    heads: set[int]
    """The parameters with no other parameter between them and an output."""
    towers: list[list[DenseLayer]]
    """For each output, the plain dense layers that make it from shared features. May be empty."""
    output_shape: tuple[int, ...]
    """The shape of one row of each tower's output."""


@dataclass(frozen=True, eq=False)
class _Call:
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[torch.Tensor]
    sources: list[_Call | None]


def trace(forward: Callable[[], Outputs], tensors: list[torch.Tensor]) -> Structure:
    """Run `forward` once and see how it uses `tensors`."""
    calls: list[_Call] = []
    made_by: dict[int, _Call] = {}
    alive: list[torch.Tensor] = []  # so that no id is used twice

    def record(func: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if made := list(tensors_in(args[0] if func is torch.Tensor.__setitem__ else result)):
            inputs = list(tensors_in((args, tuple(kwargs.values()))))
            calls.append(_Call(func, args, kwargs, inputs, [made_by.get(id(t)) for t in inputs]))
            made_by.update(dict.fromkeys(map(id, made), calls[-1]))
            alive.extend(made)
        return result

    with Intercept(record):
        outputs = list(tensors_in(forward()))
    if not outputs:
        raise ValueError("The network must return a tensor or a tuple of tensors.")
    numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
    ends = [made_by[id(output)] for output in outputs]
    upstream = _upstream(ends, stop_at=lambda _: False)
    used = [
        numbers[id(tensor)]
        for call in calls
        if call in upstream
        for tensor in call.inputs
        if id(tensor) in numbers
    ]
    towers = _towers(ends, calls, numbers)
    return Structure(
        list(dict.fromkeys(used)), _heads(ends, numbers), towers, tuple(outputs[0].shape[1:])
    )


def input_of_layer(forward: Callable[[], Outputs], weight: torch.Tensor) -> torch.Tensor:
    """Run `forward` only as far as the linear layer with `weight`, and return its input."""

    def stop_there(func: Function, /, *args: Any, **kwargs: Any) -> Any:
        if func is functional.linear and len(args) > 1 and args[1] is weight:
            raise Stop(args[0])
        return func(*args, **kwargs)

    try:
        with Intercept(stop_there):
            forward()
    except Stop as stop:
        features: torch.Tensor = stop.args[0]
        return features
    raise RuntimeError("The network skipped a layer that it used when training started.")


def _upstream(ends: list[_Call], stop_at: Callable[[_Call], bool]) -> set[_Call]:
    found, waiting = set(), list(ends)
    while waiting:
        call = waiting.pop()
        if call not in found:
            found.add(call)
            if not stop_at(call):
                waiting += [source for source in call.sources if source is not None]
    return found


def _heads(ends: list[_Call], numbers: dict[int, int]) -> set[int]:
    def parameters(call: _Call) -> list[int]:
        return [
            numbers[id(t)] for t in call.inputs if isinstance(t, Parameter) and id(t) in numbers
        ]

    last = _upstream(ends, stop_at=lambda call: bool(parameters(call)))
    return {number for call in last for number in parameters(call)}


def _towers(
    ends: list[_Call], calls: list[_Call], numbers: dict[int, int]
) -> list[list[DenseLayer]]:
    readers = Counter(source for call in calls for source in call.sources)
    uses = Counter(id(tensor) for call in calls for tensor in call.inputs)

    def is_dense(call: _Call) -> bool:
        return (
            call.func is functional.linear
            and not call.kwargs
            and call.inputs[0].ndim == 2
            and all(id(tensor) in numbers and uses[id(tensor)] == 1 for tensor in call.inputs[1:])
        )

    towers, features = [], set()
    for end in ends:
        tower: list[DenseLayer] = []
        activations: list[Callable[[torch.Tensor], torch.Tensor]] = []
        call: _Call | None = end
        if end.func in (torch.Tensor.view, torch.Tensor.reshape):
            call = end.sources[0]
        start = None
        while call is not None and readers[call] == (0 if call is end else 1):
            if call.func in ACTIVATIONS and call.args:
                activations.insert(0, _activation(call))
            elif _is_plain_layer_norm(call):
                activations.insert(0, partial(_normalise_units, eps=call.kwargs["eps"]))
            elif is_dense(call):
                weight, *bias = (numbers[id(tensor)] for tensor in call.inputs[1:])
                tower.insert(0, DenseLayer(weight, bias[0] if bias else None, tuple(activations)))
                activations, start = [], (id(call.inputs[0]), call.sources[0])
            else:
                break
            call = call.sources[0]
        towers.append(tower)
        features.add(start)
    return towers if len(features) == 1 and all(towers) else []


def _is_plain_layer_norm(call: _Call) -> bool:
    """One with no weights, over the units of a dense layer."""
    has_one_input = [tensor.ndim for tensor in call.inputs] == [2]
    return call.func is functional.layer_norm and has_one_input and len(call.args[1]) == 1


def _normalise_units(hidden: torch.Tensor, eps: float) -> torch.Tensor:
    """Towers keep their units on axis 1."""
    hidden -= hidden.mean(dim=1, keepdim=True)
    return hidden.mul_(hidden.square().mean(dim=1, keepdim=True).add_(eps).rsqrt_())


def _activation(call: _Call) -> Callable[[torch.Tensor], torch.Tensor]:
    func, args, kwargs = call.func, call.args[1:], call.kwargs
    return _IN_PLACE.get(func) or (lambda hidden: func(hidden, *args, **kwargs))
