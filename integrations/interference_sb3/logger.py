"""Rows for the outputs of SB3's logger: CSV, JSON, and a user's own, as for MLflow or W&B."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from stable_baselines3.common.logger import DISABLED, HumanOutputFormat, KVWriter, Logger
from torch.utils.tensorboard import SummaryWriter

from interference_monitor import private_rngs

_NOWHERE = (
    "InterferenceCallback: the curves are kept in memory only, for `summary()`, `plot()` and "
    "`history`. To log them, give the model `tensorboard_log=...`, or a logger with another "
    "output than the console."
)

# SB3 does not quote the headings of its CSV file, and users name the blocks.
_CSV_SAFE = str.maketrans(dict.fromkeys(',"\r\n', "_"))


class LoggerOutputs:
    """Writes rows of our own straight to each output, past `Logger.record` and `Logger.dump`.

    The first keeps only the last value between two dumps, and the second would split SB3's rows.

    :param writer: one that gets its events in another way.
    :param counts_updates: steps are gradient steps, and not timesteps.
    :param is_only_output: say so, once, if the logger has nowhere to put a row.
    """

    def __init__(
        self,
        logger: Logger,
        writer: SummaryWriter | None,
        counts_updates: bool = False,
        is_only_output: bool = False,
    ) -> None:
        self._logger, self._writer, self._is_only_output = logger, writer, is_only_output
        self._step_key = "time/gradient_steps" if counts_updates else "time/total_timesteps"
        self._broken: list[Any] = []

    def write_row(self, step: int, values: dict[str, float]) -> list[str]:
        """Returns a message for each output that failed. It gets nothing more."""
        if self._logger.level == DISABLED:
            return []
        # Looked up each time, since a later callback may have added one.
        outputs = [output for output in self._logger.output_formats if self._takes_rows(output)]
        if self._is_only_output and not outputs:
            logging.getLogger("interference_monitor").warning(_NOWHERE)
        self._is_only_output = False
        row = {self._step_key: step} | {tag.translate(_CSV_SAFE): x for tag, x in values.items()}
        excluded = dict.fromkeys(row, ("stdout", "log"))
        return self._to_each(
            outputs, step, lambda out: out.write(row.copy(), excluded.copy(), step)
        )

    def write_line(self, text: str) -> list[str]:
        """To SB3's text log. The console has it from `logging`."""
        files = [
            output
            for output in self._logger.output_formats
            if isinstance(output, HumanOutputFormat) and output.own_file
        ]
        is_on = self._logger.level != DISABLED
        return self._to_each(files if is_on else (), 0, lambda file: file.write_sequence([text]))

    def _takes_rows(self, output: Any) -> bool:
        if self._writer is not None and getattr(output, "writer", None) is self._writer:
            return False
        return isinstance(output, KVWriter) and not isinstance(output, HumanOutputFormat)

    def _to_each(
        self, outputs: Iterable[Any], seed: int, write: Callable[[Any], None]
    ) -> list[str]:
        problems = []
        for output in (output for output in outputs if output not in self._broken):
            try:
                # A user's output may draw from the global generators, which would change the run.
                with private_rngs(torch.device("cpu"), seed):
                    write(output)
            except Exception as error:
                self._broken.append(output)
                name = type(output).__name__
                problems.append(f"The logger's {name} failed ({error!r}), and gets no more points.")
        return problems
