"""What lasts from one stretch of training to the next."""

from dataclasses import dataclass

import numpy as np

from interference_monitor.diagnosis import Summary, summarise
from interference_monitor.results.history import History
from interference_monitor.results.windows import Windows
from interference_monitor.sampling.chooser import Chooser
from interference_monitor.sampling.reservoir import Reservoir
from interference_monitor.settings import Settings
from interference_monitor.transitions import Transitions


@dataclass(slots=True)
class Progress:
    """Only the current `Watch` and its backlog write these."""

    timestep: int = 0
    updates: int = 0
    iteration: int = 0
    iteration_start: int = 0
    """The updates before this iteration."""
    longest_iteration: int = 0
    window_start: int = 0
    """The updates before the open window."""
    window_updates: float = 0.0
    """How many lately fell into one width of a window."""
    was_resumed: bool = False
    target_moves_unmarked: bool = False
    monitor_seconds: float = 0.0
    training_seconds: float = 0.0
    hook_seconds: float = 0.0
    """The part of `training_seconds` that went into our work at every step and update."""

    @property
    def updates_in_window(self) -> int:
        return self.updates - self.window_start

    def longest_so_far(self) -> int:
        """Of the iterations, the unfinished one included. 0 if the target moves all the time."""
        if self.target_moves_unmarked and not self.iteration:
            return 0
        return max(self.longest_iteration, self.updates - self.iteration_start)


class Run:
    """One model's past and results. It holds neither the model nor copies of its networks."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.noise_rng, self._reservoir_rng, *rngs = np.random.default_rng(settings.seed).spawn(4)
        self.reservoir = Reservoir(settings.reservoir_size, self._reservoir_rng)
        self.chooser = Chooser(settings, *rngs)
        self.progress = Progress()
        self.history = History()
        self.windows = Windows(self.history)
        self.greedy: History | None = None
        """Evaluations of the greedy policy, if somebody makes them."""
        self.has_stopped_for: set[str] = set()
        """The kinds of finding at which training has been ended."""

    def empty_reservoir(self) -> None:
        self.reservoir = Reservoir(self.settings.reservoir_size, self._reservoir_rng)

    def summary(self) -> Summary:
        return summarise(self.history, self.greedy)

    def transitions(self) -> Transitions:
        """A copy of the reservoir."""
        if self.settings.eval_set is not None:
            raise ValueError("A monitor with an `eval_set` keeps no transitions.")
        self.reservoir.settle()
        return self.reservoir.transitions.map(np.copy)
