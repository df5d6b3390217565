"""Gathers measurements into windows and hands them to the history, the record and TensorBoard."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from interference_monitor.estimator import Measurements
from interference_monitor.history import History, pack
from interference_monitor.record import RecordWriter
from interference_monitor.tensorboard import write_window
from interference_monitor.windows import WindowSummariser


class Output:
    """A run's record and events. If they cannot be written any more, training still goes on."""

    def __init__(
        self,
        history: History,
        name: str,
        folder: str | os.PathLike[str] | None,
        writer: SummaryWriter | None,
    ) -> None:
        self.history, self.name = history, name
        self.record = RecordWriter(Path(folder).absolute(), name, history.info) if folder else None
        self.writer = writer

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.record = self.writer = None
            note = f"Writing stopped ({error}). The history in memory is complete."
            self.history.info.notes.append(note)
            warnings.warn(f"{self.name}: {note}", RuntimeWarning, stacklevel=2)


class Log:
    """The windows of one stretch of training. They end at multiples of `width`."""

    def __init__(self, output: Output, width: int) -> None:
        self._output, self._history, self._width = output, output.history, width
        self._summarise = WindowSummariser()
        self._parts: list[Measurements] = []
        self._rows: list[np.ndarray] = []
        self.window_end: float = math.inf

    def open_window(self, step: int) -> None:
        self.window_end = -(-step // self._width) * self._width

    def add(self, measured: Measurements) -> None:
        if measured.updates:
            rows = pack(measured)
            self._history.add_rows(rows)
            self._rows.append(rows)
            self._parts.append(measured)

    def close_window(self, step: int) -> None:
        """Write the open window at its end, or at `step` if training stopped before that."""
        parts, rows, step = self._parts, self._rows, int(min(step, self.window_end))
        self._parts, self._rows, self.window_end = [], [], math.inf
        if not parts:
            return
        blocks = self._history.info.blocks
        window = self._summarise(step, parts, blocks)
        self._history.add_window(window.columns)
        output = self._output
        with output.writing():
            if output.record:
                output.record.write(np.concatenate(rows), window.columns)
            if output.writer:
                write_window(output.writer, output.name, blocks, window)

    def close(self, step: int) -> None:
        self.close_window(step)
        with self._output.writing():
            if self._output.record:
                self._output.record.write_totals()
