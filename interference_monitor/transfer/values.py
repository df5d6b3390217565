"""Turns a cloned policy's scores into its Q-values, so that TD updates have little to undo.

The loss is that of Hester et al., "Deep Q-learning from Demonstrations" (2018): TD errors, and a
margin by which the right action must lead. Here the right action is the clone's, which has averaged
the demonstrator's slips away.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from interference_monitor.transfer.actor import Actor
from interference_monitor.transfer.imitation import ImitationTrainer
from interference_monitor.transfer.rows import PASS_ROWS, count_rows, joined, take_rows
from interference_monitor.transitions import Transitions, map_observations

MARGIN = 0.2
"""In standard deviations of the returns."""
TRACE = 0.7
"""The λ of the targets. With whole returns, the network would learn each episode by heart."""
WEIGHT_DECAY = 1e-3
MOST_HELD_ROWS = 20_000
WARM_UP_STEPS, WARM_UP_SIZE = 15, 3.0


class Experience(NamedTuple):
    """What the values are fitted to."""

    transitions: Callable[[], Transitions]
    """Called once the policy is cloned, so it may play that. Rows in order give longer targets."""
    gamma: float
    optimizer: torch.optim.Optimizer | None = None
    """The one that RL will use. It is shown some gradients, without moving any weight."""


class ValueTrainer:
    """Fitted evaluation of the network's present greedy policy, which the margin keeps in place."""

    def __init__(
        self, imitation: ImitationTrainer, rows: Transitions, gamma: float, learning_rate: float
    ) -> None:
        self._imitation, self._rows, self._actor = imitation, rows, imitation.actor
        self._generator, self._discounts = imitation.generator, gamma * ~rows.terminated
        self._shown = imitation.training[:: -(-len(imitation.training) // MOST_HELD_ROWS)]
        self._shown_choices = imitation.outputs(self._shown).argmax(dim=1)
        scores = _outputs(self._actor, rows.observations)
        choices, goes_on = scores.argmax(axis=1), continues(rows)
        self._next_choices = _outputs(self._actor, rows.next_observations).argmax(axis=1)
        self._choices, self._actions = (
            self._actor.labels(a).long() for a in (choices, rows.actions)
        )
        # After another action than the clone's, later rewards say nothing of its policy.
        self._traces = TRACE * (goes_on & np.roll(rows.actions == choices, -1))
        returns = backed_up(
            rows.rewards, self._discounts, np.zeros(len(rows)), chained(rows, goes_on)
        )
        self._spread = float(returns.std()) or 1.0
        imitation.scale_head(self._spread, shift=float(returns.mean()))
        trained = [p for p in self._actor.network.parameters() if p.requires_grad]
        head = set(imitation.head.parameters())
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained if p not in head]},
            {  # It alone carries the size of the rewards.
                "params": [p for p in trained if p in head],
                "lr": learning_rate * self._spread,
                "weight_decay": 0.0,
            },
        ]
        self.optimizer = torch.optim.Adam(
            groups, learning_rate, weight_decay=WEIGHT_DECAY, fused=True
        )

    def fit_round(self, steps: int, batch_size: int, after_step: Callable[[], object]) -> None:
        """Regress on targets from the values of this moment."""
        actor, imitation, targets = self._actor, self._imitation, self._targets() / self._spread
        with imitation.epoch(batch_size):
            for batch in self._generator.integers(len(self._rows), size=(steps, batch_size)):
                held = self._generator.integers(len(self._shown), size=-(-batch_size // 2))
                inputs = joined(self._inputs(batch), imitation.inputs(self._shown[held]))
                values = actor.outputs(inputs) / self._spread
                choices = torch.cat([self._choices[batch], self._shown_choices[held]])
                loss = functional.mse_loss(self._taken(values, batch), targets[batch])
                shortfall = functional.multi_margin_loss(values, choices, margin=MARGIN)
                loss = loss + shortfall * values.shape[1]  # Torch gives the mean over actions.
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                after_step()
        self.optimizer.zero_grad()

    def warm_up(self, optimizer: torch.optim.Optimizer, batch_size: int) -> None:
        """A new Adam moves every weight by its whole rate, however small the gradient is.

        So it is shown gradients larger than those to come, with both signs to leave no momentum.
        """
        rates, targets = [group["lr"] for group in optimizer.param_groups], self._targets()
        try:
            for group in optimizer.param_groups:
                group["lr"] = 0.0
            for batch in self._generator.integers(
                len(self._rows), size=(WARM_UP_STEPS, batch_size)
            ):
                for size in (WARM_UP_SIZE, -WARM_UP_SIZE):
                    values = self._taken(self._actor.outputs(self._inputs(batch)), batch)
                    (size * functional.smooth_l1_loss(values, targets[batch])).backward()
                    optimizer.step()
                    self._actor.network.zero_grad()
        finally:
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate

    def _inputs(self, batch: np.ndarray) -> Any:
        return self._actor.inputs(take_rows(self._rows.observations, batch))

    def _taken(self, values: torch.Tensor, batch: np.ndarray) -> torch.Tensor:
        return values.gather(1, self._actions[batch, None])[:, 0]

    def _targets(self) -> torch.Tensor:
        rows = self._rows
        values = _outputs(self._actor, rows.next_observations)
        following = values[np.arange(len(rows)), self._next_choices]
        targets = backed_up(rows.rewards, self._discounts, following, self._traces)
        return torch.as_tensor(targets, dtype=torch.float32, device=self._actor.device)


def continues(rows: Transitions) -> np.ndarray:
    """For each row, whether the next one is the next step of the same episode."""
    goes_on = np.append(~rows.terminated[:-1], False)

    def compare(end: np.ndarray, start: np.ndarray) -> None:
        for first in range(0, len(rows) - 1, PASS_ROWS):
            part = slice(first, first + PASS_ROWS)
            same = end[:-1][part] == start[1:][part]
            goes_on[:-1][part] &= same.reshape(len(same), -1).all(axis=1)

    map_observations(compare, rows.next_observations, rows.observations)
    return goes_on


def chained(rows: Transitions, goes_on: np.ndarray) -> np.ndarray:
    """What `continues` gave, made fit for the typical size of a return.

    In shuffled rows any next one will do. Each return would else be a single reward.
    """
    return goes_on if 2 * goes_on.sum() >= (~rows.terminated).sum() else ~rows.terminated


def backed_up(
    rewards: np.ndarray, discounts: np.ndarray, next_values: np.ndarray, traces: np.ndarray
) -> np.ndarray:
    """G = r + γ·((1 − λ)·V' + λ·G'), from the last row back, with a γ and a λ for each.

    >>> backed_up(*np.array([[1.0, 2.0], [0.5, 0.5], [10.0, 4.0], [0.5, 0.0]]))
    array([4.5, 4. ])
    """
    returns, later = [], 0.0
    columns = (column[::-1].tolist() for column in (rewards, discounts, next_values, traces))
    for reward, discount, value, trace in zip(*columns, strict=True):
        later = reward + discount * (value + trace * (later - value))
        returns.append(later)
    return np.array(returns[::-1])


@torch.no_grad()
def _outputs(actor: Actor, observations: Any) -> np.ndarray:
    starts = range(0, count_rows(observations), PASS_ROWS)
    parts = (take_rows(observations, slice(start, start + PASS_ROWS)) for start in starts)
    return torch.cat([actor.outputs(actor.inputs(part)) for part in parts]).numpy(force=True)
