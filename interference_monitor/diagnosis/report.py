"""`interference-monitor report`: records in, one page and optionally a CSV file out."""

import csv
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from interference_monitor.diagnosis.page import document, sections
from interference_monitor.diagnosis.runs import Group, group_seeds, load_runs


def write_report(folders: Sequence[Path], page: Path, table: Path | None = None) -> list[str]:
    """Returns a message for each record that was left out, or read in spite of a flaw."""
    for path in filter(None, (page, table)):
        if path.suffix == ".jsonl" or "tfevents" in path.name or page == table:
            raise ValueError(f"Writing to {path} would overwrite other data. Choose another file.")
    runs, problems = load_runs(folders)
    groups = group_seeds(runs)
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(document("Interference report", sections(groups, problems)), encoding="utf-8")
    if table is not None:
        write_csv(table, _points(groups), ["run", "group", "timestep"])
    notes = ((run.label, note) for run in runs for note in run.summary.info.notes)
    return problems + [f"{label}: {note}" for label, note in notes if ".jsonl" in note]


def write_csv(path: Path, rows: Sequence[Mapping[str, object]], first: Sequence[str]) -> None:
    """With the columns `first` in front. What a row lacks is an empty cell."""
    columns = dict.fromkeys([*first, *(name for row in rows for name in row)])
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file)
        writer.writerow(map(_inert, columns))
        writer.writerows([_inert(row.get(name)) for name in columns] for row in rows)


def _points(groups: Sequence[Group]) -> list[dict[str, object]]:
    """A row per run and timestep."""
    rows: list[dict[str, object]] = []
    for group in groups:
        for run in group.runs:
            names = {"run": run.label, "group": group.label}
            greedy = {f"greedy/{name}": column for name, column in (run.evaluations or {}).items()}
            by_step: dict[int, list[dict[str, object]]] = {}
            for table, steps in ((run.windows, "timestep"), (greedy, "greedy/timestep")):
                columns = {name: column.tolist() for name, column in table.items()}
                for step, *values in zip(columns.pop(steps, ()), *columns.values(), strict=True):
                    pairs = zip(columns, values, strict=True)
                    cells = {name: value for name, value in pairs if not math.isnan(value)}
                    alike = by_step.setdefault(step, [])
                    if alike and table is greedy:
                        alike[-1].update(cells)
                    else:
                        alike.append({**names, "timestep": step, **cells})
            rows += [row for step in sorted(by_step) for row in by_step[step]]
    return rows


def _inert(cell: object) -> object:
    """Keeps a spreadsheet from running text as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
