"""A study on disk. A run's folder appears whole or not at all, so a kill loses no finished run."""

import itertools
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from interference_monitor.studies.spec import Setting, Spec, identity

FORMAT = "interference-monitor study"
VERSION = 1
_MANIFEST, _RESULT, _LOCK, _UNFINISHED = "study.json", "result.json", ".lock", ".unfinished"


@dataclass(frozen=True)
class Result:
    status: Literal["finished", "diverged", "failed"]
    figures: dict[str, float] = field(default_factory=dict)
    """Finite numbers only. What was not measured is absent."""
    cpu_seconds: float | None = None
    error: str | None = None
    sources: dict[str, str] = field(default_factory=dict)
    """Digests of the code that made the run, by module."""


class StudyFolder:
    """Takes any spec that has every run whose result is stored, and refuses the others."""

    def __init__(self, path: Path, spec: Spec) -> None:
        self.path = path
        self._names = self._stored_names(spec) if (path / _MANIFEST).exists() else {}
        taken = [*self._names.values(), *(folder.name for folder in path.glob("runs/[0-9]*-*"))]
        numbers = itertools.count(1 + max((int(n.partition("-")[0]) for n in taken), default=0))
        for setting in spec.settings:
            if setting.identity not in self._names:
                slug = re.sub(r"[^\w=.+-]+", "_", setting.label, flags=re.ASCII)[:80].strip("_.")
                self._names[setting.identity] = f"{next(numbers)}-{slug}"
        entries = [
            {"folder": self._names[s.identity], "values": s.values, "seeds": s.seeds}
            for s in spec.settings
        ]
        manifest = {"format": FORMAT, "version": VERSION, "trial": spec.trial}
        manifest |= {"code": spec.code, "settings": entries}
        (path / _UNFINISHED).mkdir(exist_ok=True)
        (path / _UNFINISHED / _MANIFEST).write_text(json.dumps(manifest, indent=1), "utf-8")
        (path / _UNFINISHED / _MANIFEST).replace(path / _MANIFEST)

    def of_setting(self, setting: Setting) -> Path:
        return self.path / "runs" / self._names[setting.identity]

    def of_run(self, setting: Setting, seed: int) -> Path:
        return self.of_setting(setting) / f"seed-{seed}"

    def result(self, setting: Setting, seed: int) -> Result | None:
        return _read_result(self.of_run(setting, seed))

    def store(
        self, setting: Setting, seed: int, result: Result, files: Mapping[str, bytes]
    ) -> None:
        unfinished, run = self.path / _UNFINISHED / "run", self.of_run(setting, seed)
        shutil.rmtree(unfinished, ignore_errors=True)
        for name, content in {**files, _RESULT: json.dumps(asdict(result)).encode()}.items():
            (unfinished / name).parent.mkdir(parents=True, exist_ok=True)
            (unfinished / name).write_bytes(content)
        run.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(run, ignore_errors=True)  # a failed attempt
        unfinished.rename(run)

    def _stored_names(self, spec: Spec) -> dict[str, str]:
        stored = _read_manifest(self.path / _MANIFEST)
        is_same_trial = (stored["trial"], stored.get("code")) == (spec.trial, spec.code)
        seeds = {setting.identity: setting.seeds for setting in spec.settings}
        for old in stored["settings"]:
            kept = seeds.get(identity(old["values"]), []) if is_same_trial else []
            runs = self.path / "runs" / old["folder"]
            results = {n: _read_result(runs / f"seed-{n}") for n in {*old["seeds"]} - {*kept}}
            if lost := sorted(n for n, r in results.items() if r and r.status != "failed"):
                change = f"it also had the seeds {lost}" if kept else _changes(old["values"], spec)
                if not is_same_trial:
                    change = f"its trial was {stored['trial']}, with other code"
                raise ValueError(
                    f"{self.path} holds the results of another spec: {change}. A study can only "
                    "gain settings and seeds. Choose another --out."
                )
        settings = stored["settings"] if is_same_trial else []
        return {identity(old["values"]): old["folder"] for old in settings}


@contextmanager
def open_folder(path: Path, spec: Spec) -> Iterator[StudyFolder]:
    """For one command at a time."""
    path.mkdir(parents=True, exist_ok=True)
    if not (path / _MANIFEST).exists():
        for name in ("runs", "report.html", "results.csv"):
            if (path / name).exists():
                raise ValueError(f"{path} is no study, but has a {name}. Choose another --out.")
    try:
        lock = FileLock(path / _LOCK).acquire(timeout=0)
    except Timeout:
        raise ValueError(f"Another command is running a study in {path}.") from None
    with lock:
        try:
            yield StudyFolder(path, spec)
        finally:
            shutil.rmtree(path / _UNFINISHED, ignore_errors=True)


def _read_manifest(file: Path) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(file.read_bytes())
        version = stored["version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} cannot be read ({error!r}). Choose another --out.") from None
    if version != VERSION:
        raise ValueError(f"{file} has the format {version}. Upgrade interference-monitor.")
    return stored


def _read_result(run: Path) -> Result | None:
    file = run / _RESULT
    try:
        return Result(**json.loads(file.read_bytes())) if file.exists() else None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file} is damaged ({error}). Delete it to repeat that run.") from None


def _changes(old: Mapping[str, Any], spec: Spec) -> str:
    """From the nearest of the spec's settings."""
    differences = [
        [name for name in {**old, **new} if repr(old.get(name)) != repr(new.get(name))]
        for new in (setting.values for setting in spec.settings)
    ]
    fewest = min(differences, key=len)
    return ", ".join(f"`{name}` was {old.get(name, 'not set')}" for name in fewest)
