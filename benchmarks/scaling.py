"""Runs an hour of `interference-monitor study` on all cores, over those on one."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import tables

SPEC = """seeds = {seeds}
[settings]
env = "CartPole-v1"
algorithm = "FQI"
timesteps = {timesteps}
"""


def run(_workloads: list[str], scale: float) -> None:
    cores = os.cpu_count() or 1
    tables.header("A study's whole command", "Workers", "Runs", "Seconds", "Runs an hour, times")
    with tempfile.TemporaryDirectory() as name:
        spec, seconds = Path(name, "spec.toml"), []
        spec.write_text(SPEC.format(seeds=4 * cores, timesteps=round(30_000 * scale)))
        for workers in (1, cores):
            command = [Path(sys.executable).with_name("interference-monitor"), "study", spec]
            command += ["--out", Path(name, str(workers)), "--workers", str(workers)]
            began = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            seconds.append(time.perf_counter() - began)
            tables.row(workers, 4 * cores, f"{seconds[-1]:.0f}", f"{seconds[0] / seconds[-1]:.2f}")
