"""Signals of the policy: how much it moves, explores and still responds to the state."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.nn import functional

from interference_monitor.evaluation.companions import Batches, gram_of, ranks
from interference_monitor.evaluation.replica import Replica
from interference_monitor.evaluation.snapshots import Snapshots
from interference_monitor.evaluation.tracing import ACTIVATIONS
from interference_monitor.interception import Function, Intercept
from interference_monitor.td import Batch, Learner

SATURATED_BEYOND = 0.98
_UPDATES_PER_CHURN_SAMPLE, _MEASURED_PER_CHURN_SAMPLE = 32, 8
_MAX_CHURN_SAMPLES = 4
_OWN_STATES = 3


def action_distance(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """For each row, from 0 to 1: whether discrete actions differ, or how far continuous ones do.

    >>> action_distance(torch.tensor([[0, 1], [2, 2]]), torch.tensor([[0, 1], [2, 0]]))
    tensor([0., 1.])
    >>> action_distance(torch.tensor([[-1.0, 0.0]]), torch.tensor([[1.0, 0.0]]))
    tensor([0.5000])
    """
    if first.is_floating_point():
        return (first - second).abs().mean(dim=1) / 2
    return (first != second).any(dim=1).float()


def churn_samples(updates: int, measured: int) -> int:
    """Each costs about as much as a measured update, so they stay a small part of those."""
    by_cost = math.ceil(measured / _MEASURED_PER_CHURN_SAMPLE)
    return min(math.ceil(updates / _UPDATES_PER_CHURN_SAMPLE), by_cost, _MAX_CHURN_SAMPLES)


class ActorSignals:
    """Takes a few passes of the actor a window.

    An actor outside the measured network gets a copy of its own, and only a few of its states.
    """

    def __init__(self, learner: Learner, network: Replica, snapshots: Snapshots) -> None:
        self._learner, self._snapshots = learner, snapshots
        actor = learner.actor
        self.replica = network if actor is None or actor is learner.network else Replica(actor)
        self._is_separate = self.replica is not network
        self._states: list[torch.Tensor] = []
        self._next_update = 0
        self._last_state: torch.Tensor | None = None

    def looks_at(self, number: int) -> bool:
        """Called before updates, for as long as it says that it needs more of them."""
        if self._is_separate and len(self._states) < _OWN_STATES and number >= self._next_update:
            self._states.append(self._live_state())
            self._next_update = number + self._learner.actor_period
        return self._is_separate and len(self._states) < _OWN_STATES

    def take(self, places: Sequence[int], last: int, batches: Batches) -> dict[str, float]:
        """Churn over the saved updates at `places`, and the other signals after the `last`."""
        steps, state = self._steps_and_end(places, last)
        earlier, self._last_state = self._last_state, state.clone()
        seen = _HeadInputs()
        actions = self._actions(state, batches, None if self._learner.actor is None else seen)
        if actions is None or not actions.isfinite().all():
            return {}
        weights = torch.cat([weights for _, weights in batches])
        signals = self._randomness(batches, weights) | seen.signals(weights)
        if _states_differ(batches[0][0]):
            signals["actor/variety"] = _mean(weights, action_distance(actions, _typical(actions)))
        if actions.is_floating_point():
            at_bound = actions.abs() >= SATURATED_BEYOND
            signals["actor/saturation"] = _mean(weights, at_bound.float().mean(dim=1))
        if earlier is not None and (before := self._actions(earlier, batches)) is not None:
            signals["actor/drift"] = _mean(weights, action_distance(before, actions))
        pairs = [[self._actions(end, batches) for end in step] for step in steps]
        changes = [action_distance(a, b) for a, b in pairs if a is not None and b is not None]
        if changes:
            signals["policy_churn"] = _mean(weights, torch.stack(changes).mean(dim=0))
        return signals

    def _steps_and_end(
        self, places: Sequence[int], last: int
    ) -> tuple[Sequence[Sequence[torch.Tensor]], torch.Tensor]:
        if self._is_separate:
            self.replica.follow_attributes()
            states, self._states = self._states, []
            return list(pairwise(states)), self._live_state()
        after = self._snapshots.after.bytes
        return [(self._snapshots.start_of(p), after[p]) for p in places], after[last]

    def _live_state(self) -> torch.Tensor:
        self.replica.load_live()
        return self.replica.state.clone()

    def _actions(
        self, state: torch.Tensor, batches: Batches, seen: _HeadInputs | None = None
    ) -> torch.Tensor | None:
        """Shape (rows, parts of an action)."""
        self.replica.state.copy_(state)
        parts = []
        for batch, weights in batches:
            choose = partial(self._learner.greedy_actions, self.replica.module, batch)
            actions = seen.run(choose) if seen else choose()
            if actions is None:
                return None
            parts.append(actions.reshape(len(weights), -1))
        return torch.cat(parts)

    def _randomness(self, batches: Batches, weights: torch.Tensor) -> dict[str, float]:
        parts = [self._learner.randomness(self.replica.module, batch) for batch, _ in batches]
        if not (known := [torch.stack(part) for part in parts if part is not None]):
            return {}
        entropy, spread = torch.cat(known, dim=1)
        return {"actor/entropy": _mean(weights, entropy), "actor/spread": _mean(weights, spread)}


class _HeadInputs:
    """Keeps the input of each pass's last linear layer, and of the activation before that."""

    def __init__(self) -> None:
        self._passes: list[tuple[torch.Tensor, torch.Tensor | None]] = []

    def run(self, function: Function) -> Any:
        squares, last = None, []

        def note(func: Function, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal squares, last
            if func in ACTIVATIONS:  # Now, since it may work in place.
                squares = args[0].square().flatten(1).mean(dim=1) if args[0].ndim > 1 else None
            elif func is functional.linear and args[0].ndim == 2:
                last = [(args[0], squares)]
            return func(*args, **kwargs)

        with Intercept(note):
            result = function()
        self._passes += last
        return result

    def signals(self, weights: torch.Tensor) -> dict[str, float]:
        if sum(len(features) for features, _ in self._passes) != len(weights):
            return {}
        features = torch.cat([features for features, _ in self._passes]) * weights.sqrt()[:, None]
        signals = {"actor/effective_rank": ranks(gram_of(features))[1]}
        squares = [squares for _, squares in self._passes if squares is not None]
        if sum(map(len, squares)) == len(weights):
            signals["actor/preactivation"] = math.sqrt(_mean(weights, torch.cat(squares)))
        return signals


def _states_differ(batch: Batch) -> bool:
    seen = batch.observations
    return any((x != x[0]).any() for x in (seen.values() if isinstance(seen, dict) else [seen]))


def _typical(actions: torch.Tensor) -> torch.Tensor:
    summary = torch.median if actions.is_floating_point() else torch.mode
    return summary(actions.cpu(), dim=0, keepdim=True).values.to(actions.device)


def _mean(weights: torch.Tensor, values: torch.Tensor) -> float:
    return float(weights @ values.to(weights))
