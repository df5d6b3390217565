"""The report as one HTML page with no scripts and nothing to fetch."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup

from interference_monitor.diagnosis import plots
from interference_monitor.diagnosis.markup import note, table, tag
from interference_monitor.diagnosis.runs import Group, Run, matched_spans

_COMPARED = {
    "return": "Training return",
    "greedy/return": "Greedy return",
    "greedy/tail": "Forgetting",
    "tail": "Interference",
    "q": "Mean Q",
    "dormant": "Dormant share",
}
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: #fff;
  max-width: 70rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2rem } h3 { margin-bottom: .2rem; font-size: 1rem }
svg { width: 100%; height: auto } pre { overflow-x: auto; background: #f4f5f7; padding: .8rem }
table { border-collapse: collapse; width: 100% } td, th { overflow-wrap: break-word }
td, th { text-align: left; vertical-align: top; padding: .35rem 1rem .35rem 0;
  border-bottom: 1px solid #dde1e6 }
summary { cursor: pointer; padding: .2rem 0 } .note { color: #57606a }
.key { display: inline-block; width: 1.6rem; margin: 0 .4rem .25rem 0; border-top-width: 3px }
.legend > span { display: inline-block; margin-right: 1.4rem }
</style>"""


def document(title: str, parts: Iterable[Markup]) -> str:
    return "\n".join([_HEAD, tag("title", title), tag("h1", title), *parts, "</html>\n"])


def sections(groups: Sequence[Group], problems: Sequence[str]) -> list[Markup]:
    runs = [run for group in groups for run in group.runs]
    parts = [*(tag("p", problem) for problem in problems), *_findings(runs)]
    parts += [*_curves(groups), *_comparison(groups), *_heat_maps(groups), tag("h2", "Runs")]
    return parts + [_details(run, is_open=len(runs) == 1) for run in runs]


def _findings(runs: Sequence[Run]) -> Iterator[Markup]:
    yield tag("h2", "Findings")
    rows = [
        (run.label, tag("b", found.title), f"{found.timestep:,}", found.evidence, found.advice)
        for run in runs
        for found in run.summary.findings
    ]
    if rows:
        yield table(("Run", "Finding", "From timestep", "Evidence", "What to try"), rows)
    quiet = [run for run in runs if not run.summary.findings]
    for title, measured in (("No finding in", True), ("No update was measured in", False)):
        if labels := [run.label for run in quiet if bool(run.summary.measured) == measured]:
            yield note(f"{title}: {', '.join(labels)}.")
    for run in runs:
        for text in run.notes:
            yield note(f"{run.label}: {text}")


def _curves(groups: Sequence[Group]) -> Iterator[Markup]:
    if figure := plots.curves(groups):
        yield tag("h2", "Curves")
        yield tag("p", (_keyed(*entry) for entry in enumerate(groups)), 'class="legend"')
        if any(len(group.runs) > 1 for group in groups):
            yield note("Bands span the seeds. Lines are their mean, where all have a value.")
        if len(groups) > 1 and any(run.hides_its_task for g in groups for run in g.runs):
            yield note(
                "Some records do not name their task. Those runs count as seeds only if their "
                "folders' names differ in nothing but `seed_<n>`."
            )
        yield Markup(figure)


def _comparison(groups: Sequence[Group]) -> Iterator[Markup]:
    runs = [run for group in groups for run in group.runs if run.span]
    if len(runs) < 2:
        return
    columns = [column for column in _COMPARED if any(len(run.curve(column)[0]) for run in runs)]
    yield tag("h2", "At matched steps")
    for start, end in matched_spans(runs):
        rows, count = [], 0
        for index, group in enumerate(groups):
            if present := [run for run in group.runs if run.covers(end)]:
                some = f", {len(present)} of them" if len(present) < len(group.runs) else ""
                cells = (_mean_between(start, end, present, column) for column in columns)
                rows.append((_keyed(index, group) + some, *cells))
                count += len(present)
        scope = "the latest that these runs share" if count > 1 else "where no other run has points"
        yield note(f"Means over timesteps {start:,} to {end:,}, {scope}.")
        yield table(("Runs", *(_COMPARED[column] for column in columns)), rows)


def _mean_between(start: int, end: int, runs: Sequence[Run], column: str) -> str:
    means = []
    for steps, values in (run.curve(column) for run in runs):
        if (inside := (start <= steps) & (steps <= end)).any():
            means.append(values[inside].mean())
        elif len(steps) and steps[0] <= end <= steps[-1]:
            means.append(np.interp(end, steps, values))
    if not means or np.isnan(means).any():
        return "not finite" if means else "no point here"
    spread = f" ({min(means):.3g} to {max(means):.3g})" if len(means) > 1 else ""
    return f"{np.mean(means):.3g}{spread}"


def _heat_maps(groups: Sequence[Group]) -> Iterator[Markup]:
    figures = [(group, figure) for group in groups if (figure := plots.heat_maps(group))]
    if figures:
        yield tag("h2", "Layers over time")
    for group, figure in figures:
        yield tag("h3", group.label) + Markup(figure)


def _details(run: Run, is_open: bool) -> Markup:
    parts = [tag("summary", run.label), tag("pre", str(run.summary))]
    rows = [
        (
            f"{worst['timestep']:,}",
            f"{worst['interference']:.3g}",
            ", ".join(f"{block} {change:+.3g}" for block, change in worst["blocks"].items()),
            Markup().join(tag("div", _transition(each)) for each in worst["transitions"]),
        )
        for worst in run.summary.worst_updates
    ]
    if rows:
        titles = "Worst updates: timestep", "Interference", "By block", "Transitions harmed most"
        parts.append(table(titles, rows))
    return tag("details", parts, "open" if is_open else "")


def _transition(transition: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key}: {shown(part)}" for key, part in value.items()) + "}"
        return "(too large)" if value is None else f"[{', '.join(f'{x:.3g}' for x in value)}]"

    end = ", terminal" if transition["terminated"] else ""
    state, action = shown(transition["observation"]), shown(transition["action"])
    step = f"s={state}, a={action}, r={transition['reward']:.3g}"
    return f"{transition['accuracy_change']:+.3g}: {step}{end}"


def _keyed(index: int, group: Group) -> Markup:
    colour, dashes = plots.line_style(index)
    key = tag("span", "", f'class="key" style="border-top-style:{dashes};color:{colour}"')
    return tag("span", [key, group.label])
