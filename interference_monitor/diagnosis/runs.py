"""Run records from disk, with the seeds of one experiment grouped."""

from __future__ import annotations  # Sphinx would evaluate them, and matplotlib is optional.

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from interference_monitor.diagnosis.summary import Summary, summarise
from interference_monitor.results.history import History, Table, latest_branch
from interference_monitor.results.record import find_records, read_record

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure

_MATCHED_SHARE = 0.2
_SHOWN = 40  # characters of a setting in a label
# A record that could not learn its task's name has the observation space in its place.
_SPACE = re.compile(r"(Box|Dict|Discrete|MultiBinary|MultiDiscrete)\(")
_TASK_ID = re.compile(r"<([\w/:.-]+-v\d+)>")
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
    def goes_back(self) -> bool:
        return bool((np.diff(self.windows["timestep"]) <= 0).any())

    @property
    def task(self) -> str:
        """Its id, if it has one."""
        task = self.summary.info.setup.get("task", "")
        return found[1] if (found := _TASK_ID.search(task)) else task

    @property
    def hides_its_task(self) -> bool:
        return not self.task or bool(_SPACE.match(self.task))

    @cached_property
    def span(self) -> tuple[int, int] | None:
        """The timesteps of the first and the last point. A resumed run's first may be late."""
        steps = max((self.curve(column)[0] for column in ("tail", "greedy/return")), key=len)
        return (int(steps[0]), int(steps[-1])) if len(steps) else None

    def covers(self, timestep: int) -> bool:
        return self.span is not None and self.span[0] <= timestep <= self.span[1]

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


def plot(
    history: History, greedy: History | None = None, figure: Figure | SubFigure | None = None
) -> Figure:
    """Draw a run's return, interference, Q with its bounds, and layers, with the findings marked.

    It needs the `report` extra.

    :param greedy: the same run's history of forgetting, as for `summarise`.
    :param figure: an empty figure or subfigure to draw in, such as `pyplot.figure()` for a window.
    """
    from interference_monitor.diagnosis import run_plot  # noqa: PLC0415 (matplotlib is optional)

    evaluations = greedy.evaluations if greedy else None
    drawn: Figure = run_plot.draw(
        Run("", summarise(history, greedy), history.windows, evaluations), figure
    )
    return drawn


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
    results = [_read_folder(base, *case) for case in sorted(names_in.items())]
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
        # SB3 numbers all runs alike, so the task must be known to tell that these are seeds.
        stem = (stem if run.hides_its_task else _RUN_NUMBER.sub("", stem)).strip("/") or "run"
        key = stem, tuple(setup.items())
        # Runs with the same seed differ in something that the record does not know.
        repeats[key, seed] += 1
        by_key.setdefault((*key, repeats[key, seed]), []).append(run)
    groups = []
    for (stem, settings, _), members in by_key.items():
        rivals = [dict(other) for name, other, _ in by_key if name == stem]
        own = [
            f"{name}={_what_differs(value, others)}"
            for name, value in settings
            if (others := {rival.get(name, "") for rival in rivals} - {value})
        ]
        label = members[0].label if len(members) == 1 else f"{stem}, {len(members)} seeds"
        groups.append(Group(f"{label} ({', '.join(own[:3])})" if own else label, members))
    return groups


def matched_spans(runs: Sequence[Run]) -> list[tuple[int, int]]:
    """The fewest spans of timesteps such that each run covers one of them, earliest first.

    A span is the last fifth of the run that ends first, less any part that another run lacks.
    There is just one, unless a resumed run starts after another has ended.
    """
    extents = sorted((run.span for run in runs if run.span), key=lambda span: span[1])
    spans: list[tuple[int, int]] = []
    for first, end in extents:
        if not spans or first > spans[-1][1]:
            starts = (start for start, last in extents if start <= end <= last)
            spans.append((max(round((1 - _MATCHED_SHARE) * end), *starts), end))
    return spans


def _what_differs(value: str, others: set[str]) -> str:
    """A long value from the word in which it first differs, such as a task inside its wrappers."""
    shared = os.path.commonprefix([value, *others])  # noqa: RUF071 (these are no paths)
    start = len(re.sub(r"[\w.+-]*$", "", shared)) if len(value) > _SHOWN else 0
    rest = value[start:].rstrip(">") if start else value
    return ("…" if start else "") + rest[:_SHOWN] + ("…" if len(rest) > _SHOWN else "")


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
