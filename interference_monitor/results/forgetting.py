"""Returns of the greedy policy, and how far each falls short of the best before it."""

import math
import os
from contextlib import suppress

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from interference_monitor.measures import iteration_forgetting, tail_mean
from interference_monitor.results.history import History, latest_branch
from interference_monitor.results.outputs import Output
from interference_monitor.results.record import read_record
from interference_monitor.results.tensorboard import write_points


class ForgettingLog:
    """Keeps evaluations in `history.evaluations`, the run record and TensorBoard."""

    def __init__(self, name: str) -> None:
        self.history = History()
        self._output = Output(self.history, name, None, None)
        self._returns: list[float] = []

    @property
    def tail_mean(self) -> float | None:
        """Forgetting across iterations: the mean of the worst 10%. It needs two evaluations."""
        forgetting = iteration_forgetting(self._returns)[1:]
        return tail_mean(forgetting) if len(forgetting) else None

    def start(
        self, folder: str | os.PathLike[str] | None, writer: SummaryWriter | None, timestep: int
    ) -> None:
        """Write to a run's folder from now on. A resumed run remembers the returns found there."""
        name = self._output.name
        if folder and timestep and not self._returns:
            with suppress(OSError, ValueError):  # No earlier record is no reason not to train.
                earlier = latest_branch(read_record(folder, name).evaluations)
                for row in np.flatnonzero(earlier["timestep"] <= timestep):
                    self.history.add_evaluation({n: cells[row] for n, cells in earlier.items()})
                    self._returns.append(earlier["return"][row])
        self._output = Output(self.history, name, folder, writer)

    def add(self, timestep: int, returns: np.ndarray) -> None:
        """Note the return of each episode of one evaluation."""
        self._returns.append(float(returns.mean()))
        stderr = returns.std(ddof=1) / math.sqrt(len(returns)) if len(returns) > 1 else math.nan
        forgetting, tail = float(iteration_forgetting(self._returns)[-1]), self.tail_mean
        points = {"return": self._returns[-1], "forgetting": forgetting}
        points["tail"] = math.nan if tail is None else tail
        row = {"timestep": timestep, "stderr/return": float(stderr), **points}
        self.history.info.timestep = timestep
        self.history.add_evaluation(row)
        output = self._output
        with output.writing():
            if output.record:
                output.record.write_evaluation(row)
            if output.writer:
                tagged = {f"{output.name}/{tag}": value for tag, value in points.items()}
                write_points(output.writer, timestep, tagged)
