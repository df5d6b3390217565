"""A study's results as a CSV file, and as a page that leads with the comparison of its settings."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from markupsafe import Markup

from interference_monitor.diagnosis import page, plots
from interference_monitor.diagnosis.markup import note, table, tag
from interference_monitor.diagnosis.report import write_csv
from interference_monitor.diagnosis.runs import Group, load_runs
from interference_monitor.results.record import find_records
from interference_monitor.studies import statistics
from interference_monitor.studies.folder import Result, StudyFolder
from interference_monitor.studies.spec import Setting, Spec

MAX_CURVES = 12
_OWN_COLUMNS = ("setting", "seed", "status", "cpu_seconds")
_LEADING = ("return", "forgetting", "interference")
Results = list[tuple[Setting, dict[int, Result]]]


def read_results(spec: Spec, folder: StudyFolder) -> Results:
    return [
        (setting, {seed: r for seed in setting.seeds if (r := folder.result(setting, seed))})
        for setting in spec.settings
    ]


def write_table(results: Results, folder: StudyFolder) -> None:
    """A row per run that has ended. A name that is taken gets a prefix."""
    names = dict.fromkeys(name for setting, _ in results for name in setting.values)
    columns = {name: f"settings/{name}" if name in _OWN_COLUMNS else name for name in names}
    rows = []
    for setting, runs in results:
        values = {column: _cell(setting.values.get(name)) for name, column in columns.items()}
        for seed, result in runs.items():
            seconds = None if result.cpu_seconds is None else round(result.cpu_seconds, 2)
            row: dict[str, object] = dict(
                zip(_OWN_COLUMNS, (setting.label, seed, result.status, seconds), strict=True)
            )
            row |= values
            rows.append(
                row | {f"result/{n}" if n in row else n: x for n, x in result.figures.items()}
            )
    write_csv(folder.path / "results.csv", rows, _OWN_COLUMNS)


def write_page(spec: Spec, results: Results, folder: StudyFolder) -> Path:
    parts = [*_settings(results), *_correlations(results), *_failures(results)]
    if len(results) > MAX_CURVES:
        parts.append(
            note(
                f"Curves are drawn for up to {MAX_CURVES} settings. For some of these, name their "
                "folders under runs/ to `interference-monitor report`."
            )
        )
    else:
        parts += _curves(spec, folder)
    path = folder.path / "report.html"
    path.write_text(page.document(f"Study: {spec.title}", parts), encoding="utf-8")
    return path


def _cell(value: object) -> object:
    return json.dumps(value) if isinstance(value, list | bool) else value


def _values(results: dict[int, Result], name: str) -> list[float]:
    return [result.figures[name] for result in results.values() if name in result.figures]


def _settings(results: Results) -> Iterator[Markup]:
    found = dict.fromkeys(n for _, runs in results for r in runs.values() for n in r.figures)
    leading = [name for name in _LEADING if name in found]
    others = [name for name in found if name not in leading]

    def counts(runs: dict[int, Result]) -> str:
        statuses = [result.status for result in runs.values()]
        odd = [f"{statuses.count(s)} {s}" for s in ("diverged", "failed") if s in statuses]
        return f"{len(runs)} ({', '.join(odd)})" if odd else str(len(runs))

    def cell(runs: dict[int, Result], name: str) -> str:
        values = _values(runs, name)
        part = f", {len(values)} of {len(runs)} runs" if 0 < len(values) < len(runs) else ""
        return f"{statistics.mean(values)}{part}"

    def of(names: list[str]) -> Markup:
        rows = [(s.label, counts(runs), *(cell(runs, n) for n in names)) for s, runs in results]
        return table(("Setting", "Runs", *names), rows)

    yield tag("h2", "Settings")
    yield note(
        "Means over the seeds that have the figure, diverged or not, with 95% bootstrap intervals "
        f"from {statistics.MIN_VALUES} seeds on. With fewer than ten seeds these are too narrow."
    )
    yield of(leading or others)
    if leading and others:
        yield tag("details", [tag("summary", "Other figures"), of(others)])


def _correlations(results: Results) -> Iterator[Markup]:
    """Neither figure has a scale that carries over between tasks, so each task stands alone."""
    names = ("interference", "forgetting", "squared_td_error")
    tasks: dict[str, list[list[float]]] = {}
    left_out = 0
    for setting, runs in results:
        whole = [r.figures for r in runs.values() if r.figures.keys() >= set(names)]
        left_out += len(runs) - len(whole)
        if whole:
            point = [fmean(figures[name] for figures in whole) for name in names]
            tasks.setdefault(str(setting.values.get("env", "All settings")), []).append(point)
    columns_of = {
        task: list(zip(*points, strict=True))
        for task, points in tasks.items()
        if len(points) >= statistics.MIN_PAIRS
    }
    if not columns_of:
        return
    yield tag("h2", "Interference and forgetting")
    yield note(
        "A point is a setting's mean. Intervals come from resampling the settings, and are too "
        "narrow with fewer than ten."
    )
    if left_out:
        yield tag(
            "p", f"Left out: {left_out} runs that lack a figure, as after an early divergence."
        )
    yield table(
        ("Task", "Settings", "Rank correlation", "Allowing for the squared TD error"),
        [
            (
                task,
                str(len(x)),
                f"{statistics.rank_correlation(x, y):.2f}",
                f"{statistics.rank_correlation(x, y, given=error):.2f}",
            )
            for task, (x, y, error) in columns_of.items()
        ],
    )
    yield Markup(plots.scatter({task: columns[:2] for task, columns in columns_of.items()}))


def _failures(results: Results) -> Iterator[Markup]:
    failed = [(s, seed, r) for s, runs in results for seed, r in runs.items() if r.error]
    if failed:
        yield tag("h2", "Failed runs")
    for setting, seed, result in failed:
        title = tag("summary", f"{setting.label}, seed {seed}")
        yield tag("details", [title, tag("pre", str(result.error))])


def _curves(spec: Spec, folder: StudyFolder) -> list[Markup]:
    groups, problems = [], []
    for setting in spec.settings:
        runs = []
        for seed in setting.seeds:
            if find_records(path := folder.of_run(setting, seed)):
                try:
                    (first, *others), flaws = load_runs([path])
                except ValueError as error:
                    problems.append(str(error))
                    continue
                main = next((run for run in others if run.label == path.name), first)
                runs.append(replace(main, label=f"{setting.label}, seed {seed}"))
                problems += flaws
        if runs:
            groups.append(Group(setting.label, runs))
    return page.sections(groups, problems) if groups else [*map(note, problems)]
