"""For how many seeds the demo tells its story."""

import contextlib
import io
import runpy
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.findings.truth import late_return
from benchmarks.parallel import on_all_cores
from benchmarks.tables import header, row

DEMO = Path(__file__).parent.parent / "examples" / "demo.py"
SEEDS = range(8)


def one_seed(seed: int, folder: str) -> list[Any]:
    sys.argv[1:] = ["--seed", str(seed), "--logs", folder]
    began = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        names = runpy.run_path(str(DEMO))
    cells: list[Any] = [seed]
    for summary in (names["before"], names["after"]):
        kinds = ", ".join(finding.kind for finding in summary.findings)
        cells += [kinds or summary.status, f"{late_return(list(summary.returns.values)):.0f}"]
    changes = [str(finding.change) for finding in names["before"].findings]
    return [
        *cells,
        "yes" if names["ADVICE"] in changes else "no",
        f"{time.process_time() - began:.0f}",
    ]


def _in_a_new_folder(seed: int) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        return one_seed(seed, folder)


def run(_workloads: list[str], _scale: float) -> None:
    columns = "Stock", "Late return", "Steady", "Late return", "Steady was advised", "Seconds"
    header("The demo", "Seed", *columns)
    for cells in on_all_cores(_in_a_new_folder, SEEDS):
        row(*cells)
