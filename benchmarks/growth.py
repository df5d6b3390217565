"""Memory, and whether an update costs more as a run gets long."""

from dataclasses import replace

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks import tables
from benchmarks.turns import Entrant, race
from benchmarks.workloads import WORKLOADS
from interference_sb3 import InterferenceCallback


class _Checkpoints(BaseCallback):
    """Notes the monitor's own account of its time at ten even steps."""

    def __init__(self, monitored: InterferenceCallback, steps: int) -> None:
        super().__init__()
        self._monitored, self._period = monitored, steps // 10
        self.marks = [(0.0, 0.0, 0)]

    def _on_step(self) -> bool:
        if self.num_timesteps % self._period == 0:
            info = self._monitored.history.info
            self.marks.append((info.monitor_seconds, info.total_seconds, info.updates))
        return True


def run(names: list[str], scale: float) -> None:
    tables.header("Memory and long runs", "What", "Result")
    if "atari" in names:
        model = WORKLOADS["atari"].model
        entrants = {
            "bare": Entrant(model, warm_up_steps=3_000),
            "monitored": Entrant(model, InterferenceCallback, warm_up_steps=3_000),
        }
        results = race(entrants, 1_200, turns=1, threads=1)
        extra = results["monitored"].peak_bytes - results["bare"].peak_bytes
        tables.row("Extra peak memory on Pong, reservoir full", f"{extra / 1e6:.0f} MB")
    if "default" in names:
        _long_run(round(1_000_000 * scale, -1))


def _long_run(steps: float) -> None:
    torch.set_num_threads(1)
    callback = InterferenceCallback()
    checkpoints = _Checkpoints(callback, int(steps))
    # Many environments reach a million timesteps sooner.
    replace(WORKLOADS["default"], n_envs=32).model(train_freq=1).learn(
        int(steps), callback=[callback, checkpoints]
    )
    monitor, total, _ = np.diff(checkpoints.marks, axis=0).T
    added = monitor / (total - monitor)
    history = callback.history
    tables.row(
        "History, bytes per measured update",
        f"{history.nbytes / len(history.updates['update']):.0f}",
    )
    tables.row(
        f"Time added in the last tenth of {steps:,.0f} steps over that in the second",
        f"{added[-1] / added[1]:.2f}",
    )
