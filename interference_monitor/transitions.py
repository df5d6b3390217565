"""A batch of transitions, with array or dict observations."""

import os
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

type Observations = np.ndarray | dict[str, np.ndarray]

FILE_VERSION = 1
_KEY_SEPARATOR = "/"


class Transitions:
    """Rows of (observation, action, reward, next observation, terminated), as NumPy arrays.

    `terminated` is true where the episode really ended, not where a time limit cut it.

    N-step rows have one reward per step in `rewards` (rows, n), of which the first `steps`
    count; `next_observations` and `terminated` then belong to the last of those steps.
    """

    def __init__(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        terminated: Any,
        steps: Any = None,
    ) -> None:
        self.observations = as_observations("observations", observations)
        self.actions = _numbers("actions", actions)
        self.rewards = _numbers("rewards", rewards)
        self.next_observations = as_observations("next_observations", next_observations)
        self.terminated = _flags(_one_per_row("terminated", terminated))
        self.steps = None if steps is None else _one_per_row("steps", steps)
        if self.steps is None:
            self.rewards = _one_per_row("rewards", self.rewards)
        elif self.rewards.ndim != 2:
            raise ValueError("With `steps`, `rewards` must have the shape (rows, n).")
        self._check_shapes()

    def __len__(self) -> int:
        return len(self.rewards)

    def __getitem__(self, rows: slice | np.ndarray) -> Transitions:
        return self.map(lambda column: column[rows])

    def __repr__(self) -> str:
        return f"<Transitions: {len(self)} rows>"

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns().values())

    @property
    def discrete_actions(self) -> np.ndarray | None:
        """One integer for each row, if that is what the actions are."""
        is_single = self.actions.dtype.kind in "iu" and self.actions.size == len(self)
        return self.actions.reshape(-1) if is_single else None

    def columns(self) -> dict[str, np.ndarray]:
        """Every array by name; those of dict observations as `observations/<key>`."""
        columns = {}
        for name, value in vars(self).items():
            if isinstance(value, dict):
                columns.update({name + _KEY_SEPARATOR + key: part for key, part in value.items()})
            elif value is not None:
                columns[name] = value
        return columns

    @staticmethod
    def from_columns(columns: Mapping[str, np.ndarray]) -> Transitions:
        """The inverse of `columns`."""
        fields: dict[str, Any] = {}
        for column_name, column in columns.items():
            name, nested, key = column_name.partition(_KEY_SEPARATOR)
            if nested:
                fields.setdefault(name, {})[key] = column
            else:
                fields[name] = column
        return Transitions(**fields)

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Transitions:
        """Apply `function` to every array."""
        return Transitions.from_columns(
            {name: function(part) for name, part in self.columns().items()}
        )

    def replace(self, **fields: Any) -> Transitions:
        """The same rows with some fields exchanged."""
        return Transitions(**{**vars(self), **fields})

    @staticmethod
    def concatenate(batches: Sequence[Transitions]) -> Transitions:
        return Transitions.from_columns(join_observations(batch.columns() for batch in batches))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a compressed NumPy archive at exactly `path`; a failed write leaves the old one."""
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(path.name + ".part")
        arrays: dict[str, Any] = {"version": FILE_VERSION, **self.columns()}
        with unfinished.open("wb") as file:
            np.savez_compressed(file, **arrays)
        unfinished.replace(path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Transitions:
        """Read what `save` wrote, or an `np.savez` archive with the constructor's names."""
        try:
            with open(path, "rb") as file, np.load(file, allow_pickle=False) as archive:
                columns = dict(archive)
            version = int(columns.pop("version", FILE_VERSION))
            if version <= FILE_VERSION:
                return Transitions.from_columns(columns)
        except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is not a file of transitions: {error}") from error
        raise ValueError(f"{path} has the newer format {version}. Upgrade interference-monitor.")

    def first_nonfinite(self) -> tuple[int, str] | None:
        """The first transition with NaN or infinity, and the name of that column."""
        found = []
        for name, column in self.columns().items():
            if column.dtype.kind == "f" and not (finite := np.isfinite(column)).all():
                broken = ~finite.reshape(len(self), -1).all(axis=1)
                if name.startswith("next_"):  # It means nothing after an episode's end.
                    broken &= ~self.terminated
                found += [(int(broken.argmax()), name)] if broken.any() else []
        return min(found, key=lambda place: place[0], default=None)

    def check_finite(self, name: str) -> None:
        """Refuse NaN and infinity, which would later read as a diverged network."""
        if place := self.first_nonfinite():
            raise ValueError(f"`{name}`: row {place[0]} of {place[1]} is not finite.")

    def _check_shapes(self) -> None:
        lengths = {name: len(column) for name, column in self.columns().items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"Every array needs one row per transition, but got {lengths}.")
        shapes, next_shapes = (
            map_observations(np.shape, part) for part in (self.observations, self.next_observations)
        )
        if shapes != next_shapes:
            raise ValueError(
                f"`observations` {shapes} and `next_observations` {next_shapes} differ in shape."
            )


def map_observations(function: Callable[..., Any], *observations: Any) -> Any:
    """Apply `function` to arrays, or key by key to dicts of arrays.

    >>> map_observations(max, {"a": 1, "b": 5}, {"a": 2, "b": 3})
    {'a': 2, 'b': 5}
    """
    if isinstance(observations[0], dict):
        return {key: function(*(part[key] for part in observations)) for key in observations[0]}
    return function(*observations)


def join_observations(parts: Iterable[Any]) -> Any:
    """Concatenate arrays, or dicts of arrays key by key."""
    return map_observations(lambda *arrays: np.concatenate(arrays), *parts)


def as_observations(name: str, value: Any) -> Observations:
    """An array or a dict of arrays, also from a list of rows."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        value = {key: [row[key] for row in value] for key in value[0]}
    observations: Observations = map_observations(lambda part: _numbers(name, part), value)
    return observations


def _numbers(name: str, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise ValueError(
            f"`{name}` must be an array of numbers with one row per transition, "
            f"but has type {array.dtype} and shape {array.shape}."
        )
    return array


def _one_per_row(name: str, value: Any) -> np.ndarray:
    array = _numbers(name, value)
    if array.size != len(array):
        raise ValueError(f"`{name}` needs one value per transition, but has shape {array.shape}.")
    return array.reshape(-1)


def _flags(values: np.ndarray) -> np.ndarray:
    flags = values.astype(bool, copy=False)
    if flags is not values and (flags != values).any():
        raise ValueError("`terminated` must hold only true and false, or 1 and 0.")
    return flags
