"""Where results go besides memory: the run record, TensorBoard and the console."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from interference_monitor.results import tensorboard
from interference_monitor.results.history import History
from interference_monitor.results.record import RecordWriter
from interference_monitor.results.windows import Window

_LOGGER = logging.getLogger("interference_monitor")


class Outputs:
    """Nothing here raises. If files cannot be written any more, it says so once."""

    def __init__(
        self,
        history: History,
        name: str,
        folder: str | os.PathLike[str] | None = None,
        writer: SummaryWriter | None = None,
    ) -> None:
        self._history, self._name, self._writer = history, name, writer
        self._record: RecordWriter | None = None
        if folder:
            with self._writing():
                self._record = RecordWriter(Path(folder).absolute(), name, history.info)

    def record_window(self, window: Window) -> None:
        with self._writing():
            if self._record:
                self._record.write_window(window, self._history.info)

    def draw_window(self, window: Window) -> None:
        with self._writing():
            if self._writer:
                tensorboard.write_window(
                    self._writer, self._name, self._history.info.blocks, window
                )

    def write_evaluation(self, evaluation: dict[str, float], points: Mapping[str, float]) -> None:
        with self._writing():
            if self._record:
                self._record.write_evaluation(evaluation, self._history.info)
            if self._writer:
                tagged = {f"{self._name}/{tag}": value for tag, value in points.items()}
                tensorboard.write_points(self._writer, int(evaluation["timestep"]), tagged)

    def write_summary(self, summarise: Callable[[], object], step: int) -> None:
        with self._writing():
            if self._writer:
                tensorboard.write_text(
                    self._writer, f"{self._name}/summary", str(summarise()), step
                )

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
                tensorboard.write_text(self._writer, f"{self._name}/findings/{kind}", text, step)

    def announce_failure(self, text: str) -> None:
        """A failure of ours: a note in the history, and a warning."""
        self._history.note(text)
        try:
            warnings.warn(f"{self._name}: {text}", RuntimeWarning, stacklevel=2)
        except RuntimeWarning:  # Warnings have been made errors, and that would end the run.
            _LOGGER.exception("%s: %s", self._name, text)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._record = self._writer = None
            self.announce_failure(f"Writing stopped ({error}). The history in memory is complete.")
