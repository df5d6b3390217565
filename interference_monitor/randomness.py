"""Keeps our work away from the random numbers that training draws."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from interference_monitor.interception import Function

_TRIES = 8
_SECONDS_FOR_OTHER_THREADS = 0.2

_SAMPLERS = {
    *(torch.bernoulli, torch.multinomial, torch.normal, torch.poisson),
    *(torch.binomial, torch._sample_dirichlet, torch._standard_gamma),
    *(torch.rand, torch.randint, torch.randn, torch.randperm),
    *(torch.Tensor.bernoulli, torch.Tensor.bernoulli_, torch.Tensor.exponential_),
    *(torch.Tensor.multinomial, torch.Tensor.normal_, torch.Tensor.random_, torch.Tensor.uniform_),
}
# These take no generator in older versions of torch.
_FILLS: dict[Any, Any] = {
    torch.rand_like: torch.Tensor.uniform_,
    torch.randn_like: torch.Tensor.normal_,
}


class OwnNoise:
    """A handler for `Intercept` that gives torch's samplers generators of our own."""

    def __init__(self) -> None:
        self.draws = 0
        self.seed(0)

    def seed(self, seed: int) -> None:
        self._seed = seed
        self._generators: dict[str, torch.Generator] = {}

    def __call__(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        if func is functional.dropout and kwargs["training"] and kwargs["p"]:
            kept = 1 - kwargs["p"]
            return args[0] * self(torch.bernoulli, torch.full_like(args[0], kept)) / kept
        if func in _FILLS and "generator" not in kwargs:
            func, args, kwargs = _FILLS[func], (torch.empty_like(*args, **kwargs),), {}
        if func in _SAMPLERS and kwargs.get("generator") is None:
            inputs = (x.device for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
            device = torch.device(kwargs.get("device") or next(inputs, torch.get_default_device()))
            if device.type not in self._generators:
                self._generators[device.type] = torch.Generator(device).manual_seed(self._seed)
            kwargs["generator"] = self._generators[device.type]
            self.draws += 1
        return func(*args, **kwargs)


@contextmanager
def private_rngs(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds the global generators of torch, NumPy and Python, and afterwards puts them back.

    Other threads see this too, so it is only for users' code that draws from those generators.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    others = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            for other in others:
                state = torch.Generator(other).manual_seed(seed).get_state()
                torch.get_device_module(other).set_rng_state(state, other)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def draws_global_numbers(action: Callable[[], object], device: torch.device) -> bool:
    """Whether `action` moves a global generator. Their states are only read.

    Other threads draw too, as under Dask or Optuna. But they do not draw during every call of
    `action` and then stop.
    """
    for _ in range(_TRIES):
        before = _states(device)
        action()
        if _states(device) == before:
            return False
    before, deadline = _states(device), perf_counter() + _SECONDS_FOR_OTHER_THREADS
    while perf_counter() < deadline:
        if _states(device) != before:
            return False
    return True


def _states(device: torch.device) -> list[Any]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    of_numpy = [np.asarray(part).tobytes() for part in np.random.get_state()]
    return [random.getstate(), *of_numpy, *(state.numpy().tobytes() for state in states)]
