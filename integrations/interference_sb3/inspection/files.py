"""Finds checkpoints, and the files that SB3's callbacks and RL Zoo write beside them."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

type PathLike = str | os.PathLike[str]

_PERIODIC = re.compile(r"(.*)_(\d+_steps)")
_LARGE_BYTES = 2**20


@dataclass(frozen=True)
class Files:
    """One checkpoint's."""

    model: Path
    buffer: Path | None
    vecnormalize: Path | None
    zoo: Path | None
    """The folder in which RL Zoo keeps the run's `config.yml` and `args.yml`."""


class Skimmed(io.BufferedReader):
    """A pickle whose large arrays get their shapes but no data, which takes no time or memory."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))

    def readinto(self, array: Any, /) -> int:
        if len(array) < _LARGE_BYTES:
            return super().readinto(array)
        self.seek(len(array), io.SEEK_CUR)  # Past the end of a cut-off file, the next read fails.
        return len(array)


def find_files(
    paths: Sequence[PathLike], buffer: PathLike | None, vecnormalize: PathLike | None
) -> list[Files]:
    """A given `buffer` or `vecnormalize` serves all checkpoints, in place of their own."""
    if not paths:
        raise ValueError("Name at least one saved model, or a folder of them.")
    given_buffer, given_statistics = (
        None if path is None else _existing(path, ".pkl") for path in (buffer, vecnormalize)
    )
    found = []
    for model in dict.fromkeys(model for path in paths for model in _models_at(path)):
        zoo = _zoo_folder(model)
        buffers, statistics = (_saved_with(model, k) for k in ("replay_buffer", "vecnormalize"))
        if zoo:
            statistics.append(zoo / "vecnormalize.pkl")
            buffers += [model.with_name("replay_buffer.pkl")] * (model.stem == zoo.name)
        own = (next(filter(Path.is_file, names), None) for names in (buffers, statistics))
        own_buffer, own_statistics = own
        found.append(
            Files(model, given_buffer or own_buffer, given_statistics or own_statistics, zoo)
        )
    return found


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Unpickling can fail with any exception. The user gets one line that names the file."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ValueError(
            f"{path} needs the module {error.name}. Install it, or put its folder on PYTHONPATH."
        ) from error
    except Exception as error:
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise ValueError(f"{path} cannot be read as {what}: {cause}.") from error


def _models_at(given: PathLike) -> list[Path]:
    folder = Path(given).expanduser()
    if not folder.is_dir():
        return [_existing(given, ".zip")]
    if models := sorted(folder.glob("*.zip")):
        return models
    if folder.with_name(f"{folder.name}.zip").is_file():  # as RL Zoo names its final model
        return [folder.with_name(f"{folder.name}.zip")]
    deeper = next(folder.glob("*/*.zip"), None) or next(folder.glob("*/*/*.zip"), None)
    hint = f" Name one run's folder, such as {deeper.parent}." if deeper else ""
    raise FileNotFoundError(f"{folder} has no .zip file.{hint}")


def _existing(given: PathLike, suffix: str) -> Path:
    """As in SB3, the suffix may be left out."""
    path = Path(given).expanduser()
    for candidate in (path, Path(f"{path}{suffix}")):
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(f"There is no file {path}.")


def _zoo_folder(model: Path) -> Path | None:
    folders = (config.parent for config in sorted(model.parent.glob("*/config.yml")))
    return next((folder for folder in folders if (folder / "args.yml").is_file()), None)


def _saved_with(model: Path, kind: str) -> list[Path]:
    """Where `CheckpointCallback` would have put it."""
    parts = _PERIODIC.fullmatch(model.stem)
    return [model.with_name(f"{parts[1]}_{kind}_{parts[2]}.pkl")] if parts else []
