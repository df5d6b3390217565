"""Holds the summary of each stored run against the truth, and follows its advice."""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.findings import truth
from benchmarks.findings.setups import SETUPS
from benchmarks.findings.training import trained
from interference_monitor import History, read_record
from interference_monitor.diagnosis import Summary, summarise
from interference_monitor.diagnosis.alarms import new_findings
from interference_monitor.results.episodes import Group

FOLDER = Path(os.environ.get("FINDINGS_FOLDER", "runs/findings"))
_RECORDS = ("interference", "judge")
SICK = ("fault", "fall", "nothing")


@dataclass(frozen=True)
class Judged:
    name: str
    seed: int
    returns: list[float]
    summary: Summary

    @property
    def outcome(self) -> str:
        return truth.outcome(SETUPS[self.name], self.returns)

    @property
    def is_found(self) -> bool:
        return bool(self.summary.findings)

    @property
    def is_named(self) -> bool:
        """For a fall, no other finding will do."""
        is_a_fall = "collapse" in self.kinds or "setback" in self.kinds
        return is_a_fall if self.outcome == "fall" else self.is_found

    @property
    def is_found_with_evaluations(self) -> bool:
        """In the final summary, if it is given the very evaluations that the truth comes from."""
        history, greedy = (read_record(folder_of(self.name, self.seed), n) for n in _RECORDS)
        history.describe(raised={})
        return bool(summarise(history, greedy).findings)

    @property
    def kinds(self) -> str:
        return " ".join(finding.kind for finding in self.summary.findings)

    @property
    def has_alarmed(self) -> bool:
        """Also if only during training."""
        return self.is_found or bool(self.summary.info.raised)

    @property
    def has_right_cause(self) -> bool:
        cause = self.summary.cause
        return bool(cause and cause.name in truth.true_causes(SETUPS[self.name], self.outcome))

    @property
    def change(self) -> str:
        return str(self.summary.findings[0].change or "") if self.is_found else ""


def folder_of(name: str, seed: int, change: str = "") -> Path:
    code = "\n".join(line for line in change.splitlines() if not line.startswith("import "))
    arm = f"advised-{hashlib.sha256(code.encode()).hexdigest()[:8]}" if change else "stock"
    return FOLDER / name / f"{arm}-{seed}"


def greedy_returns(case: tuple[str, int, str]) -> list[float]:
    """Of a set-up, a seed and the code that is pasted in."""
    name, seed, change = case
    return trained(SETUPS[name], seed, folder_of(*case), change)["returns"]


def judged(name: str, seed: int) -> Judged:
    returns = greedy_returns((name, seed, ""))
    history = read_record(folder_of(name, seed))
    history.describe(raised=_replayed(history))
    return Judged(name, seed, returns, summarise(history))


def _replayed(whole: History) -> dict[str, dict[str, Any]]:
    """What today's rules raise as the run goes by. Its record has what those of its day did."""
    history, windows = History(replace(whole.info, raised={})), whole.windows
    groups = [Group(*row) for row in zip(*whole.episodes.values(), strict=True)]
    for row in zip(*windows.values(), strict=True):
        window = dict(zip(windows, row, strict=True))
        step = int(window["timestep"])
        history.add_window(window, None)
        history.add_episodes(group for group in groups if group.timestep <= step)
        groups = [group for group in groups if group.timestep > step]
        seen = {kind: at for kind, at in whole.info.incidents.items() if at["timestep"] <= step}
        history.describe(timestep=step, incidents=seen)
        new_findings(history, None, has_ended=False)
    return history.info.raised
