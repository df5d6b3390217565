"""The file by which a resumed run finds its own earlier evaluations, and no other run's.

A folder does not tell whose they are, because SB3 resumes into the newest one. So between its
evaluations a run writes marks: digests of things that only its later checkpoints can hold.
A checkpoint that shows a mark descends from every evaluation above it.
"""

import json
import uuid
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

type Evaluation = dict[str, float]


class Trail:
    """Appends to a file of its own. It is made at the first mark, and starts with `earlier`."""

    def __init__(self, folder: Path, name: str, earlier: Iterable[Evaluation]) -> None:
        self.folder = folder
        self._path = folder / f"{name}.{uuid.uuid4().hex}.trail"
        self._unwritten: list[dict[str, Any]] = [{"evaluation": row} for row in earlier]
        self._has_evaluations = bool(self._unwritten)

    def add_evaluation(self, evaluation: Evaluation) -> None:
        self._unwritten.append({"evaluation": evaluation})
        self._has_evaluations = True

    def add_mark(self, mark: str) -> None:
        """A full disk costs a resumed run some of its past, and nothing else."""
        if not self._has_evaluations:
            return
        entries, self._unwritten = [*self._unwritten, {"mark": mark}], []
        with suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)


def own_evaluations(folders: Iterable[Path], name: str, marks: Collection[str]) -> list[Evaluation]:
    """The evaluations that a checkpoint with these `marks` descends from."""
    files = (file for folder in folders for file in folder.glob(f"{name}.*.trail"))
    return max((_vouched_for(file, marks) for file in files), key=len, default=[])


def _vouched_for(file: Path, marks: Collection[str]) -> list[Evaluation]:
    evaluations: list[Evaluation] = []
    count = 0
    # A file is good as far as it can be read.
    with suppress(OSError, ValueError, KeyError, TypeError), file.open("rb") as lines:
        for entry in map(json.loads, lines):
            if "evaluation" in entry:
                evaluations.append(entry["evaluation"])
            elif entry["mark"] in marks:
                count = len(evaluations)
    return evaluations[:count]
