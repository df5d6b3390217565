"""Keeps the monitor's passes away from the random numbers that training draws."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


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


def draws_random_numbers(function: Callable[[], Any], device: torch.device) -> bool:
    """Whether `function` uses a global generator. All of them are left as they were."""

    def next_draws(action: Callable[[], Any]) -> tuple[float, ...]:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            with private_torch_rng(device, 0):
                action()
                draws = (torch.rand(()), torch.rand((), device=device))
                return random.random(), np.random.random(), *map(float, draws)
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)

    return next_draws(function) != next_draws(lambda: None)
