"""Returns of the greedy policy, and how far each falls short of the best before it."""

import math
import os
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from interference_monitor.measures import iteration_forgetting, tail_mean
from interference_monitor.results.history import History
from interference_monitor.results.outputs import HostLogger, Outputs
from interference_monitor.results.trail import Evaluation, Trail, own_evaluations


class ForgettingLog:
    """Keeps evaluations in `history.evaluations`, the run record and TensorBoard."""

    def __init__(self, name: str) -> None:
        self.history = History()
        self._outputs = Outputs(self.history, name)
        self._name = name
        self._trail: Trail | None = None

    @property
    def tail_mean(self) -> float | None:
        """Forgetting across iterations: the mean of the worst 10%. It needs two evaluations."""
        return _tail(self._returns())

    def resume(self, folders: Iterable[Path], marks: Collection[str]) -> None:
        """Take up the evaluations in `folders` that one of a checkpoint's `marks` vouches for."""
        for evaluation in own_evaluations(folders, self._name, marks):
            self.history.add_evaluation(evaluation)

    def start(
        self,
        folder: str | os.PathLike[str] | None,
        writer: SummaryWriter | None,
        logger: HostLogger,
    ) -> None:
        """Write to a run's folder from now on."""
        if not folder:
            self._trail = None
        elif self._trail is None or self._trail.folder != Path(folder).absolute():
            self._trail = Trail(Path(folder).absolute(), self._name, self._rows())
        self._outputs = Outputs(self.history, self._name, folder, writer, logger)

    def stop(self) -> None:
        """Let go of the run's writer."""
        self._outputs = Outputs(self.history, self._name)

    def mark(self, mark: str) -> None:
        """`mark` names something that only checkpoints made from now on can hold."""
        if self._trail:
            self._trail.add_mark(mark)

    def add(self, timestep: int, returns: np.ndarray) -> None:
        """Note the return of each episode of one evaluation."""
        means = [*self._returns(), float(returns.mean())]
        stderr = returns.std(ddof=1) / math.sqrt(len(returns)) if len(returns) > 1 else math.nan
        forgetting, tail = float(iteration_forgetting(means)[-1]), _tail(means)
        points = {"return": means[-1], "forgetting": forgetting}
        points["tail"] = math.nan if tail is None else tail
        row = {"timestep": timestep, "stderr/return": float(stderr), **points}
        self.history.describe(timestep=timestep)
        self.history.add_evaluation(row)
        if self._trail:
            self._trail.add_evaluation(row)
        self._outputs.write_evaluation(row)

    def announce_failure(self, text: str) -> None:
        self._outputs.announce_failure(text)

    def _rows(self) -> list[Evaluation]:
        table = {name: column.tolist() for name, column in self.history.evaluations.items()}
        return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]

    def _returns(self) -> list[float]:
        return list(self.history.evaluations["return"])


def _tail(returns: list[float]) -> float | None:
    forgetting = iteration_forgetting(returns)[1:]
    return tail_mean(forgetting) if len(forgetting) else None
