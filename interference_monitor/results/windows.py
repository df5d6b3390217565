"""Windows of steps, each of which gives one point of every curve."""

import copy
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np

from interference_monitor.evaluation.changes import Measurements, WorstUpdate
from interference_monitor.results.curves import RecentErrors, curves_of
from interference_monitor.results.episodes import Group, grouped
from interference_monitor.results.history import History, pack
from interference_monitor.sampling.statistics import ENOUGH_FOR_A_TAIL

type Axis = Literal["timestep", "update"]

DEFAULT_WINDOW = 2_000

_LEAST_SHARE_OF_WIDTH = 0.25
_LONGEST_REACH = 4 * ENOUGH_FOR_A_TAIL
_OF_EVERY_UPDATE = ("first_order_change", "gradient_cosine")
_MIN_POINTS = 10
_MAX_POINTS = 1_000  # TensorBoard drops points beyond this, and spikes with them.


@dataclass(frozen=True)
class Window:
    columns: dict[str, float]
    """A row of `History.windows`."""
    packed: bytes
    """Its measured updates that no earlier `Window` held."""
    worst: WorstUpdate | None
    worst_in_words: dict[str, Any] | None
    replaces: int | None
    """The step of an earlier preview of the same window."""
    episodes: Sequence[Group] = ()
    """Those that no earlier `Window` held."""


class _Contents(NamedTuple):
    parts: list[Measurements]
    returns: list[tuple[int, float]]
    """Of episodes, each with its step."""


class _Closed(NamedTuple):
    """A window, or several in a row."""

    parts: list[Measurements]
    updates: int
    """Measured or not."""
    since: int
    """The step after which they lie."""

    @property
    def sampled(self) -> int:
        return sum(update.one_in > 1 for part in self.parts for update in part.updates)

    @property
    def is_thin(self) -> bool:
        measured = sum(len(part.updates) for part in self.parts)
        # A few updates go unmeasured for other reasons, such as having no past.
        is_sample = self.sampled or 2 * measured < self.updates
        return bool(is_sample) and self.sampled < ENOUGH_FOR_A_TAIL


def window_for(total_timesteps: float) -> int:
    """2,000 timesteps, or the nearest 1-2-5 number that gives 10 to 1,000 points."""
    if not math.isfinite(total_timesteps):
        return DEFAULT_WINDOW
    widths = [digit * 10**power for power in range(1, 18) for digit in (1, 2, 5)]
    widest = max((w for w in widths if w * _MIN_POINTS <= total_timesteps), default=widths[0])
    narrowest = next((w for w in widths if w * _MAX_POINTS >= total_timesteps), widths[-1])
    return max(narrowest, min(DEFAULT_WINDOW, widest))


