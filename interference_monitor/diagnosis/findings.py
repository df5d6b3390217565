"""A run's symptoms and their cause, as one story."""

import operator
from dataclasses import dataclass
from functools import reduce

from interference_monitor.diagnosis.case import Case
from interference_monitor.diagnosis.causes import Cause, suspects
from interference_monitor.diagnosis.changes import Change
from interference_monitor.diagnosis.symptoms import Symptom

LIVE_KINDS = (
    "bad_data",
    "bad_scale",
    "started_over",
    "divergence",
    "dying_units",
    "stuck_policy",
    "collapse",
    "setback",
)
"""Those that can be raised before training ends."""


@dataclass(frozen=True)
class Finding:
    """The findings of one run share their cause, advice and change."""

    kind: str
    timestep: int
    """When it began."""
    evidence: str
    advice: str
    cause: str
    """The likely one, in a sentence or two."""
    blames: Cause
    change: Change | None
    """None outside SB3."""

    @property
    def title(self) -> str:
        return self.kind.replace("_", " ").capitalize()

    @property
    def headline(self) -> str:
        return f"{self.title} from timestep {self.timestep:,}" if self.timestep else self.title

    def __str__(self) -> str:
        text = f"{self.headline}: {self.evidence} {self.cause} {self.advice}"
        return f"{text}\n{self.change}" if self.change else text


def story_of(case: Case, symptoms: list[Symptom]) -> list[Finding]:
    if not symptoms:
        return []
    found = suspects(case, [symptom.kind for symptom in symptoms])
    causes, reasons, advice, changes = zip(*found, strict=True)
    change = reduce(operator.or_, changes)
    shared = " ".join(advice), " ".join(reasons), causes[0]
    to_paste = change if case.algorithm and change else None
    return [Finding(s.kind, s.timestep, s.evidence, *shared, to_paste) for s in symptoms]
