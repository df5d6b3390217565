"""Keeps the monitor's passes away from the random numbers that training draws."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_TRIES = 8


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

    Other threads draw too, as under Dask or Optuna, but not alike each time, nor into its output.
    """

    def next_draws(action: Callable[[], Any]) -> tuple[float, ...]:
        with private_rngs(device, 0):
            action()
            draws = (torch.rand(()), torch.rand((), device=device))
            return random.random(), np.random.random(), *map(float, draws)

    def output(seed: int) -> torch.Tensor:
        with private_rngs(device, seed):
            return forward()

    touched, untouched = set(), set()
    for _ in range(_TRIES):
        touched.add(next_draws(forward))
        untouched.add(next_draws(lambda: None))
        if touched & untouched:
            return False
    first = output(0)
    return len(touched) == 1 or not all(first.equal(output(seed)) for seed in range(1, _TRIES))
