"""Keeps the monitor's passes away from the random numbers that training draws."""

import pickle
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

_TRIES = 8
_SHORTEST_WAIT = 0.05


@contextmanager
def private_torch_rng(device: torch.device, seed: int) -> Iterator[None]:
    """Inside, torch draws from a stream of its own; afterwards, as if nothing had happened."""
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
        torch.default_generator.manual_seed(seed)
        for other in others:
            state = torch.Generator(other).manual_seed(seed).get_state()
            torch.get_device_module(other).set_rng_state(state, other)
        yield


@contextmanager
def private_rngs(device: torch.device, seed: int) -> Iterator[None]:
    """`private_torch_rng`, and the same for the global generators of Python and NumPy."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        with private_torch_rng(device, seed):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def draws_random_numbers(forward: Callable[[], torch.Tensor], device: torch.device) -> bool:
    """Whether `forward` uses a global generator. All of them are left as they were.

    Other threads draw too, as under Dask or Optuna. Their draws do not reach its output, and go
    on while this thread sleeps.
    """

    def moves_a_generator(action: Callable[[], Any]) -> bool:
        with private_rngs(device, 0):
            before = _states(device)
            action()
            return _states(device) != before

    def output(seed: int) -> torch.Tensor:
        with private_rngs(device, seed):
            return forward()

    began = time.perf_counter()
    if not all(moves_a_generator(forward) for _ in range(_TRIES)):
        return False
    wait = partial(time.sleep, max(time.perf_counter() - began, _SHORTEST_WAIT))
    first = output(0)
    is_noisy = not all(first.equal(output(seed)) for seed in range(1, _TRIES))
    return is_noisy or not moves_a_generator(wait)


def _states(device: torch.device) -> list[Any]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return [
        random.getstate(),
        pickle.dumps(np.random.get_state()),
        *(s.numpy().tobytes() for s in states),
    ]
