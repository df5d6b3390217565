"""One way to see, change or stop the calls that a network makes into torch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

type Function = Callable[..., Any]


class Intercept(TorchFunctionMode):
    """Inside, and in this thread only, `handler(func, *args, **kwargs)` answers for each call."""

    def __init__(self, handler: Function) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._handler(func, *args, **(kwargs or {}))


class Stop(BaseException):
    """Ends a pass. It is no `Exception`, so that no handler in a network's `forward` catches it."""


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from tensors_in(part)
