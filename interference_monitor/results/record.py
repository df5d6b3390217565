"""The run record: a history on disk, one line of JSON per window. See docs/record.md."""

import base64
import glob
import itertools
import json
import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from interference_monitor.results.episodes import Group
from interference_monitor.results.history import History, RunInfo, packed_type

if TYPE_CHECKING:  # Reading a record does not wait for torch.
    from interference_monitor.results.windows import Window

FORMAT = "interference-monitor record"
VERSION = 1

_COUNTS = ("updates", "monitor_seconds", "total_seconds")
_FILE_NAME = re.compile(r"([\w-]+)\.(\d+)\.jsonl")


class RecordWriter:
    """Appends to a file of its own, so nothing that is already in the folder can be harmed."""

    def __init__(self, folder: Path, name: str, info: RunInfo) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._written: dict[str, Any] = {}
        for part in itertools.count(max(_parts(folder, name), default=0) + 1):
            self.path = folder / f"{name}.{part}.jsonl"
            try:
                self.path.touch(exist_ok=False)
            except FileExistsError:
                continue
            break
        self._append({"format": FORMAT, "version": VERSION}, info)

    def write_window(self, window: Window, info: RunInfo) -> None:
        entry: dict[str, Any] = {"updates": base64.b64encode(window.packed).decode()}
        entry |= {"window": _to_json(window.columns), "worst": window.worst_in_words}
        entry |= {"episodes": window.episodes}
        self._append(
            entry | ({} if window.replaces is None else {"replaces": window.replaces}), info
        )

    def write_evaluation(self, evaluation: dict[str, float], info: RunInfo) -> None:
        self._append({"evaluation": _to_json(evaluation)}, info)

    def write_totals(self, info: RunInfo) -> None:
        self._append({}, info)

    def _append(self, entry: dict[str, Any], info: RunInfo) -> None:
        before, self._written = self._written, vars(info)
        changed = {key: value for key, value in vars(info).items() if before.get(key) != value}
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry | {"info": changed}) + "\n")


def read_record(path: str | os.PathLike[str], name: str = "interference") -> History:
    """Open a record file, or all the records called `name` in a run's folder as one history.

    The run may still be going or may have been killed. A cut-off last line is skipped, and so is
    a file that cannot be read beside others that can; `info.notes` then says so.
    """
    path = Path(path).expanduser()
    files = [file for _, file in sorted(_parts(path, name).items())] if path.is_dir() else [path]
    if not files:
        found = [f"{folder.relative_to(path)}: {other}" for folder, other in find_records(path)]
        hint = f" It has, by folder and name, {found[:10]}." if found else ""
        raise FileNotFoundError(f"{path} holds no record called {name}.<number>.jsonl.{hint}")
    history, earlier, errors = History(), None, []
    for file in files:
        try:
            earlier = _read_part(file, history, earlier)
        except (OSError, ValueError) as error:
            errors.append(error)
    if len(errors) == len(files):
        raise errors[0]
    for problem in errors:
        history.note(f"Left out: {problem}")
    return history


def _read_part(file: Path, history: History, earlier: RunInfo | None) -> RunInfo:
    """Add `file` to `history`. Takes and returns what to add to its monitor's own counts."""
    entries = _entries(file)
    try:
        start = RunInfo(**entries[0]["info"])
        if earlier is None or not start.updates:  # A monitor that is new to this folder.
            so_far = history.info
            earlier = replace(
                so_far, **{n: getattr(so_far, n) - getattr(start, n) for n in _COUNTS}
            )
        _extend(history, earlier, entries)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{file} cannot be read: {error}") from error
    return earlier


def _to_json(columns: dict[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in columns.items()}


def _from_json(columns: dict[str, float | None]) -> dict[str, float]:
    return {name: math.nan if value is None else value for name, value in columns.items()}


def find_records(root: Path) -> list[tuple[Path, str]]:
    """The folder and the name of each record at or below `root`."""
    # Unlike `Path.rglob`, this follows links to folders.
    files = (root / name for name in glob.iglob("**/*.jsonl", root_dir=root, recursive=True))
    matches = ((file, _FILE_NAME.fullmatch(file.name)) for file in files)
    return sorted({(file.parent, match[1]) for file, match in matches if match})


def _parts(folder: Path, name: str) -> dict[int, Path]:
    matches = ((file, _FILE_NAME.fullmatch(file.name)) for file in folder.iterdir())
    return {int(match[2]): file for file, match in matches if match and match[1] == name}


def _entries(file: Path) -> list[dict[str, Any]]:
    entries: list[Any] = []
    broken: tuple[int, bytes] | None = None
    with file.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            if line.isspace():
                continue
            if broken and entries:
                raise ValueError(f"{file} is damaged at line {broken[0]}.")
            if broken:
                break
            try:
                entries.append(json.loads(line))
            except ValueError:
                broken = number, line
    if not (entries and isinstance(entries[0], dict) and entries[0].get("format") == FORMAT):
        problem = "not a run record" if entries or broken else "empty"
        if broken and not entries and broken[1].startswith(b'{"format"'):
            problem = "cut off in its first line"
        raise ValueError(f"{file} is {problem}.")
    if entries[0].get("version") != VERSION:
        raise ValueError(
            f"{file} has format version {entries[0].get('version')}, and this release reads "
            f"version {VERSION}. Upgrade interference-monitor."
        )
    return [*entries, {"info": {}, "cut_off": file.name}] if broken else entries


def _extend(history: History, earlier: RunInfo, entries: list[dict[str, Any]]) -> None:
    """Add one file's entries, counting on from the `earlier` monitors of the same folder."""
    info = RunInfo(**{key: value for entry in entries for key, value in entry["info"].items()})
    if history.info.blocks and info.blocks and history.info.blocks != info.blocks:
        raise ValueError(
            f"its blocks {info.blocks} differ from {history.info.blocks} before it. "
            "`read_record` opens this file alone."
        )
    if name := entries[-1].get("cut_off"):
        info.notes.append(f"{name} is cut off in its last line, so one window may be missing.")
    packed = (base64.b64decode(entry.pop("updates", ""), validate=True) for entry in entries)
    stored = packed_type(len(info.blocks))
    for updates in [np.frombuffer(part, stored) for part in packed]:  # all, or an error and none
        if earlier.updates:
            updates = updates.copy()
            updates["update"] += earlier.updates
            updates["iteration"] += max(earlier.updates, 0)  # more than there were iterations
        history.add_updates(updates)
    for entry in entries:
        if worst := entry.get("worst"):
            worst["update"] += earlier.updates
        if "window" in entry:
            history.add_window(_from_json(entry["window"]), worst, entry.get("replaces"))
        history.add_episodes(Group(*group) for group in entry.get("episodes", ()))
        if "evaluation" in entry:
            history.add_evaluation(_from_json(entry["evaluation"]))
    history.info = replace(
        info,
        blocks=info.blocks or history.info.blocks,
        notes=list(dict.fromkeys(history.info.notes + info.notes)),
        longest_iteration=max(earlier.longest_iteration, info.longest_iteration),
        incidents=info.incidents | earlier.incidents,
        raised=info.raised | earlier.raised,
        was_pretrained=earlier.was_pretrained
        if info.was_pretrained is None
        else info.was_pretrained,
        diverged=earlier.diverged or info.diverged,
        **{name: getattr(earlier, name) + getattr(info, name) for name in _COUNTS},
    )
