"""Times several runs against each other on a noisy machine.

Each run has a process of its own. They take turns of a few milliseconds, so a slow spell of the
machine hits all of them alike.
"""

import logging
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from torch.optim.optimizer import register_optimizer_step_post_hook

# glibc moves these thresholds when a large block is freed. On Atari that alone makes training
# 6% faster beside any code that uses large arrays, so every entrant gets the same fixed ones.
os.environ |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["benchmarks.workloads", "interference_sb3", "torch._dynamo"])
_UPDATES_IN_A_TURN = 12
_SETTLE_SECONDS = 0.004  # until the last process's idle worker threads stop spinning


@dataclass(frozen=True)
class Entrant:
    model: Callable[..., Any]
    callback: Callable[[], BaseCallback] | None = None
    seconds: float = float("inf")
    """A slow entrant leaves after this long, and is compared over the turns that it ran."""
    warm_up_steps: int = 0
    """Steps that only fill the buffer before timing starts."""
    splits_training: bool = False
    """Also take turns within `train`. For entrants whose optimizers all step equally often."""


@dataclass
class Result:
    turns: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    measured_share: float | None = None
    monitor_seconds: float = 0.0
    """As the monitor counts them."""

    def over(self, baseline: Result) -> float:
        return sum(self.turns) / sum(baseline.turns[: len(self.turns)])

    @property
    def overhead(self) -> float:
        """`summary().overhead`, without the time that went by in waiting for a turn."""
        return self.monitor_seconds / (sum(self.turns) - self.monitor_seconds)


class _TakeTurns(BaseCallback):
    """A turn ends after so many steps, or so many optimizer steps of one call to `train`."""

    def __init__(self, pipe: Any, steps: int, seconds: float) -> None:
        super().__init__()
        self._pipe, self._steps, self._seconds_left = pipe, steps, seconds
        self._turn_ends, self._updates = steps, 0

    def wait(self) -> None:
        self._pipe.recv()
        self._began = time.perf_counter()

    def report(self) -> None:
        seconds = time.perf_counter() - self._began
        self._seconds_left -= seconds
        self._pipe.send(seconds)

    def on_update(self, *_: Any) -> None:
        self._updates += 1
        if self._updates % _UPDATES_IN_A_TURN == 0:
            self.report()
            self.wait()

    def _on_step(self) -> bool:
        self._updates = 0
        if self.num_timesteps >= self._turn_ends:
            self._turn_ends += self._steps
            if self._seconds_left <= 0:
                return False
            self.report()
            self.wait()
        return True


def race(
    entrants: Mapping[str, Entrant], steps: int, turns: int, threads: int
) -> dict[str, Result]:
    """Train every entrant for `steps`, logging to TensorBoard, in `turns` turns."""
    results = {name: Result() for name in entrants}
    running = {}
    for name, entrant in entrants.items():
        pipe, theirs = _CONTEXT.Pipe()
        process = _CONTEXT.Process(target=_train, args=(theirs, entrant, steps, turns, threads))
        process.start()
        theirs.close()
        pipe.recv()
        running[name] = pipe, process
    while running:
        for name, (pipe, process) in list(running.items()):
            time.sleep(_SETTLE_SECONDS if threads > 1 else 0)
            pipe.send(None)
            message = pipe.recv()
            if isinstance(message, float):
                results[name].turns.append(message)
            else:
                results[name] = Result(results[name].turns, *message)
                process.join()
                del running[name]
    return results


def _train(pipe: Any, entrant: Entrant, steps: int, turns: int, threads: int) -> None:
    torch.set_num_threads(threads)
    logging.getLogger("interference_monitor").disabled = True
    if threads == 1 and hasattr(os, "sched_setaffinity"):  # Cores differ in how noisy they are.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        model = entrant.model(tensorboard_log=folder)
        if entrant.warm_up_steps:
            model.learning_starts = entrant.warm_up_steps
            model.learn(entrant.warm_up_steps)
            model.learning_starts = 0
        clock = _TakeTurns(pipe, max(steps // turns, 1), entrant.seconds)
        if entrant.splits_training:
            register_optimizer_step_post_hook(clock.on_update)
        # Given no callback, `learn` makes this empty one.
        callbacks = [entrant.callback() if entrant.callback else ConvertCallback(None)]
        pipe.send(None)
        clock.wait()
        model.learn(steps, callback=[*callbacks, clock])
        clock.report()
        clock.wait()
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        summaries = [c.summary() for c in callbacks if hasattr(c, "summary")]
        model.logger.close()
    pipe.send(
        (peak_bytes, *(x for s in summaries for x in (s.measured_share, s.info.monitor_seconds)))
    )
