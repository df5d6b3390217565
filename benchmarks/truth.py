"""Accuracy changes on every past transition, for some of the updates that monitors measured."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback

from interference_monitor import Batch, Replica, Transitions
from interference_monitor.td import join_outputs
from interference_sb3 import InterferenceCallback

_ROWS_AT_ONCE = 512


class _Saved(NamedTuple):
    number: int
    past: int
    normaliser: Any
    states: list[Any]
    """Of the target, and of the network before and after."""


class Truth(BaseCallback):
    """Keeps the weights around up to `most` of the updates that any of `monitors` measures.

    :param keeper: a callback whose reservoir is large enough for every transition.
    """

    def __init__(
        self, monitors: Sequence[InterferenceCallback], keeper: InterferenceCallback, most: int
    ) -> None:
        super().__init__()
        self._monitors, self._keeper, self._most = monitors, keeper, most
        self._rng, self._seen = np.random.default_rng(0), 0
        self._saved: dict[int, _Saved] = {}
        self._open: _Saved | None = None

    def _on_training_start(self) -> None:
        self._learner = self._keeper._attachment._learner
        self._learner.optimizer.register_step_pre_hook(self._before)
        self._learner.optimizer.register_step_post_hook(self._after)

    def _on_step(self) -> bool:
        return True

    def _before(self, *_: object) -> None:
        backlogs = (monitor._watch._backlog for monitor in self._monitors)
        update, self._open = next((b.begun for b in backlogs if b.begun), None), None
        if update is None:
            return
        self._seen += 1
        place = self._seen - 1 if self._seen <= self._most else self._rng.integers(self._seen)
        if place < self._most:
            states = [_state(self._learner.target), _state(self._learner.network)]
            self._open = _Saved(update.number, update.transitions, update.normaliser, states)
            self._saved[place] = self._open

    def _after(self, *_: object) -> None:
        if self._open:
            self._open.states.append(_state(self._learner.network))

    def changes(self, draws: int) -> Iterator[tuple[int, np.ndarray]]:
        """Each update's number and its changes, with a row for each draw of a noisy target."""
        everything = self._keeper._run.transitions()
        assert len(everything) == self._keeper._run.reservoir.offered
        target, network = (Replica(m).module for m in (self._learner.target, self._learner.network))
        for saved in self._saved.values():
            past = everything[: saved.past]
            past = saved.normaliser(past) if saved.normaliser else past
            target.load_state_dict(saved.states[0])
            frozen = torch.stack([self._frozen(target, past) for _ in range(draws)])
            before, after = (
                self._learner.errors(self._values(network, state, past), frozen)
                for state in saved.states[1:]
            )
            yield saved.number, (after**2 - before**2).mean(dim=2).numpy()

    @torch.no_grad()
    def _frozen(self, target: Any, past: Transitions) -> torch.Tensor:
        return torch.cat([self._learner.freeze(target, b) for b in self._batches(past)]).double()

    @torch.no_grad()
    def _values(self, network: Any, state: Any, past: Transitions) -> torch.Tensor:
        network.load_state_dict(state)
        learner = self._learner
        parts = [
            learner.values(join_outputs(learner.forward(network, batch))[None], batch)
            for batch in self._batches(past)
        ]
        return torch.cat(parts, dim=1).double()

    def _batches(self, past: Transitions) -> Iterator[Batch]:
        like = next(self._learner.network.parameters())
        for first in range(0, len(past), _ROWS_AT_ONCE):
            yield Batch.of(past[first : first + _ROWS_AT_ONCE], self._learner.gamma, like)


def _state(module: torch.nn.Module) -> Any:
    return copy.deepcopy(module.state_dict())
