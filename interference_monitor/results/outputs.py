"""Gathers measurements into windows and hands them to the history, the record and TensorBoard."""

import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from interference_monitor.evaluation.measurements import Measurements
from interference_monitor.results.history import History, pack
from interference_monitor.results.record import RecordWriter
from interference_monitor.results.tensorboard import write_text, write_window
from interference_monitor.results.windows import WindowSummariser, divergence_in

_LOGGER = logging.getLogger("interference_monitor")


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
        self._returns: list[float] = []
        self.window_end: float = math.inf

    def open_window(self, step: int) -> None:
        self.window_end = -(-step // self._width) * self._width

    def add(self, measured: Measurements) -> None:
        if measured.updates:
            rows = pack(measured)
            self._history.add_rows(rows)
            self._rows.append(rows)
            self._parts.append(measured)

    def add_return(self, episode_return: float) -> None:
        self._returns.append(episode_return)

    def close_window(self, step: int) -> None:
        """Write the open window at its end, or at `step` if training stopped before that."""
        parts, rows, step = self._parts, self._rows, int(min(step, self.window_end))
        self._parts, self._rows, self.window_end = [], [], math.inf
        if not parts:
            return
        blocks = self._history.info.blocks
        window = self._summarise(step, parts, blocks)
        if self._returns:
            window.columns["return"], self._returns = fmean(self._returns), []
        self._history.add_window(window.columns)
        worst = window.worst.describe(blocks) if window.worst else None
        if worst:
            self._history.add_worst(worst)
        self._announce_divergence(window.columns)
        output = self._output
        with output.writing():
            if output.record:
                output.record.write(np.concatenate(rows), window.columns, worst)
            if output.writer:
                write_window(output.writer, output.name, blocks, window)

    def close(self, step: int, summarise: Callable[[], object]) -> None:
        self.close_window(step)
        output = self._output
        with output.writing():
            if output.record:
                output.record.write_totals()
            if output.writer:
                write_text(output.writer, f"{output.name}/summary", str(summarise()), step)

    def _announce_divergence(self, columns: dict[str, float]) -> None:
        """Through `logging`, which unlike a warning cannot be turned into an error."""
        info = self._history.info
        if not info.diverged and (evidence := divergence_in(columns)):
            info.diverged = True
            message = "%s: divergence by timestep %d: %s Training goes on."
            _LOGGER.warning(message, self._output.name, columns["timestep"], evidence)
