"""`inspect` on the final checkpoints of the findings' runs, against the live monitor's summary."""

from typing import NamedTuple

import numpy as np

from benchmarks.findings import truth
from benchmarks.findings.report import SEEDS
from benchmarks.findings.scoring import SICK, Judged, folder_of, judged
from benchmarks.findings.setups import HELD_OUT, SETUPS, TUNING
from benchmarks.findings.tasks import TASKS
from benchmarks.parallel import on_all_cores
from benchmarks.tables import header, row
from interference_sb3 import inspect_checkpoints


class Compared(NamedTuple):
    live: Judged
    cause: str | None
    """That of `inspect`."""

    @property
    def agrees(self) -> bool:
        return self.cause == self.live.summary.cause


def is_still_sick(live: Judged) -> bool:
    """By the separate greedy episodes, and by how the run was built. `inspect` has no say."""
    setup = SETUPS[live.name]
    task = TASKS[setup.task]
    gains = (np.array(live.returns) - task.floor) / (task.good - task.floor)
    is_low = gains[-1] < max(truth.LEARNED, truth.FALL * gains[1:].max())
    has_ruinous_scale = max(setup.inputs, setup.rewards) >= 1_000
    return live.outcome in SICK and live.is_found and (is_low or has_ruinous_scale)


def compared(case: tuple[str, int]) -> Compared | None:
    """None for a run that is neither healthy nor still sick."""
    live, folder, setup = judged(*case), folder_of(*case), SETUPS[case[0]]
    if not (is_still_sick(live) or live.outcome == "healthy"):
        return None
    statistics = folder / "vecnormalize.pkl" if setup.normalised else None
    found = inspect_checkpoints(folder, setup.env, vecnormalize=statistics, progress=False)
    return Compared(live, found.summary.cause)


def agreement(_workloads: list[str], _scale: float) -> None:
    cases = [(name, seed) for name in TUNING | HELD_OUT for seed in SEEDS]
    show([result for result in on_all_cores(compared, cases) if result])


def show(results: list[Compared]) -> None:
    columns = "Still sick", "With a finding", "With the same cause", "Healthy", "With a finding"
    header("Final checkpoints", "Runs", *columns)
    parts = {
        "Tuning half": [r for r in results if not SETUPS[r.live.name].held_out],
        "Held-out half": [r for r in results if SETUPS[r.live.name].held_out],
        "Both": results,
        "Both, with no fault built in": [r for r in results if not SETUPS[r.live.name].fault],
    }
    for name, part in parts.items():
        sick = [r for r in part if r.live.outcome != "healthy"]
        healthy = [r for r in part if r.live.outcome == "healthy"]
        found, same = _share([r.cause for r in sick]), _share([r.agrees for r in sick])
        row(name, len(sick), found, same, len(healthy), _share([r.cause for r in healthy]))
    header("Disagreements", "Set-up", "Seed", "Truth", "Live", "inspect")
    for result in results:
        live = result.live
        if result.cause if live.outcome == "healthy" else not result.agrees:
            row(live.name, live.seed, live.outcome, live.summary.cause, result.cause)


def _share(flags: list[object]) -> str:
    count = sum(map(bool, flags))
    return f"{count} ({count / max(len(flags), 1):.0%})"
