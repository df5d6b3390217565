"""Holds the summary of each stored run against the truth, and follows its advice."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from benchmarks.findings import truth
from benchmarks.findings.setups import SETUPS
from benchmarks.findings.training import trained
from interference_monitor import read_record
from interference_monitor.diagnosis import Summary, summarise

FOLDER = Path(os.environ.get("FINDINGS_FOLDER", "runs/findings"))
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
    arm = f"advised-{hashlib.sha256(change.encode()).hexdigest()[:8]}" if change else "stock"
    return FOLDER / name / f"{arm}-{seed}"


def greedy_returns(case: tuple[str, int, str]) -> list[float]:
    """Of a set-up, a seed and the code that is pasted in."""
    name, seed, change = case
    return trained(SETUPS[name], seed, folder_of(*case), change)["returns"]


def judged(name: str, seed: int) -> Judged:
    returns = greedy_returns((name, seed, ""))
    return Judged(name, seed, returns, summarise(read_record(folder_of(name, seed))))
