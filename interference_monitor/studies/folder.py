"""A study on disk. A run's folder appears whole or not at all, so a kill loses no finished run."""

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


class StudyFolder:
    """Takes a spec that only adds settings or seeds to the stored one, and refuses any other."""

    def __init__(self, path: Path, spec: Spec) -> None:
        self.path = path
        self._names: dict[str, str] = {}
        if (path / _MANIFEST).exists():
            self._continue(spec)
        for setting in spec.settings:
            slug = re.sub(r"[^\w=.+-]+", "_", setting.label, flags=re.ASCII)[:80].strip("_.")
            self._names.setdefault(setting.identity, f"{len(self._names) + 1}-{slug}")
        entries = [
            {"folder": self._names[s.identity], "values": s.values, "seeds": s.seeds}
            for s in spec.settings
        ]
        manifest = {"format": FORMAT, "version": VERSION, "trial": spec.trial, "settings": entries}
        (path / _UNFINISHED).mkdir(exist_ok=True)
        (path / _UNFINISHED / _MANIFEST).write_text(json.dumps(manifest, indent=1), "utf-8")
        (path / _UNFINISHED / _MANIFEST).replace(path / _MANIFEST)

    def of_setting(self, setting: Setting) -> Path:
        return self.path / "runs" / self._names[setting.identity]

    def of_run(self, setting: Setting, seed: int) -> Path:
        return self.of_setting(setting) / f"seed-{seed}"

    def result(self, setting: Setting, seed: int) -> Result | None:
        file = self.of_run(setting, seed) / _RESULT
        try:
            return Result(**json.loads(file.read_bytes())) if file.exists() else None
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{file} is damaged ({error}). Delete it to repeat that run."
            ) from None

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

    def _continue(self, spec: Spec) -> None:
        file = self.path / _MANIFEST
        try:
            stored = json.loads(file.read_bytes())
            if stored["version"] == VERSION:
                self._names = {identity(s["values"]): s["folder"] for s in stored["settings"]}
                change = _first_change(stored, spec)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{file} cannot be read ({error!r}). Choose another --out.") from None
        if stored["version"] != VERSION:
            raise ValueError(
                f"{file} has format {stored['version']}. Upgrade interference-monitor."
            )
        if change and any(self.path.glob(f"runs/*/*/{_RESULT}")):
            raise ValueError(
                f"{self.path} holds the results of another spec: {change}. A study can only gain "
                "settings and seeds. Choose another --out."
            )
        if change:
            self._names = {}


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


def _first_change(stored: dict[str, Any], spec: Spec) -> str | None:
    if stored["trial"] != spec.trial:
        return f"its trial was {stored['trial']}"
    seeds = {setting.identity: setting.seeds for setting in spec.settings}
    for old in stored["settings"]:
        if identity(old["values"]) not in seeds:
            changes = [_changes(old["values"], setting.values) for setting in spec.settings]
            fewest = min(changes, key=len)
            return ", ".join(fewest)
        if lost := set(old["seeds"]) - set(seeds[identity(old["values"])]):
            return f"it also had the seeds {sorted(lost)}"
    return None


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    names = [name for name in {**old, **new} if repr(old.get(name)) != repr(new.get(name))]
    return [f"`{name}` was {old.get(name, 'not set')}" for name in names]