class Windows:
    """Gathers measurements into windows that end at multiples of a width, and fills `history`."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._axis: Axis = "timestep"
        self._recent: RecentErrors = {}
        self._bounds = {"q_low": 0.0, "q_high": 0.0}
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._open, self._previous = _Contents([], []), _Contents([], [])
        self._unwritten: list[np.ndarray] = []
        self._unwritten_returns: list[tuple[int, float]] = []
        self._earlier: deque[_Closed] = deque(maxlen=_LONGEST_REACH)
        self._groups = self._since = 0
        self._previous_end: int | None = None
        self._previewed_at: int | None = None
        self._is_drawn = False
        self.widths = self._previous_widths = 1
        """How often the width fits into the open window."""
        self.end = math.inf
        """The last step of the open window."""

    @property
    def is_empty(self) -> bool:
        return not self._open.parts

    @property
    def has_signals(self) -> bool:
        return any("reward_size" in part.signals for part in self._open.parts)

    def resume(self, axis: Axis, width: int, goes_on: bool) -> None:
        """Begin a stretch of training, which `goes_on` from the last or counts its steps anew."""
        if not goes_on or axis != self._axis:
            self._start_afresh()
        self._axis, self.width = axis, width

    def open(self, step: int) -> None:
        """A first window, or one after a change of width, that would be short joins the next."""
        self.end = -(-step // self.width) * self.width
        start = step - 1 if self._previous_end is None else self._previous_end
        self._since = start
        if self.end - start < _LEAST_SHARE_OF_WIDTH * self.width:
            self.end += self.width

    def extend(self, step: int) -> None:
        """Keep the window open until `step` lies in it."""
        self.end, self.widths = -(-step // self.width) * self.width, self.widths + 1

    def add(self, measured: Measurements) -> None:
        if measured.updates:
            self._is_drawn = False
            self._open.parts.append(measured)
            self._unwritten.append(pack(measured))
            self._history.add_updates(self._unwritten[-1])

    def add_return(self, step: int, episode_return: float) -> None:
        self._open.returns.append((step, episode_return))
        self._unwritten_returns.append((step, episode_return))

    def add_start(self, step: int, measured: Measurements) -> Window:
        """A point from before the first update."""
        columns: dict[str, float] = {"timestep": step, "updates": 0, "nonfinite": 0}
        columns |= {"squared_td_error": measured.squared_error[0, 0], "q": measured.value[0, 0]}
        self._history.add_window(columns, None)
        return Window(columns, b"", None, None, None)

    def close(self, updates: int) -> Window | None:
        """The open window of so many `updates`, if it has measured ones that were not yet drawn."""
        end = self._previous_end = int(self.end)
        self.end, self._previous_widths, self.widths = math.inf, self.widths, 1
        own = _Closed(self._open.parts, updates, self._since)
        if self.is_empty:
            self._earlier.append(own)
            return None
        window, returns = None, self._open.returns
        if not self._is_drawn:
            window = self._window(end, self._reaching_back(own), returns, self._recent)
        self._earlier.append(own)
        if any(np.isnan(part.value[:, 0]).any() for part in own.parts):
            self._earlier.clear()
        self._previous, self._open, self._previewed_at = self._open, _Contents([], []), None
        return window

    def preview(self, step: int, updates: int) -> Window | None:
        """A point for the open window, which stays open in case training goes on.

        A few updates would draw a false drop or spike, so it reaches back as far as the last one.
        """
        # Even with no measured update of its own, it holds the run's last episodes.
        has_only_episodes = self._open.returns and self.end < math.inf and self._previous.parts
        if self._is_drawn or (self.is_empty and not has_only_episodes):
            return None
        start = min(step - self._previous_widths * self.width, self._since)
        field = "number" if self._axis == "update" else "timestep"
        earlier = [
            part.select(np.array([getattr(update, field) > start for update in part.updates]))
            for part in self._previous.parts
        ]
        own, span = _Closed(self._open.parts, updates, self._since), sum(p.span for p in earlier)
        covered = _Closed(earlier + own.parts, updates + span, start if span else own.since)
        covered = self._reaching_back(own) if covered.is_thin else covered
        if not any(part.updates for part in covered.parts):
            return None
        returns = [episode for episode in self._previous.returns if episode[0] > start]
        window = self._window(
            step, covered, returns + self._open.returns, copy.deepcopy(self._recent)
        )
        self._previewed_at = step
        return window

    def keep_preview(self) -> None:
        """It has been drawn, so it stands unless its window gets more updates."""
        self._is_drawn = True

    def _reaching_back(self, covered: _Closed) -> _Closed:
        """With as many earlier windows as it takes to have enough updates for a tail."""
        for parts, updates, since in reversed(self._earlier):
            if not covered.is_thin:
                break
            covered = _Closed(parts + covered.parts, updates + covered.updates, since)
        return covered

    def _window(
        self, step: int, covered: _Closed, returns: list[tuple[int, float]], recent: RecentErrors
    ) -> Window:
        parts, blocks = self._open.parts, self._history.info.blocks
        columns = {"timestep": step} | curves_of(covered.parts, covered.updates, blocks, recent)
        columns |= {"since": covered.since} | self._signals(parts)
        if returns:
            columns["return"] = fmean(value for _, value in returns)
        candidates = (part.worst for part in parts if part.worst is not None)
        worst = max(candidates, key=lambda worst: worst.accuracy_change, default=None)
        in_words = worst.describe(blocks) if worst else None
        self._history.add_window(columns, in_words, self._previewed_at)
        packed, self._unwritten = b"".join(part.tobytes() for part in self._unwritten), []
        episodes, self._unwritten_returns = grouped(self._unwritten_returns, self._groups), []
        self._groups += len(episodes)
        self._history.add_episodes(episodes)
        return Window(columns, packed, worst, in_words, self._previewed_at, episodes)

    def _signals(self, parts: Sequence[Measurements]) -> dict[str, float]:
        signals = {}
        for name in dict.fromkeys(name for part in parts for name in part.signals):
            having = [(p.signals[name], p.span) for p in parts if name in p.signals]
            values, sizes = zip(*having, strict=True)
            if name in self._bounds:  # The widest so far, since Q remembers older scales of reward.
                signals[name] = self._bounds[name] = max(self._bounds[name], *values, key=abs)
            elif name in _OF_EVERY_UPDATE:
                signals[name] = float(np.average(values, weights=sizes))
            else:
                signals[name] = float(values[-1])
        return signals
