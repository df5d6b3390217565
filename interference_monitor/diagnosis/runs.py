"""Run records from disk, with the seeds of one experiment grouped."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from interference_monitor.diagnosis.findings import Table
from interference_monitor.diagnosis.summary import Summary, summarise
from interference_monitor.results.history import History, latest_branch
from interference_monitor.results.record import find_records, read_record

_LARGE = 300_000_000  # bytes of records from which more processes pay off
_MAX_PROCESSES = 8
_SEED = re.compile(r"[-_./]?seed[-_=]?\d+", re.IGNORECASE)
_RUN_NUMBER = re.compile(r"_\d+(?= \(|$)")


@dataclass(frozen=True)
class Run:
    """All but the table of updates, which for many long runs would not fit in memory."""

    label: str
    summary: Summary
    windows: Table
    evaluations: Table | None

    @property
    def notes(self) -> list[str]:
        steps = self.windows["timestep"]
        went_back = "Timesteps repeat, as after resuming a checkpoint. Plots show the last attempt."
        return self.summary.info.notes + [went_back] * bool((np.diff(steps) <= 0).any())

    def curve(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Timesteps and values, empty if not measured. Gaps from divergence stay NaN."""
        table = self.windows
        if column.startswith("greedy/"):
            table, column = self.evaluations or {}, column.removeprefix("greedy/")
        if column == "dormant":
            layers = [values for name, values in table.items() if name.startswith("dormant/")]
            table = table | ({column: np.max(layers, axis=0)} if layers else {})
        if column not in table:
            return np.empty(0), np.empty(0)
        table = latest_branch(
            {n: table[n] for n in ("timestep", "nonfinite", column) if n in table}
        )
        shown = np.isfinite(table[column]) | (table.get("nonfinite", 0) > 0)
        return table["timestep"][shown], table[column][shown]


@dataclass(frozen=True)
class Group:
    label: str
    runs: list[Run]

    def curve(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Timesteps, and a row of values for each seed: NaN where that seed has none."""
        curves = [curve for run in self.runs if len((curve := run.curve(column))[0])]
        if not curves:
            return np.empty(0), np.empty((1, 0))
        steps = np.unique(np.concatenate([steps for steps, _ in curves]))
        return steps, np.array([np.interp(steps, *c, left=np.nan, right=np.nan) for c in curves])


def load_runs(roots: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """The runs at or below `roots`, and a message for each record that could not be read."""
    names_in: dict[Path, list[str]] = {}
    for root in (root.expanduser().resolve() for root in roots):
        if not root.is_dir():
            raise NotADirectoryError(f"{root} is no folder. Name a run's folder, or one above it.")
        records = find_records(root)
        if not records:
            raise FileNotFoundError(
                f"{root} holds no run record. Train with the callback and `tensorboard_log`."
            )
        for folder, name in records:
            names_in[folder] = sorted({name, *names_in.get(folder, [])})
    base = Path(os.path.commonpath([folder.parent for folder in names_in]))
    cases = [(base, *case) for case in sorted(names_in.items())]
    if sum(file.lstat().st_size for folder in names_in for file in folder.glob("*.jsonl")) < _LARGE:
        results = [_read_folder(*case) for case in cases]
    else:
        with ProcessPoolExecutor(min(os.cpu_count() or 1, _MAX_PROCESSES)) as pool:
            results = list(pool.map(_read_folder, *zip(*cases, strict=True)))
    runs = [run for found, _ in results for run in found]
    problems = [problem for _, found in results for problem in found]
    if not runs:
        raise ValueError(" ".join(problems))
    return runs, problems


def group_seeds(runs: Sequence[Run]) -> list[Group]:
    """Runs belong together if their settings agree and their names do but for a seed's number."""
    by_key: dict[tuple[str, tuple[tuple[str, str], ...], int], list[Run]] = {}
    repeats: Counter[object] = Counter()
    for run in runs:
        setup = dict(run.summary.info.setup)
        seed = setup.pop("seed", run.label)
        stem = _SEED.sub("", run.label)
        # SB3 numbers all runs alike, so only known settings can tell that these are seeds.
        stem = (_RUN_NUMBER.sub("", stem) if setup else stem).strip("/") or "run"
        key = stem, tuple(setup.items())
        # Runs with the same seed differ in something that the record does not know.
        repeats[key, seed] += 1
        by_key.setdefault((*key, repeats[key, seed]), []).append(run)
    groups = []
    for (stem, settings, _), members in by_key.items():
        rivals = [dict(other) for name, other, _ in by_key if name == stem]
        own = [f"{k}={v[:40]}" for k, v in settings if any(rival.get(k) != v for rival in rivals)]
        label = members[0].label if len(members) == 1 else f"{stem}, {len(members)} seeds"
        groups.append(Group(f"{label} ({', '.join(own[:3])})" if own else label, members))
    return groups


def _read_folder(base: Path, folder: Path, names: list[str]) -> tuple[list[Run], list[str]]:
    histories, problems = {}, []
    for name in names:
        try:
            histories[name] = read_record(folder, name)
        except (OSError, ValueError) as error:
            problems.append(f"Left out: {error}")
    return _runs_of(folder.relative_to(base).as_posix(), histories), problems


def _runs_of(label: str, histories: dict[str, History]) -> list[Run]:
    """A folder's record of forgetting goes with each of its records of interference."""
    greedy = {name: history for name, history in histories.items() if not history.info.td_error}
    main = greedy.get("forgetting")
    shown = main or next(iter(greedy.values()), None)
    monitored = {name: history for name, history in histories.items() if name not in greedy}
    return [
        Run(
            label if name == "interference" else f"{label} ({name})",
            summarise(history, main),
            history.windows,
            shown.evaluations if shown else None,
        )
        for name, history in (monitored or greedy).items()
    ]
