"""`interference-monitor report`: records in, one page and optionally a CSV file out."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path

from interference_monitor.diagnosis.page import render
from interference_monitor.diagnosis.runs import Group, group_seeds, load_runs


def write_report(folders: Sequence[Path], page: Path, table: Path | None = None) -> list[str]:
    """Returns a message for each record that was left out, or read in spite of a flaw."""
    for path in filter(None, (page, table)):
        if path.suffix == ".jsonl" or "tfevents" in path.name or page == table:
            raise ValueError(f"Writing to {path} would overwrite other data. Choose another file.")
    runs, problems = load_runs(folders)
    groups = group_seeds(runs)
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(render(groups, problems), encoding="utf-8")
    if table is not None:
        _write_csv(groups, table)
    notes = ((run.label, note) for run in runs for note in run.summary.info.notes)
    return problems + [f"{label}: {note}" for label, note in notes if ".jsonl" in note]


def _write_csv(groups: Sequence[Group], path: Path) -> None:
    """A row per run and timestep. What was not measured is an empty cell."""
    rows: list[dict[str, object]] = []
    for group in groups:
        for run in group.runs:
            names = {"run": _as_text(run.label), "group": _as_text(group.label)}
            greedy = {f"greedy/{name}": column for name, column in (run.evaluations or {}).items()}
            by_step: dict[int, list[dict[str, object]]] = {}
            for table, steps in ((run.windows, "timestep"), (greedy, "greedy/timestep")):
                for index, step in enumerate(table.get(steps, ())):
                    cells = {
                        n: c[index]
                        for n, c in table.items()
                        if n != steps and not math.isnan(c[index])
                    }
                    alike = by_step.setdefault(step, [])
                    if alike and table is greedy:
                        alike[-1].update(cells)
                    else:
                        alike.append({**names, "timestep": step, **cells})
            rows += [row for step in sorted(by_step) for row in by_step[step]]
    columns = dict.fromkeys(["run", "group", "timestep", *(name for row in rows for name in row)])
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(rows)


def _as_text(text: str) -> str:
    """Keeps a spreadsheet from running a run's name as a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
