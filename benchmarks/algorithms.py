"""How much faster our algorithms are than SB3's DQN, at equal settings."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks import tables
from benchmarks.turns import Entrant, race
from benchmarks.workloads import PAPER, WORKLOADS, Workload
from interference_sb3 import API, DQN, FQI

NETWORK = {"policy_kwargs": {"net_arch": [128, 128]}}
SETTINGS = {
    "paper's, 128×128": (PAPER, 4_000),
    "SB3's, 128×128": (NETWORK, 10_000),
    "SB3's, 32×32": ({"policy_kwargs": {"net_arch": [32, 32]}}, 10_000),
    "batch 256, 512×512": ({"policy_kwargs": {"net_arch": [512, 512]}, "batch_size": 256}, 1_200),
}


def run(_workloads: list[str], scale: float) -> None:
    torch.set_num_threads(1)
    columns = "Settings", "Our `train()`", "Our `learn()`", "SBX's `train()`", "SBX's `learn()`"
    tables.header("Times as fast as SB3's DQN, 1 thread", *columns)
    for name, (settings, steps) in SETTINGS.items():
        stock = replace(WORKLOADS["default"], settings=settings)
        workloads = {"stock": stock, "ours": replace(stock, algorithm=DQN)}
        if find_spec("sbx"):
            workloads["sbx"] = replace(stock, algorithm=_sbx_dqn)
        # A first stretch fills the buffer and lets JAX compile.
        learners = {n: Entrant(partial(_warm, workload)) for n, workload in workloads.items()}
        learn = race(learners, round(steps * scale), turns=40, threads=1)
        train = _seconds({n: _train_call(_warm(workload)) for n, workload in workloads.items()})
        cells = [
            f"{speed:.2f}"
            for n in list(workloads)[1:]
            for speed in (train["stock"] / train[n], 1 / learn[n].over(learn["stock"]))
        ]
        tables.row(name, *cells)

    tables.header("An OML update at K = 10, 1 thread", "Algorithm", "Times as fast as by autograd")
    for algorithm in (FQI, API):
        ours, hooked = (algorithm("OMLPolicy", "CartPole-v1", seed=0).learn(150) for _ in range(2))
        hooked.q_net.register_forward_hook(lambda *_: None)  # which rules out the closed form
        seconds = _seconds({"ours": _train_call(ours), "autograd": _train_call(hooked)})
        tables.row(algorithm.__name__, f"{seconds['autograd'] / seconds['ours']:.2f}")


def _sbx_dqn(*args: Any, **kwargs: Any) -> Any:
    stock_defaults = {"train_freq": 4, "target_update_interval": 10_000}
    return import_module("sbx").DQN(*args, **stock_defaults | kwargs)


def _warm(workload: Workload, **overrides: Any) -> Any:
    return workload.model(**overrides).learn(300)


def _train_call(model: Any) -> Callable[[], Any]:
    return partial(model.train, gradient_steps=1, batch_size=model.batch_size)


def _seconds(calls: Mapping[str, Callable[[], Any]], rounds: int = 15) -> dict[str, float]:
    seconds = dict.fromkeys(calls, 0.0)
    for _ in range(rounds):
        for name, call in calls.items():
            began = time.perf_counter()
            for _ in range(20):
                call()
            seconds[name] += time.perf_counter() - began
    return seconds
