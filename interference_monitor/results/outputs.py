"""Where results go besides memory: the run record, TensorBoard, a logger and the console."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from torch.utils.tensorboard import SummaryWriter

from interference_monitor.results import tags, tensorboard
from interference_monitor.results.history import History
from interference_monitor.results.record import RecordWriter
from interference_monitor.results.windows import Window

_LOGGER = logging.getLogger("interference_monitor")


class HostLogger(Protocol):
    """The logger of the library that trains. Each method returns what went wrong, in words."""

    def write_row(self, step: int, values: dict[str, float]) -> Sequence[str]: ...

    def write_line(self, text: str) -> Sequence[str]: ...


class Outputs:
    """Nothing here raises. If files cannot be written any more, it says so once."""

    def __init__(
        self,
        history: History,
        name: str,
        folder: str | os.PathLike[str] | None = None,
        writer: SummaryWriter | None = None,
        logger: HostLogger | None = None,
    ) -> None:
        self._history, self._name, self._writer, self._logger = history, name, writer, logger
        self._record: RecordWriter | None = None
        self._drawn_findings = len(history.info.raised)
        if folder:
            with self._writing():
                self._record = RecordWriter(Path(folder).absolute(), name, history.info)

    def record_window(self, window: Window) -> None:
        with self._writing():
            if self._record:
                self._record.write_window(window, self._history.info)

    def draw_window(self, window: Window) -> None:
        name, info, step = self._name, self._history.info, int(window.columns["timestep"])
        self._drawn_findings = len(info.raised)
        points = tags.window_points(name, window.columns, self._drawn_findings)
        with self._writing():
            if self._writer:
                tensorboard.write_window(
                    self._writer, name, step, points, info.blocks, window.worst
                )
        self._log(step, points)

    def write_evaluation(self, evaluation: dict[str, float]) -> None:
        with self._writing():
            if self._record:
                self._record.write_evaluation(evaluation, self._history.info)
        self._draw(int(evaluation["timestep"]), tags.evaluation_points(self._name, evaluation))

    def draw_late_findings(self, step: int) -> None:
        """Those that were raised after the last window, or a sick run could end on a count of 0."""
        if (count := len(self._history.info.raised)) > self._drawn_findings:
            self._drawn_findings = count
            self._draw(step, [tags.findings_point(self._name, count)])

    def write_summary(self, summarise: Callable[[], object], step: int) -> None:
        with self._writing():
            if self._writer:
                tag, text = f"{self._name}/summary", str(summarise())
                tensorboard.write_text(self._writer, tag, tensorboard.SUMMARY, text, step)

    def write_totals(self) -> None:
        with self._writing():
            if self._record:
                self._record.write_totals(self._history.info)

    def announce_finding(self, kind: str, text: str, step: int) -> None:
        """Through `logging`, which unlike a warning cannot be turned into an error."""
        _LOGGER.warning("%s: %s", self._name, text)
        self.write_totals()
        with self._writing():
            if self._writer:
                tag = f"{self._name}/findings/{kind}"
                tensorboard.write_text(self._writer, tag, tensorboard.FINDING, text, step)
        for problem in self._logger.write_line(f"{self._name}: {text}") if self._logger else ():
            self.announce_failure(problem)

    def announce_failure(self, text: str) -> None:
        """A failure of ours: a note in the history, and a warning."""
        self._history.note(text)
        try:
            warnings.warn(f"{self._name}: {text}", RuntimeWarning, stacklevel=2)
        except RuntimeWarning:  # Warnings have been made errors, and that would end the run.
            _LOGGER.exception("%s: %s", self._name, text)

    def _draw(self, step: int, points: Sequence[tags.Point]) -> None:
        with self._writing():
            if self._writer:
                tensorboard.write_points(self._writer, step, points)
        self._log(step, points)

    def _log(self, step: int, points: Sequence[tags.Point]) -> None:
        row = {point.tag: float(point.value) for point in points}
        for problem in self._logger.write_row(step, row) if self._logger else ():
            self.announce_failure(problem)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._record = self._writer = None
            self.announce_failure(f"Writing stopped ({error}). The history in memory is complete.")
