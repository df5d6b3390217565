"""An auxiliary loss's figures, as means over windows of timesteps."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from interference_monitor import Point, described, write_points
from interference_sb3 import internals

_CURVES = {
    "cosine": described(
        "The mean cosine between the auxiliary gradient and the main one.",
        "negative. The two losses then pull against each other.",
        "0, where they are unrelated, and the gate's `threshold`.",
    ),
    "open_share": described(
        "The share of gradient steps in which the gate let the auxiliary gradient through.",
        "0 from the start. The auxiliary loss then costs time and does nothing.",
        "`student_return` and `adviser_return`, or `cosine`, whichever the gate goes by.",
    ),
    "loss": described("The mean auxiliary loss.", "rising while the gate is open.", "its start."),
}
_TRIAL_CURVES = {
    "strength": described(
        "What the gate multiplied the advice by, from 0 to 1.",
        "near 1 to the end. The model then stays far below its adviser.",
        "`student_return` and `adviser_return`.",
    ),
    "adviser_return": described(
        "The mean return of the adviser's trial episodes.",
        "no higher than `student_return` from the start. The advice is then not used.",
        "`student_return`.",
    ),
    "student_return": described(
        "The mean return of the model's latest episodes, as the gate sees it.",
        "staying below `adviser_return`. The model then fails to learn what is advised.",
        "`adviser_return`.",
    ),
}


class Curves:
    """None stands for a figure that was not measured at a step."""

    def __init__(self, name: str, has_trial: bool) -> None:
        self._name, self._texts = name, _CURVES | (_TRIAL_CURVES if has_trial else {})
        self._steps: list[dict[str, float | None]] = []
        self._rows: list[tuple[float, ...]] = []

    def add(self, **figures: float | None) -> None:
        """Those of one gradient step."""
        self._steps.append(figures)

    def columns(self) -> dict[str, np.ndarray]:
        names = ("timestep", *self._texts)
        return {name: np.array([row[i] for row in self._rows]) for i, name in enumerate(names)}

    def end_window(self, model: Any, timestep: int) -> None:
        if not self._steps:
            return
        means = [self._mean(name) for name in self._texts]
        self._rows.append((timestep, *means))
        self._steps.clear()
        _, writer = internals.log_destination(model)
        if writer is not None:
            tags = (f"{self._name}/{name}" for name in self._texts)
            with suppress(OSError):  # A full disk costs the curves. `columns` are complete.
                write_points(writer, timestep, map(Point, tags, means, self._texts.values()))

    def _mean(self, name: str) -> float:
        known = [value for step in self._steps if (value := step.get(name)) is not None]
        return sum(known) / len(known) if known else math.nan
