"""Gathers measurements into windows and hands them to the history, the record and TensorBoard."""

import math
import warnings
from pathlib import Path

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from interference_monitor.estimator import Measurements
from interference_monitor.history import History, pack
from interference_monitor.record import RecordWriter
from interference_monitor.tensorboard import write_window
from interference_monitor.windows import WindowSummariser


class Log:
    """The output of one stretch of training. Windows end at multiples of `width`."""

    def __init__(
        self,
        history: History,
        name: str,
        width: int,
        folder: Path | None = None,
        writer: SummaryWriter | None = None,
    ) -> None:
        self._history, self._name, self._width = history, name, width
        self._record = RecordWriter(folder, name, history.info) if folder else None
        self._writer = writer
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
        try:
            if self._record:
                self._record.write(np.concatenate(rows), window.columns)
            if self._writer:
                write_window(self._writer, self._name, blocks, window)
        except OSError as error:
            self._give_up_writing(error)

    def close(self, step: int) -> None:
        self.close_window(step)
        try:
            if self._record:
                self._record.write_totals()
        except OSError as error:
            self._give_up_writing(error)

    def _give_up_writing(self, error: OSError) -> None:
        self._record = self._writer = None
        note = f"Writing stopped ({error}). The history in memory is complete."
        self._history.info.notes.append(note)
        warnings.warn(f"{self._name}: {note}", RuntimeWarning, stacklevel=2)
