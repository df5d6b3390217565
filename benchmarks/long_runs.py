"""Records and buffers of any length, made of a short real run's rows."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from benchmarks.workloads import WORKLOADS
from interference_monitor import History, grouped
from interference_monitor.results.record import RecordWriter
from interference_monitor.results.windows import Window
from interference_sb3 import InterferenceCallback

_WINDOW, _EPISODES_IN_A_WINDOW = 2_000, 10


def short_run() -> History:
    callback = InterferenceCallback()
    WORKLOADS["paper"].model().learn(2_000, callback=callback)
    return callback.history


def write_record(short: History, folder: Path, windows: int, updates: int, seed: int = 0) -> None:
    """Its rows, shuffled and repeated, under a noisy return that rises.

    :param updates: in each window, all of them measured.
    """
    rng, table = np.random.default_rng(seed), short.windows
    rows = rng.choice(short.packed_updates(), windows * updates)
    rows["update"] = np.arange(1, len(rows) + 1)
    rows["timestep"] = rows["update"] * _WINDOW // updates
    rows["iteration"], rows["one_in"] = rows["update"] // 200, 1
    info = replace(short.info, updates=0, raised={}, setup=short.info.setup | {"seed": str(seed)})
    writer = RecordWriter(folder, "interference", info)
    for index, part in enumerate(np.split(rows, windows)):
        source, end = rng.integers(len(table["timestep"])), (index + 1) * _WINDOW
        level = 20 + 400 * min(1, 2 * index / windows)
        returns = rng.normal(level, level / 5, _EPISODES_IN_A_WINDOW)
        steps = np.linspace(end - _WINDOW, end, len(returns) + 1, dtype=int)[1:]
        columns = {name: column[source].item() for name, column in table.items()}
        columns |= {"timestep": end, "return": returns.mean()}
        episodes = grouped(list(zip(steps, returns, strict=True)), index * len(returns))
        info = replace(info, updates=(index + 1) * updates, timestep=end)
        writer.write_window(Window(columns, part.tobytes(), None, None, None, episodes), info)


def fill(buffer: ReplayBuffer) -> None:
    """With its own transitions, over and over."""
    for name in ("observations", "next_observations", "actions", "rewards", "dones"):
        array = getattr(buffer, name)
        array[:] = np.resize(array[: buffer.pos], array.shape)
    buffer.full = True
