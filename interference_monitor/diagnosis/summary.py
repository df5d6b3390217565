"""A run in a few figures, and their printed form."""

import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np

from interference_monitor.diagnosis.findings import Finding, find, relative_errors
from interference_monitor.measures import block_percentages
from interference_monitor.results.history import FIXED_ITERATION, History, RunInfo
from interference_monitor.results.iterations import across_iterations

_WIDTH = 100
_LABEL_WIDTH = 14


@dataclass(frozen=True, repr=False)
class Summary:
    """A figure that was not measured is None."""

    info: RunInfo
    measured: int
    """How many updates were measured."""
    iterations: int
    target_iterations: bool
    """False if iterations are fixed windows of updates."""
    interference: float | None
    """Interference across iterations: the tail mean of the iterations' tail means."""
    mean_interference: float | None
    """The mean over iterations of their mean update interference."""
    worst: tuple[float, int] | None
    """The largest update interference, and its timestep."""
    worst_updates: list[dict[str, Any]]
    """As in `History`: each with its blocks and the transitions that it harmed most."""
    block_percentages: dict[str, float]
    relative_error: float | None
    """The median, over the tail curve's points, of standard error over value."""
    findings: list[Finding]

    @property
    def measured_share(self) -> float | None:
        return self.measured / self.info.updates if self.info.updates else None

    @property
    def overhead(self) -> float | None:
        """The monitor's time over the rest of training's."""
        training = self.info.total_seconds - self.info.monitor_seconds
        return self.info.monitor_seconds / training if training > 0 else None

    def __repr__(self) -> str:
        lines = [("Finding", str(finding)) for finding in self.findings]
        lines += self._figures() if self.measured else [("Not measured", self._why_not())]
        lines += [("Note", note) for note in self.info.notes]
        return "\n".join(
            [f"Interference up to timestep {self.info.timestep:,}"]
            + [
                textwrap.fill(
                    text,
                    _WIDTH,
                    initial_indent=f"  {label:{_LABEL_WIDTH}}",
                    subsequent_indent=" " * (2 + _LABEL_WIDTH),
                )
                for label, text in lines
            ]
        )

    def _why_not(self) -> str:
        if not self.info.td_error:
            return "no monitor has been part of this run."
        if not self.info.updates:
            return "no gradient step was seen. Train for longer, past `learning_starts`."
        if not self.info.blocks:
            return "no transition was observed. Call `observe`, or pass an `eval_set`."
        return f"none of {self.info.updates:,} updates. Train longer or lower `measure_every`."

    def _figures(self) -> list[tuple[str, str]]:
        lines = []
        if self.interference is not None:
            error = "" if self.relative_error is None else f"; points +/-{self.relative_error:.0%}"
            figures = (
                f"{self.interference:.3g} across iterations, mean {self.mean_interference:.3g}"
            )
            lines.append(("Interference", figures + error))
        if self.worst is not None and self.worst[0] > 0:
            lines.append(("Worst seen", f"{self.worst[0]:.3g} at timestep {self.worst[1]:,}"))
        if self.block_percentages:
            shares = (f"{block} {share:.0f}%" for block, share in self.block_percentages.items())
            lines.append(("Blocks", ", ".join(shares)))
        kind = (
            "between changes of the target network"
            if self.target_iterations
            else f"fixed windows of {FIXED_ITERATION} updates (no target was seen to rest)"
        )
        share = f"{self.measured:,} of {self.info.updates:,} updates ({self.measured_share:.0%})"
        if self.overhead is not None:
            share += f", which added {self.overhead:.1%} to training"
        return [
            *lines,
            ("Iterations", f"{self.iterations:,}, {kind}"),
            ("Measured", share),
            ("Measured on", self.info.rows),
            ("TD error", self.info.td_error),
        ]


def summarise(history: History, greedy: History | None = None) -> Summary:
    """Summarise a live history or one from `read_record`. Updates that are NaN are left out.

    :param greedy: the same run's history of forgetting, which collapse is then judged by.
    """
    updates = history.updates
    finite = ~np.isnan(updates["interference"])
    worst = np.nanargmax(updates["interference"]) if finite.any() else None
    windows = history.windows
    errors = relative_errors(windows)[1]
    percentages = block_percentages(
        {block: updates[f"accuracy_change/{block}"][finite] for block in history.info.blocks}
    )
    packed, labels = history.labelled_updates()
    interference, mean = across_iterations(packed, labels) or (None, None)
    evaluations = greedy.evaluations if greedy else None
    return Summary(
        info=history.info,
        measured=len(finite),
        iterations=int(np.count_nonzero(np.diff(labels, prepend=-1))),
        target_iterations=history.has_target_iterations,
        interference=interference,
        mean_interference=mean,
        worst=(
            None
            if worst is None
            else (float(updates["interference"][worst]), int(updates["timestep"][worst]))
        ),
        worst_updates=list(history.worst_updates),
        block_percentages=percentages,
        relative_error=float(np.median(errors)) if len(errors) else None,
        findings=find(
            windows, updates, percentages, evaluations, history.info.nonfinite_weights_at
        ),
    )
