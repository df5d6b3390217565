"""How the report opens: a row for each run, the sickest first, and then what to try."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from markupsafe import Markup

from interference_monitor.diagnosis import card, run_plot
from interference_monitor.diagnosis.markup import COLOURS, charts, note, prose, table, tag
from interference_monitor.diagnosis.runs import Run

MAX_CHARTED = 50
_TITLES = ("Run", "Verdict", "Likely cause", "Return: first → best → last")


def overview(runs: Sequence[Run]) -> Iterator[Markup]:
    runs = sorted(runs, key=lambda run: -run.summary.severity)
    if len(runs) > 1:
        counts = Counter(run.summary.status for run in runs)
        tally = ", ".join(f"{counts[status]} {status}" for status in COLOURS if counts[status])
        yield tag("p", f"{len(runs)} runs: {tally}. Open a row for the whole of its run.")
    yield tag("div", (tag("span", title) for title in _TITLES), 'class="row titles"')
    for place, run in enumerate(runs):
        parts = [_row(run), *_whole(run, has_charts=place < MAX_CHARTED)]
        yield tag("details", parts, 'class="run"' + " open" * (len(runs) == 1))
    if len(runs) > 1:
        yield from _advice(runs)


def _row(run: Run) -> Markup:
    summary, returns = run.summary, run.summary.returns
    figures = (
        f"{returns.first:.4g} → {returns.best:.4g} → {returns.last:.4g}" if returns else "none"
    )
    verdict = summary.verdict.removesuffix(f" Likely cause: {summary.cause}.")
    cells: dict[str, list[str]] = {
        "name": [tag("b", run.label)],
        "verdict": [card.status(summary), " ", prose(verdict)],
        "cause": [summary.cause or ""],
        "return": [card.return_curve(summary), tag("span", figures)],
    }
    return tag("summary", (tag("span", c, f'class="{n}"') for n, c in cells.items()), 'class="row"')


def _whole(run: Run, has_charts: bool) -> Iterator[Markup]:
    yield card.rows(run.summary)
    if run.goes_back:
        yield note("Timesteps repeat, as after resuming a checkpoint. Plots show the last attempt.")
    if not has_charts:
        yield note(f"The first {MAX_CHARTED} runs have charts. For this one's, name its folder.")
    elif run.span:
        yield charts(run_plot.panels(run))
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
        titles = "Timestep", "Interference", "By block", "Transitions harmed most"
        yield tag("details", [tag("summary", "Worst updates"), table(titles, rows)])


def _advice(runs: Sequence[Run]) -> Iterator[Markup]:
    """Each piece once, with the runs that it is for."""
    labels: dict[tuple[str, str], list[str]] = {}
    for run in runs:
        for finding in run.summary.findings[:1]:  # All of a run's findings have the same.
            piece = f"{finding.cause} {finding.advice}", str(finding.change or "")
            labels.setdefault(piece, []).append(run.label)
    if labels:
        yield tag("h2", "What to try")
    for (advice, code), names in labels.items():
        parts = [tag("b", ", ".join(names)), tag("div", prose(advice))]
        yield tag("div", parts + [card.change(code)] * bool(code), 'class="advice"')


def _transition(transition: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key}: {shown(part)}" for key, part in value.items()) + "}"
        return "(too large)" if value is None else f"[{', '.join(f'{x:.3g}' for x in value)}]"

    end = ", terminal" if transition["terminated"] else ""
    state, action = shown(transition["observation"]), shown(transition["action"])
    step = f"s={state}, a={action}, r={transition['reward']:.3g}"
    return f"{transition['accuracy_change']:+.3g}: {step}{end}"
