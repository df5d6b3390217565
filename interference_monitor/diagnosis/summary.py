"""A run in a few figures, and their printed form."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from interference_monitor.diagnosis import card
from interference_monitor.diagnosis.case import Case
from interference_monitor.diagnosis.causes import Cause
from interference_monitor.diagnosis.findings import Finding, story_of
from interference_monitor.diagnosis.returns import Returns, known, last_fifth
from interference_monitor.diagnosis.symptoms import FRAGILE_ABOVE, symptoms_of
from interference_monitor.measures import block_percentages, pointwise_interference
from interference_monitor.results.history import History, RunInfo, Table
from interference_monitor.results.iterations import across_iterations

TOO_NOISY = 0.5
STURDY_BELOW = 0.02
STATUSES = ("healthy", "not judged", "recovered", "sick")
_FATAL_KINDS = ("bad_data", "divergence", "collapse", "stuck_policy", "no_learning")
_FALLS = {"collapse", "setback"}
_DEFAULT_BLOCKS = {"trunk": "the hidden layers (trunk)", "head": "the last layer (head)"}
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
    returns: Returns | None
    q: tuple[float, ...] | None
    """The last mean value, and then the range that rewards allow if there is one."""
    policy_churn: float | None
    """The share of greedy actions that one update changes, over the last fifth of the run."""
    findings: list[Finding]
    """One story: each may follow from those before it."""
    has_continuous_actions: bool = False
    too_short: str | None = None
    """Why the returns cannot be judged."""
    fixed_errors: tuple[float, float] | None = None
    """The squared TD error on the `eval_set`, before the first update and at last."""

    @property
    def status(self) -> str:
        """One of "sick", "recovered", "not judged" and "healthy"."""
        if not self.findings:
            is_sound = not self.info.raised
            return (
                "not judged" if self._why_not_judged() else "healthy" if is_sound else "recovered"
            )
        kinds = {finding.kind for finding in self.findings} - {"ignored_errors"}
        return "recovered" if kinds == {"setback"} else "sick"

    @property
    def severity(self) -> int:
        """Higher is sicker. Only the order has a meaning."""
        fatal = sum(finding.kind in _FATAL_KINDS for finding in self.findings)
        return STATUSES.index(self.status) + fatal

    @property
    def cause(self) -> Cause | None:
        """The likeliest cause of the findings, which prints as a few words."""
        return self.findings[0].blames if self.findings else None

    @property
    def fragility(self) -> str | None:
        """`policy_churn` as "low", "moderate" or "high"."""
        if (churn := self.policy_churn) is None:
            return None
        return "low" if churn < STURDY_BELOW else "moderate" if churn < FRAGILE_ABOVE else "high"

    @property
    def verdict(self) -> str:
        """The run in one line."""
        if self.findings:
            shown = [f for f in self.findings if f.kind != self.findings[0].blames.name.lower()]
            shown.sort(key=lambda f: (f.kind == "no_learning", f.timestep))
            if not shown:
                return f"{self.findings[0].headline}."
            also = f", and {shown[-1].title.lower()}" if len(shown) > 1 else ""
            return f"{shown[0].headline}{also}. Likely cause: {self.cause}."
        if doubt := self._why_not_judged():
            return f"Not judged: {doubt}"
        if passed := " and ".join(self.info.raised).replace("_", " "):
            return f"Recovered from {passed}, which was raised during training."
        return f"Healthy: no fall or other fault was found in {self.info.timestep:,} timesteps."

    @property
    def measured_share(self) -> float | None:
        return self.measured / self.info.updates if self.info.updates else None

    @property
    def overhead(self) -> float | None:
        """The monitor's time over the rest of training's."""
        training = self.info.total_seconds - self.info.monitor_seconds
        return self.info.monitor_seconds / training if training > 0 else None

    def rows(self) -> list[tuple[str, str]]:
        """The label and text of each line under the verdict. That of "Change" is code."""
        rows = [*self._the_run(), *self._the_story(), *self._the_harm()]
        rows += [("Note", note) for note in self._notes()]
        last = ("Measured", self._how()) if self.measured else ("Not measured", self._why_not())
        return [*rows, last]

    def __repr__(self) -> str:
        lines, indent = textwrap.wrap(self.verdict, _WIDTH), 2 + _LABEL_WIDTH
        for label, text in self.rows():
            parts = text.splitlines() if label == "Change" else textwrap.wrap(text, _WIDTH - indent)
            lines.append(f"  {label:{_LABEL_WIDTH}}" + f"\n{'':{indent}}".join(parts))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return card.notebook(self)

    def _why_not_judged(self) -> str | None:
        if not self.measured:
            return "no update was measured."
        if self.returns is None:
            fix = (
                "wrap the environment in VecMonitor" if self.info.setup else "call `observe_return`"
            )
            return f"no episode's return was seen. If episodes have ended, {fix}."
        return self.too_short

    def _the_story(self) -> Iterator[tuple[str, str]]:
        for finding in self.findings:
            yield "Finding", f"{finding.headline}: {finding.evidence}"
        for finding in self.findings[:1]:
            yield "Likely cause", finding.cause
            yield "Advice", finding.advice
            if finding.change:
                yield "Change", str(finding.change)

    def _the_run(self) -> Iterator[tuple[str, str]]:
        if returns := self.returns:
            values, best = returns.values, returns.values.argmax()
            course = f"{values[0]:.4g} at first, {values[best]:.4g} at best"
            course += f" (timestep {returns.timesteps[best]:,}), {returns.last:.4g} at last"
            yield "Return", f"{course}, in {returns.source} episodes"
        if self.q:
            value, *bounds = self.q
            allowed = ", where rewards and gamma allow {:.3g} to {:.3g}" if bounds else ""
            yield "Mean value", f"{value:.4g}{allowed.format(*bounds)}"
        if self.policy_churn is not None:
            change = (
                "moves the actions by {:.1%} of their range"
                if self.has_continuous_actions
                else "changes {:.1%} of the greedy actions"
            )
            is_stuck = self.fragility == "low" and "stuck_policy" in (f.kind for f in self.findings)
            level = "low, but stuck" if is_stuck else self.fragility
            yield "Fragility", f"{level}: one update {change.format(self.policy_churn)}"
        if self.fixed_errors:
            errors = "{:.3g} before the first update, {:.3g} at last".format(*self.fixed_errors)
            yield "On eval_set", f"the squared TD error was {errors}"

    def _the_harm(self) -> Iterator[tuple[str, str]]:
        if self.mean_interference is not None and self.worst is not None:
            figures = (
                f"an update adds {self.mean_interference:.3g} to the squared TD error of past "
                "transitions on average (improvements count as 0)"
            )
            yield "Interference", figures + self._the_extremes(*self.worst)
        if len(shares := self.block_percentages) > 1:
            block = max(shares, key=shares.__getitem__)
            name = _DEFAULT_BLOCKS[block] if shares.keys() == _DEFAULT_BLOCKS.keys() else block
            fact = f"{shares[block]:.0f}% of that comes from {name}"
            if weights := self.info.block_weights:
                own = weights[list(shares).index(block)]
                fact += f", with {own / sum(weights):.0%} of the weights"
            yield "Layers", fact

    def _the_extremes(self, worst: float, timestep: int) -> str:
        tail = self.interference
        stretches = "" if tail is None else f", {tail:.3g} in the worst stretches"
        return stretches + (f", {worst:.3g} at most (timestep {timestep:,})" if worst else "")

    def _notes(self) -> Iterator[str]:
        yield from self.info.notes
        if self.findings and self.measured and (doubt := self._why_not_judged()):
            yield f"The return could not be judged: {doubt}"
        found = {finding.kind for finding in self.findings}
        for kind, raised in self.info.raised.items():
            if kind not in found and not (kind in _FALLS and found & _FALLS):
                yield f"The `{kind}` from timestep {raised['timestep']:,} has passed."
        if (self.relative_error or 0) > TOO_NOISY:
            yield (
                f"The curves are noisy, with errors of about {self.relative_error:.0%}. "
                "Raise `probe_size`, or lower `measure_every`."
            )

    def _how(self) -> str:
        share = f"{self.measured:,} of {self.info.updates:,} updates ({self.measured_share:.0%})"
        cost = "" if self.overhead is None else f", which added {self.overhead:.1%} to training"
        return share + cost

    def _why_not(self) -> str:
        if not self.info.td_error:
            return "no monitor has been part of this run."
        if not self.info.updates:
            return "no gradient step was seen. Train for longer, past `learning_starts`."
        if not self.info.blocks:
            return "no transition was observed. Call `observe`, or pass an `eval_set`."
        return f"none of {self.info.updates:,} updates. Train longer or lower `measure_every`."


def summarise(history: History, greedy: History | None = None) -> Summary:
    """Summarise a live history or one from `read_record`. Updates that are NaN are left out.

    :param greedy: the same run's history of forgetting, which falls are then judged by.
    """
    packed, labels = history.labelled_updates()
    harm, timesteps = pointwise_interference(packed["blocks"].sum(axis=1)), packed["timestep"]
    finite = ~np.isnan(harm)
    worst = np.nanargmax(harm) if finite.any() else None
    first_nan = None if finite.all() else int(timesteps[finite.argmin()])
    case = Case(history, greedy, first_nan)
    windows = case.all_windows
    errors, churn = _relative_errors(windows), known(windows, "policy_churn")[1]
    changes = zip(history.info.blocks, packed["blocks"].T * packed["one_in"], strict=True)
    percentages = block_percentages({block: column[finite] for block, column in changes})
    interference, mean = across_iterations(packed, labels)
    returns = Returns.of(windows, greedy.evaluations if greedy else None)
    return Summary(
        info=history.info,
        measured=len(finite),
        iterations=int(np.count_nonzero(np.diff(labels, prepend=-1))),
        target_iterations=history.has_target_iterations,
        interference=interference,
        mean_interference=mean,
        worst=None if worst is None else (float(harm[worst]), int(timesteps[worst])),
        worst_updates=list(history.worst_updates),
        block_percentages=percentages,
        relative_error=float(np.median(errors)) if len(errors) else None,
        returns=returns,
        q=_last_value(windows),
        policy_churn=float(last_fifth(churn).mean()) if len(churn) else None,
        findings=story_of(case, symptoms_of(case)),
        has_continuous_actions=case.has_continuous_actions,
        too_short=case.why_not_judged,
        fixed_errors=_fixed_errors(windows),
    )


def _relative_errors(windows: Table) -> np.ndarray:
    """For each positive point of the tail curve, its error over its value."""
    if "tail" not in windows:
        return np.empty(0)
    usable = (windows["tail"] > 0) & np.isfinite(windows["stderr/tail"])
    errors: np.ndarray = windows["stderr/tail"][usable] / windows["tail"][usable]
    return errors


def _fixed_errors(windows: Table) -> tuple[float, float] | None:
    errors = known(windows, "squared_td_error")[1]
    has_start = len(errors) > 1 and windows["updates"][0] == 0
    return (float(errors[0]), float(errors[-1])) if has_start else None


def _last_value(windows: Table) -> tuple[float, ...] | None:
    if "q" not in windows or not np.isfinite(windows["q"][-1]):
        return None
    columns = (known(windows, name)[1] for name in ("q", "q_low", "q_high"))
    return tuple(float(values[-1]) for values in columns if len(values))
