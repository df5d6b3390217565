"""How long the HTML report takes on many long runs."""

import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import tables
from benchmarks.workloads import WORKLOADS
from interference_monitor import History, read_record
from interference_monitor.results.record import RecordWriter
from interference_monitor.results.windows import Window
from interference_sb3 import InterferenceCallback

WINDOWS = 1_000


def run(_workloads: list[str], scale: float) -> None:
    callback = InterferenceCallback()
    WORKLOADS["paper"].model().learn(2_000, callback=callback)
    tables.header("Report", "Runs", "Updates in each", "Seconds", "Over reading the records")
    for runs, updates in ((3, 10_000), (30, round(1_000_000 * scale, -3))):
        with tempfile.TemporaryDirectory() as name:
            folders = [Path(name, f"setting{run // 5}", f"DQN_{run}") for run in range(runs)]
            for folder in folders:
                _write_long_record(callback.history, folder, int(updates))
            began = time.perf_counter()
            for folder in folders:
                read_record(folder)
            read = time.perf_counter()
            command = Path(sys.executable).with_name("interference-monitor")
            output = Path(name, "report.html")
            subprocess.run(
                [command, "report", name, "-o", output], check=True, stdout=subprocess.DEVNULL
            )
            seconds = time.perf_counter() - read
        tables.row(runs, f"{updates:,.0f}", f"{seconds:.1f}", f"{seconds / (read - began):.1f}")


def _write_long_record(short: History, folder: Path, updates: int) -> None:
    """A real run's rows, shuffled and repeated, as if every update had been measured."""
    rng = np.random.default_rng(0)
    rows, windows = rng.choice(short.packed_updates(), updates), short.windows
    rows["update"] = rows["timestep"] = np.arange(1, updates + 1)
    rows["iteration"], rows["one_in"] = rows["update"] // 200, 1
    info = replace(short.info, updates=0)
    writer = RecordWriter(folder, "interference", info)
    info = replace(info, updates=updates, timestep=updates)
    for part in np.split(rows, WINDOWS):
        source = rng.integers(len(windows["timestep"]))
        window = {name: column[source].item() for name, column in windows.items()}
        window["timestep"] = int(part["timestep"][-1])
        writer.write_window(Window(window, part.tobytes(), None, None, None), info)
