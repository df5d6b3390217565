"""What was measured, in memory."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from heapq import nlargest
from itertools import chain
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from interference_monitor.measures import pointwise_interference
from interference_monitor.results.episodes import Group
from interference_monitor.results.iterations import iteration_table
from interference_monitor.results.rows import Rows

if TYPE_CHECKING:  # Reading a record does not wait for torch.
    from interference_monitor.evaluation.changes import Measurements

type Table = dict[str, np.ndarray]

MIN_ITERATION = 20
FIXED_ITERATION = 200
WORST_UPDATES = 5


@dataclass(frozen=True)
class RunInfo:
    """Facts about a run as a whole."""

    blocks: list[str] = field(default_factory=list)
    """Block names, input side first."""
    td_error: str = ""
    rows: str = ""
    """The transitions that updates were measured on, in words."""
    setup: dict[str, str] = field(default_factory=dict)
    """The algorithm, task and settings. Runs that agree in it are seeds of one experiment."""
    notes: list[str] = field(default_factory=list)
    timestep: int = 0
    updates: int = 0
    """Gradient steps taken, measured or not."""
    longest_iteration: int = 0
    """The most updates between two changes of the target; 0 if it moves all the time."""
    diverged: bool = False
    block_weights: list[int] = field(default_factory=list)
    """How many weights each block has."""
    incidents: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What was seen that no table holds, such as bad data: the first of each kind."""
    raised: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The findings that were raised during training, by kind, with `timestep` and `evidence`."""
    was_pretrained: bool | None = None
    """Whether the policy had been trained before timestep 0. None if that is not known."""
    was_loaded: bool = False
    """Whether the model had taken updates before this monitor first saw it."""
    monitor_seconds: float = 0.0
    total_seconds: float = 0.0


def packed_type(blocks: int) -> np.dtype:
    """The stored form of a measured update, in memory and in the run record."""
    return np.dtype(
        [
            ("update", "<i8"),
            ("timestep", "<i8"),
            ("iteration", "<u4"),
            ("one_in", "<u2"),
            ("stderr", "<f8"),
            ("blocks", "<f8", (blocks,)),
        ]
    )


class History:
    """Tables as `dict[str, np.ndarray]`, ready for `pandas.DataFrame`. Each access builds anew."""

    def __init__(self, info: RunInfo | None = None) -> None:
        self.info = info or RunInfo()
        self._packed = bytearray()
        self._windows = Rows(("timestep", "updates", "nonfinite"))
        self._evaluations = Rows(("timestep", "return", "stderr/return", "forgetting"))
        self._episodes = array("d")
        """The fields of one group after those of the other."""
        self.worst_updates: list[dict[str, Any]] = []
        """The most harmful updates, worst first and at most one from each window."""

    @property
    def nbytes(self) -> int:
        """The memory that the measured updates take."""
        return self._packed.__sizeof__()

    @property
    def window_count(self) -> int:
        return len(self._windows)

    @property
    def has_target_iterations(self) -> bool:
        """Whether iterations follow the target network, and are not fixed windows of updates."""
        return self.info.longest_iteration >= MIN_ITERATION

    @property
    def updates(self) -> dict[str, np.ndarray]:
        """A row per measured update. One that was not finite has NaN for every measure."""
        packed = self.packed_updates()
        total = packed["blocks"].sum(axis=1)
        return {
            "update": packed["update"].copy(),
            "timestep": packed["timestep"].copy(),
            "accuracy_change": total,
            "interference": pointwise_interference(total),
            **{
                f"accuracy_change/{block}": packed["blocks"][:, position].copy()
                for position, block in enumerate(self.info.blocks)
            },
            "stderr": packed["stderr"].copy(),
            "one_in": packed["one_in"].astype(np.int64),
        }

    @property
    def iterations(self) -> dict[str, np.ndarray]:
        """A row per iteration, the unfinished last one included. Thinly sampled ones are joined."""
        return iteration_table(*self.labelled_updates())

    def labelled_updates(self) -> tuple[np.ndarray, np.ndarray]:
        """`packed_updates`, and the number of each one's iteration."""
        packed = self.packed_updates()
        if self.has_target_iterations:
            return packed, packed["iteration"].astype(np.int64)
        return packed, (packed["update"] - 1) // FIXED_ITERATION

    @property
    def windows(self) -> dict[str, np.ndarray]:
        """A row per window: the points of the TensorBoard curves."""
        return self._windows.table()

    @property
    def evaluations(self) -> dict[str, np.ndarray]:
        """A row per evaluation of the greedy policy, if this is a history of forgetting."""
        return self._evaluations.table()

    @property
    def episodes(self) -> dict[str, np.ndarray]:
        """A row per small group of training episodes, with the mean and deviation of returns."""
        columns = np.array(self._episodes).reshape(-1, len(Group._fields)).T
        return dict(zip(Group._fields, columns, strict=True))

    def since(self, timestep: int) -> History:
        """The updates, windows and evaluations after `timestep`, to summarise a run's late part."""
        packed = self.packed_updates()
        is_late = packed["timestep"] > timestep
        earlier = int(packed["update"][~is_late].max(initial=0))
        late = History(replace(self.info, updates=self.info.updates - earlier))
        late.add_updates(packed[is_late])
        late._windows = self._windows.after(timestep)
        late._evaluations = self._evaluations.after(timestep)
        late.worst_updates = [row for row in self.worst_updates if row["timestep"] > timestep]
        late.add_episodes(g for g in zip(*self.episodes.values(), strict=True) if g[0] > timestep)
        return late

    def packed_updates(self) -> np.ndarray:
        """A copy of the measured updates in their stored form."""
        return np.frombuffer(self._packed.copy(), dtype=packed_type(len(self.info.blocks)))

    def describe(self, **facts: Any) -> None:
        """Set fields of `info`."""
        self.info = replace(self.info, **facts)

    def note(self, text: str) -> None:
        if text not in self.info.notes:
            self.describe(notes=[*self.info.notes, text])

    def add_updates(self, packed: np.ndarray) -> None:
        self._packed += packed.tobytes()

    def add_window(
        self, columns: dict[str, float], worst: dict[str, Any] | None, replaces: int | None = None
    ) -> None:
        """`replaces` is the step of a preview of this window, which is dropped if it came last."""
        if not self._windows.add(columns, replaces):
            self._earlier_worst = self.worst_updates
        candidates = [*self._earlier_worst, worst] if worst else self._earlier_worst
        self.worst_updates = nlargest(WORST_UPDATES, candidates, key=itemgetter("interference"))

    def add_episodes(self, groups: Iterable[Sequence[float]]) -> None:
        """Each has the fields of a `Group`."""
        self._episodes.extend(chain.from_iterable(groups))

    def add_evaluation(self, columns: dict[str, float]) -> None:
        self._evaluations.add(columns)


def latest_branch(table: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Without the rows that a later one went back past, as when a checkpoint is resumed.

    >>> latest_branch({"timestep": np.array([1, 2, 3, 4, 3, 4, 5])})
    {'timestep': array([1, 2, 3, 4, 5])}
    """
    steps = table["timestep"]
    if (steps[:-1] < steps[1:]).all():
        return dict(table)
    kept = steps < np.minimum.accumulate(np.append(steps, np.inf)[::-1])[::-1][1:]
    return {name: column[kept] for name, column in table.items()}


def pack(measured: Measurements) -> np.ndarray:
    """Measurements in their stored form."""
    packed = np.empty(len(measured.updates), dtype=packed_type(len(measured.blocks)))
    packed["update"] = [update.number for update in measured.updates]
    packed["timestep"] = [update.timestep for update in measured.updates]
    packed["iteration"] = [update.iteration for update in measured.updates]
    packed["one_in"] = [update.one_in for update in measured.updates]
    packed["stderr"] = np.sqrt(np.square(measured.blocks[:, :, 1:].sum(axis=0)).mean(axis=1))
    packed["blocks"] = measured.blocks[:, :, 0].T
    return packed
