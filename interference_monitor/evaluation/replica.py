"""A private copy of a module. The monitor never calls the user's own, so it cannot disturb it."""

import copy
from collections import OrderedDict
from inspect import isfunction
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn

from interference_monitor.interception import Function, Intercept

# A tensor is looked up by its place each time, because modules may rebind their buffers.
type Slot = tuple[dict[str, Any], str]

_ALIGNMENT = 64


class Replica:
    """A copy in evaluation mode whose parameters and buffers are views of one array of bytes.

    Bytes hold any mix of types, load in one copy, and compare equal even where they are NaN.
    """

    def __init__(self, original: nn.Module) -> None:
        self.module = _private_copy(original)
        self._children = [(part._modules, dict(part._modules)) for part in original.modules()]
        self.live_slots = list(_slots(original).values())
        slots = _slots(self.module)
        self.names = list(slots)
        self.tensors = [store[key] for store, key in slots.values()]
        if not self.tensors:
            raise ValueError(f"{type(original).__name__} has no parameters to measure.")
        self._spans = []
        self.nbytes = 0
        for tensor in self.tensors:
            self._spans.append(slice(self.nbytes, self.nbytes + tensor.nbytes))
            self.nbytes += tensor.nbytes + padding_after(tensor)
        self.device = self.tensors[0].device
        self.state = torch.zeros(self.nbytes, dtype=torch.uint8, device=self.device)
        for tensor, view in zip(self.tensors, self.views(self.state), strict=True):
            tensor.requires_grad_(False)
            tensor.data = view
        self._plain_attributes = [
            (vars(live), vars(copied), name)
            for live, copied in zip(
                _uncompiled_modules(original), self.module.modules(), strict=True
            )
            for name, value in vars(live).items()
            if isinstance(value, int | float) and name != "training"
        ]
        self.load_live()

    def is_outdated(self) -> bool:
        """Whether a layer of the original has been replaced, added or removed."""
        return any(now != then for now, then in self._children)

    def live_tensors(self) -> list[torch.Tensor]:
        return [store[key] for store, key in self.live_slots]

    def views(self, states: torch.Tensor) -> list[torch.Tensor]:
        """One view per tensor into arrays of bytes, keeping any leading axes."""
        return [
            states[..., span].view(tensor.dtype).view((*states.shape[:-1], *tensor.shape))
            for span, tensor in zip(self._spans, self.tensors, strict=True)
        ]

    def load_live(self) -> None:
        """Take over the original's present weights."""
        with torch.no_grad():
            torch._foreach_copy_(self.tensors, self.live_tensors())

    def follow_attributes(self) -> bool:
        """Take over the original's plain numbers, such as a temperature. True if any changed."""
        has_changed = False
        for live, copied, name in self._plain_attributes:
            has_changed |= bool(copied[name] != live[name])
            copied[name] = live[name]
        return has_changed


def padding_after(tensor: torch.Tensor) -> int:
    return -tensor.nbytes % _ALIGNMENT


def _slots(module: nn.Module) -> dict[str, Slot]:
    """Where each distinct parameter and buffer is kept, under its first name."""
    slots: dict[int, tuple[str, Slot]] = {}
    for prefix, part in module.named_modules():
        for store in (part._parameters, part._buffers):
            for key, tensor in store.items():
                if tensor is not None:
                    slots.setdefault(id(tensor), (f"{prefix}.{key}".lstrip("."), (store, key)))
    return dict(slots.values())


def _copy_detached(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Lets `deepcopy` pass tensors with a gradient history, which distributions hold on to."""
    return args[0].detach().clone() if func is torch.Tensor.__deepcopy__ else func(*args, **kwargs)


def _is_compiled_wrapper(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def _uncompiled_modules(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if not _is_compiled_wrapper(part)]


def _rebound(function: Any, copies: dict[int, Any]) -> Any:
    """`deepcopy` leaves a function as it is, and so bound to the live modules."""
    while hasattr(function, "_torchdynamo_orig_callable"):  # what `torch.compile` wraps
        function = function._torchdynamo_orig_callable
    if not isfunction(function):
        return copy.deepcopy(function, copies)
    cells = tuple(
        CellType(copies[id(cell.cell_contents)]) if id(cell.cell_contents) in copies else cell
        for cell in function.__closure__ or ()
    )
    rebound = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, cells
    )
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound


def _private_copy(module: nn.Module) -> nn.Module:
    replacements: dict[int, Any] = {}
    for part in module.modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise ValueError("TorchScript modules cannot be measured. Use the plain module.")
        # The user's hooks must not fire for our passes; torch's own compute weights.
        replacements[id(part._forward_hooks)] = OrderedDict()
        replacements[id(part._forward_pre_hooks)] = OrderedDict(
            (key, hook)
            for key, hook in part._forward_pre_hooks.items()
            if type(hook).__module__.startswith("torch.nn.utils")
        )
        for value in vars(part).values():
            if isinstance(value, torch.optim.Optimizer):
                replacements[id(value)] = None
    try:
        with Intercept(_copy_detached):
            for part in reversed(list(module.modules())):
                if _is_compiled_wrapper(part):
                    replacements[id(part)] = copy.deepcopy(part._orig_mod, replacements)
            copied = copy.deepcopy(module, replacements)
            for attributes in map(vars, copied.modules()):
                functions = [name for name, value in attributes.items() if isfunction(value)]
                attributes |= {name: _rebound(attributes[name], replacements) for name in functions}
            return copied.eval()
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"{type(module).__name__} is measured on a copy, but copying it failed: {error}. "
            "Keep files, locks and the like outside the network."
        ) from error
