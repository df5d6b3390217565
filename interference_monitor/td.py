"""The TD error, and what the monitor must know of a learning algorithm to compute it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from interference_monitor.transitions import Transitions, map_observations

type Inputs = torch.Tensor | dict[str, torch.Tensor]
type Outputs = torch.Tensor | tuple[torch.Tensor, ...]
type Normaliser = Callable[[Transitions], Transitions]


def join_outputs(outputs: Outputs) -> torch.Tensor:
    """One tensor, in the layout that `Learner.values` expects."""
    return outputs if isinstance(outputs, torch.Tensor) else torch.cat(outputs, dim=-1)


@dataclass(frozen=True)
class Batch:
    """Transitions as tensors, with n-step rewards summed and termination in the discount."""

    observations: Inputs
    actions: torch.Tensor
    returns: torch.Tensor
    discounts: torch.Tensor
    next_observations: Inputs

    @staticmethod
    def of(rows: Transitions, gamma: float, like: torch.Tensor) -> Batch:
        """Copy `rows` to the device of `like`, and their floats to its type."""

        def tensor(array: np.ndarray) -> torch.Tensor:
            dtype = like.dtype if array.dtype.kind == "f" else None
            return torch.tensor(np.ascontiguousarray(array), dtype=dtype, device=like.device)

        returns, discounts = rows.rewards.astype(np.float64), gamma * ~rows.terminated
        if rows.steps is not None:
            delays = np.arange(returns.shape[1])
            returns = np.where(delays < rows.steps[:, None], returns * gamma**delays, 0).sum(axis=1)
            discounts = discounts * gamma ** (rows.steps - 1)
        return Batch(
            map_observations(tensor, rows.observations),
            tensor(rows.actions),
            tensor(returns),
            tensor(discounts.astype(np.float64)),
            map_observations(tensor, rows.next_observations),
        )


@dataclass(frozen=True)
class Workload:
    """The size of one training update, from which `measure_every="auto"` derives its share."""

    rows: float
    """Forward passes of the value network, in rows, that cost as much. Backward counts twice."""
    optimizers: float = 1.0
    """How many losses are built and stepped."""
    env_steps: float = 1.0
    """Calls to the (vector) environment for each update."""
    copied_steps: float = 0.0
    """How many of those the monitor must copy one by one."""


class Randomness(NamedTuple):
    """Of a stochastic policy, each with one number per row."""

    entropy: torch.Tensor
    spread: torch.Tensor
    """From 0 to 1: the chance of another action than the greedy one, or, for continuous actions,
    one standard deviation as a share of their range."""


class Learner(ABC):
    """A value-learning algorithm as the monitor sees it.

    `network` and `target` are the live modules, and are only ever read. The methods are handed
    private copies in evaluation mode that hold the weights of some past update.
    """

    network: nn.Module
    """The module whose updates are measured."""
    target: nn.Module
    """Everything with weights that the target depends on. It is frozen across an update."""
    gamma: float
    workload: Workload
    description: str
    """The TD error in one line, for the summary."""
    actor: nn.Module | None = None
    """The module of a policy that has layers of its own. It may be `network`."""
    actor_period = 1
    """Updates of `network` for each one of a separate `actor`."""

    @abstractmethod
    def forward(self, network: Any, batch: Batch) -> Outputs:
        """The raw outputs of `network`, one row per transition."""

    @abstractmethod
    def next_values(self, target: Any, batch: Batch) -> torch.Tensor:
        """The value of each next observation, shape (rows,). It may use torch's samplers."""

    def values(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        """From outputs (snapshots, rows, ...), tuples joined on the last axis, to values.

        The result has the shape (snapshots, rows, critics), plus any columns for `errors`.
        """
        return outputs.reshape(*outputs.shape[:2], -1)

    def normaliser(self) -> Normaliser | None:
        """How raw rows become training rows right now; the same object while that holds."""
        return None

    def greedy_actions(self, network: Any, batch: Batch) -> torch.Tensor | None:
        """The action that `actor`, or else `network`, prefers in each row, if it has one.

        Discrete actions are integers, and continuous ones are floats scaled to [-1, 1].
        """
        return None

    def randomness(self, actor: Any, batch: Batch) -> Randomness | None:
        return None

    def reward_bonus(self, target: Any) -> tuple[float, float]:
        """The least and the most that targets add to a reward on average, such as for entropy."""
        return 0.0, 0.0

    def trained_rewards(self) -> tuple[float, ...]:
        """The extremes of the rewards in training, where something else may have added to them."""
        return ()

    def signals(self, target: Any) -> dict[str, float]:
        """Further companion signals."""
        return {}

    def targets(self, target: Any, batch: Batch) -> torch.Tensor:
        """y = r + γ·(1 - terminated)·next value. The TD error is y minus the value."""
        bootstrap = batch.discounts * self.next_values(target, batch)
        # A terminal row's next observation means nothing, and may be NaN.
        return batch.returns + bootstrap.masked_fill(batch.discounts == 0, 0)

    def freeze(self, target: Any, batch: Batch) -> torch.Tensor:
        """The part of the TD error that an update leaves alone, shape (rows, any)."""
        return self.targets(target, batch)[:, None]

    def errors(self, values: torch.Tensor, frozen: torch.Tensor) -> torch.Tensor:
        """TD errors (..., rows, critics) from `values` and `freeze`."""
        return frozen - values


class QLearner(Learner):
    """Q-learning on a network that gives one value per discrete action.

    :param target_network: leave it out if targets come from `network` itself.
    :param double: `network` picks the next action, and `target_network` values it.
    :param q_values: `(network, observations) -> (rows, actions)`, if not a plain call.
    :param batch_size: of training; used only to choose the share of updates to measure.
    """

    def __init__(
        self,
        network: nn.Module,
        target_network: nn.Module | None = None,
        *,
        gamma: float = 0.99,
        double: bool = False,
        q_values: Callable[[Any, Any], torch.Tensor] = nn.Module.__call__,
        batch_size: int = 64,
    ) -> None:
        if not 0 <= gamma <= 1:
            raise ValueError(f"`gamma` must lie between 0 and 1, but is {gamma!r}.")
        self.network = network
        self.target = nn.ModuleDict(
            {"value": network if target_network is None else target_network}
        )
        if double:
            self.target["choice"] = network
        self.gamma = gamma
        self.workload = Workload(rows=(5 if double else 4) * batch_size)
        next_value = "Q_target(s', argmax Q(s'))" if double else "max Q_target(s')"
        self.description = f"r + gamma * {next_value} - Q(s, a)"
        self._q_values = q_values

    def forward(self, network: Any, batch: Batch) -> Outputs:
        return self._q_values(network, batch.observations)

    def values(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        if outputs.ndim != 3 or batch.actions.numel() != outputs.shape[1]:
            raise ValueError(
                "QLearner needs one value per action and one integer action per row, but got "
                f"outputs {tuple(outputs.shape[1:])} and actions {tuple(batch.actions.shape)}."
            )
        actions = batch.actions.long().reshape(1, -1, 1)
        return outputs.gather(2, actions.expand(len(outputs), -1, 1))

    def greedy_actions(self, network: Any, batch: Batch) -> torch.Tensor:
        return self._q_values(network, batch.observations).argmax(dim=1)

    def next_values(self, target: Any, batch: Batch) -> torch.Tensor:
        values = self._q_values(target["value"], batch.next_observations)
        if "choice" not in target:
            return values.amax(dim=1)
        choice = self._q_values(target["choice"], batch.next_observations).argmax(1, keepdim=True)
        return values.gather(1, choice).squeeze(1)
