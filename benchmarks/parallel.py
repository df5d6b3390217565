"""Runs that are not timed go side by side, on one thread each."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch


def on_all_cores(function: Callable[[Any], Any], cases: Iterable[Any]) -> Iterator[Any]:
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(None, context, torch.set_num_threads, (1,)) as pool:
        yield from pool.map(function, cases)
