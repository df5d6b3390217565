"""What an inspection found, and its printed form."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from interference_monitor.diagnosis import Finding, Summary

_HEADINGS = "File", "Timestep", "Return", "Mean value", "Fragility", "New actions", "Findings"


@dataclass(frozen=True)
class CheckpointFinding(Finding):
    """It may have begun long before `timestep`."""

    @property
    def title(self) -> str:
        """A file cannot tell a model that never learned from one that lost it all."""
        return "No better than random" if self.kind == "no_learning" else super().title

    @property
    def headline(self) -> str:
        return f"{self.title} by timestep {self.timestep:,}" if self.timestep else self.title


@dataclass(frozen=True, repr=False, kw_only=True)
class CheckpointSummary(Summary):
    """A `Summary` of one checkpoint, in the light of earlier ones from its run."""

    random_return: float
    """The mean return of random actions, which stands for the start of training."""
    training_returns: list[float]
    """Of the last episodes of training, which SB3 saves with a model."""
    greedy_return: float | None
    """None if the weights are not finite."""
    trial_updates: int
    buffer: Path | None
    is_alone: bool
    """Whether no earlier checkpoint of the run was given."""

    @property
    def verdict(self) -> str:
        if self.status != "healthy":
            return super().verdict
        return f"No fault was found in the model at timestep {self.info.timestep:,}."

    def rows(self) -> list[tuple[str, str]]:
        rows = [row for row in super().rows()[:-1] if row[0] != "Return"]
        return [("Return", self._returns()), *rows, ("Cannot tell", self._limits()), self._trial()]

    def _returns(self) -> str:
        parts = [] if self.greedy_return is None else [f"{self.greedy_return:.4g} greedy"]
        if trained := self.training_returns:
            parts.append(f"{fmean(trained):.4g} in its last {len(trained)} training episodes")
        return ", ".join([*parts, f"{self.random_return:.4g} with random actions"])

    def _the_extremes(self, worst: float, timestep: int) -> str:
        """A trial has no stretches, and only the file's timestep."""
        return f", {worst:.3g} at most"

    def _limits(self) -> str:
        unseen = "before its last episodes" if self.is_alone else "between the checkpoints"
        limits = ["when a fault began", f"whether the run fell {unseen}"]
        if self.q and not self.buffer and any(f.kind == "divergence" for f in self.findings):
            limits.append("whether training met larger rewards than the trial did")
        return f"{', '.join(limits[:-1])}, or {limits[-1]}"

    def _trial(self) -> tuple[str, str]:
        if not self.measured:
            why = "cannot act" if self.greedy_return is None else "is short of `learning_starts`"
            return "Not measured", f"no trial update was taken, since the model {why}."
        past = self.buffer or "new transitions"
        return "Measured", f"{self.measured:,} of {self.trial_updates:,} trial updates, on {past}"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    algorithm: type
    timestep: int
    new_actions: float | None
    """How far its greedy actions lie from the last checkpoint's on that one's states, from 0 to 1.
    For discrete actions this is the share that differ."""
    summary: CheckpointSummary


@dataclass(frozen=True, repr=False)
class Inspection:
    """Print it. It shows a table of all checkpoints, and the summary of each run's last."""

    runs: list[list[Checkpoint]]
    """The checkpoints of each run, in the order of time."""

    @property
    def summary(self) -> CheckpointSummary:
        """That of the last checkpoint. All must be of one run."""
        if len(self.runs) > 1:
            raise ValueError(f"These are {len(self.runs)} runs. Take a summary from `runs`.")
        return self.runs[0][-1].summary

    def __repr__(self) -> str:
        return "\n\n".join(part for run in self.runs for part in _described(run))


def _described(run: list[Checkpoint]) -> Iterator[str]:
    last = run[-1]
    if len(run) > 1:
        table = [_HEADINGS, *map(_cells, run)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        yield "\n".join(
            "  ".join(
                cell.rjust(width) if 0 < place < len(row) - 1 else cell.ljust(width)
                for place, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in table
        )
    kind = "steady " * ("remedies" in last.summary.info.setup) + last.algorithm.__name__
    yield f"{last.path} ({kind})\n{last.summary}"


def _cells(checkpoint: Checkpoint) -> tuple[str, ...]:
    def shown(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    summary = checkpoint.summary
    return (
        checkpoint.path.name,
        f"{checkpoint.timestep:,}",
        shown(summary.greedy_return, ".4g"),
        shown(summary.q[0] if summary.q else None, ".4g"),
        shown(summary.policy_churn, ".1%"),
        shown(checkpoint.new_actions, ".0%"),
        ", ".join(finding.title.lower() for finding in summary.findings)
        or ("none" if summary.status == "healthy" else summary.status),
    )
