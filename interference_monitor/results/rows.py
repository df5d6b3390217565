"""A table that grows by rows and is read by columns, again and again."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

Row = Mapping[str, float]


class _Columns(NamedTuple):
    names: tuple[str, ...]
    values: np.ndarray
    """A line for each name."""
    whole: tuple[str, ...]
    """The names at which every row has an integer."""

    def followed_by(self, rows: Sequence[Row]) -> _Columns:
        names, length = tuple(dict.fromkeys(chain(self.names, *rows))), self.values.shape[1]
        values = np.empty((len(names), length + len(rows)))
        values[: len(self.names), :length] = self.values
        values[len(self.names) :, :length] = math.nan
        if rows:
            absent = [math.nan] * len(names)
            values[:, length:].T[:] = [list(map(row.get, names, absent)) for row in rows]
        whole = tuple(
            name
            for name in (self.whole if length else names)
            if all(isinstance(row.get(name), int | np.integer) for row in rows)
        )
        return _Columns(names, values, whole)


class Rows:
    """Turns each row into columns only once, so that a long table is read as fast as it is copied.

    :param always: the columns that even an empty table has.
    """

    def __init__(self, always: tuple[str, ...], rows: Iterable[Row] = ()) -> None:
        self._always, self._rows = always, list(rows)
        self._earlier = _Columns(always, np.empty((len(always), 0)), ())
        """Never includes the last row, which may yet be replaced."""

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, row: Row, replaces: int | None = None) -> bool:
        """Whether it took the place of the last row, as it does if that has this timestep."""
        is_replacing = bool(self._rows) and self._rows[-1]["timestep"] == replaces
        self._rows[len(self._rows) - is_replacing :] = [row]
        return is_replacing

    def after(self, timestep: int) -> Rows:
        return Rows(self._always, (row for row in self._rows if row["timestep"] > timestep))

    def table(self) -> dict[str, np.ndarray]:
        """New arrays, with NaN where a row lacks a name."""
        earlier = self._earlier
        if new := self._rows[earlier.values.shape[1] : -1]:
            self._earlier = earlier = earlier.followed_by(new)
        names, values, whole = earlier.followed_by(self._rows[-1:])
        table = dict(zip(names, values, strict=True))
        return table | {name: table[name].astype(np.int64) for name in whole if self._rows}
