"""The report as one HTML page with no scripts and nothing to fetch."""

from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files

import numpy as np
from markupsafe import Markup

from interference_monitor.diagnosis import card, plots
from interference_monitor.diagnosis.markup import COLOURS, charts, note, table, tag
from interference_monitor.diagnosis.overview import overview
from interference_monitor.diagnosis.runs import Group, Run, matched_spans

MAX_NAMED = 12
"""More groups than this cannot be told apart by their lines."""
MAX_TASKS = 6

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
<link rel="icon" href="data:,">"""


def document(title: str, parts: Iterable[Markup]) -> str:
    sheet = files("interference_monitor.diagnosis").joinpath("report.css").read_text("utf-8")
    style = tag("style", Markup(sheet + card.STYLE))
    return "\n".join([_HEAD, style, tag("title", title), tag("h1", title), *parts, "</html>\n"])


def sections(groups: Sequence[Group], problems: Sequence[str]) -> list[Markup]:
    runs = [run for group in groups for run in group.runs]
    parts = [*overview(runs), *(tag("p", problem) for problem in problems)]
    return [*parts, *_curves(groups), *_comparison(groups), *_heat_maps(groups)]


def _curves(groups: Sequence[Group]) -> Iterator[Markup]:
    """Many groups are first told apart by task, since returns have no common scale."""
    by_task: dict[str, list[Group]] = {}
    for group in groups:
        by_task.setdefault(group.runs[0].task if len(groups) > MAX_NAMED else "", []).append(group)
    if len(by_task) > MAX_TASKS:
        yield note(f"For curves that compare runs, name the folders of up to {MAX_TASKS} tasks.")
        return
    if not any(run.span for group in groups for run in group.runs):
        return
    yield tag("h2", "Curves over timesteps")
    if len(groups) > 1 and any(run.hides_its_task for g in groups for run in g.runs):
        yield note(
            "Some records do not name their task. Those runs count as seeds only if their "
            "folders' names differ in nothing but `seed_<n>`."
        )
    for task, members in by_task.items():
        if task:
            yield tag("h3", task)
        yield from _by_name(members) if len(members) <= MAX_NAMED else _by_status(members)


def _by_name(groups: Sequence[Group]) -> Iterator[Markup]:
    styles = [plots.line_style(index) for index in range(len(groups))]
    yield tag("p", map(_keyed, styles, (group.label for group in groups)), 'class="legend"')
    if any(len(group.runs) > 1 for group in groups):
        yield note("Bands span the seeds. Lines are their mean, where all have a value.")
    yield charts(plots.curves(groups, styles))


def _by_status(groups: Sequence[Group]) -> Iterator[Markup]:
    """Each run has a line of its own, and the sickest lie on top."""
    runs = sorted((run for g in groups for run in g.runs), key=lambda run: run.summary.severity)
    styles = {status: plots.LineStyle(colour, width=0.5) for status, colour in COLOURS.items()}
    styles["sick"] = plots.LineStyle(COLOURS["sick"], width=1.1)  # Not all tell red from green.
    statuses = [run.summary.status for run in runs]
    yield tag("p", (_keyed(styles[s], s) for s in styles if s in statuses), 'class="legend"')
    alone = [Group(run.label, [run]) for run in runs]
    yield charts(plots.curves(alone, [styles[status] for status in statuses]))


def _comparison(groups: Sequence[Group]) -> Iterator[Markup]:
    runs = [run for group in groups for run in group.runs if run.span]
    if len(runs) < 2:
        return
    columns = [column for column in _COMPARED if any(len(run.curve(column)[0]) for run in runs)]
    yield tag("h2", "At matched steps")
    for start, end in matched_spans(runs):
        rows, count = [], 0
        for group in groups:
            if present := [run for run in group.runs if run.covers(end)]:
                some = f", {len(present)} of them" if len(present) < len(group.runs) else ""
                cells = (_mean_between(start, end, present, column) for column in columns)
                rows.append((group.label + some, *cells))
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
    if len(groups) > MAX_NAMED:
        yield note(f"For heat maps of the layers, name the folders of up to {MAX_NAMED} settings.")
    elif maps := [(group, figures) for group in groups if (figures := plots.heat_maps(group))]:
        yield tag("h2", "Layers over time")
        pairs = (tag("div", [tag("h3", group.label), charts(figures)]) for group, figures in maps)
        yield tag("div", pairs, 'class="pairs"')


def _keyed(style: plots.LineStyle, label: str) -> Markup:
    looks = f"border-top-style:{style.dashes};color:{style.colour}"
    return tag("span", [tag("span", "", f'class="key" style="{looks}"'), label])
