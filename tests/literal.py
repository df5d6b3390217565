"""The paper's algorithms written out line by line, as a reference.

`sample()` gives SB3 replay samples. Networks are `nn.Sequential`s that end in a linear layer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional


@dataclass
class Literal:
    network: nn.Sequential
    frozen: nn.Sequential
    sample: Callable[[], Any]
    algorithm: str
    rate: float
    gamma: float = 0.99
    value_range: tuple[float, float] = (-torch.inf, torch.inf)

    def __post_init__(self) -> None:
        self.trunk, self.head = self.network[:-1], self.network[-1]
        self.trunk_adam = torch.optim.Adam(self.trunk.parameters(), self.rate)
        self.head_adam = torch.optim.Adam(self.head.parameters(), self.rate)

    def joint(self) -> None:
        self._descend(self.loss(self.sample()), self.trunk_adam, self.head_adam)

    def two_stage(self, penalty: Callable[[torch.Tensor], Any] = lambda _: 0) -> None:
        batch = self.sample()
        self._descend(self.loss(batch) + penalty(self.trunk(batch.observations)), self.trunk_adam)
        self._descend(self.loss(batch), self.head_adam)

    def oml(self, inner_steps: int, inner_rate: float) -> None:
        head = [self.head.weight, self.head.bias]
        for _ in range(inner_steps):
            gradients = torch.autograd.grad(self.loss(self.sample(), head), head, create_graph=True)
            head = [w - inner_rate * g for w, g in zip(head, gradients, strict=True)]
        batch = self.sample()
        self._descend(self.loss(batch, head), self.trunk_adam)
        self._descend(self.loss(batch), self.head_adam)

    def reptile(self, inner_steps: int, inner_rate: float, meta_rate: float) -> None:
        start = [parameter.detach().clone() for parameter in self.network.parameters()]
        sgd = torch.optim.SGD(self.network.parameters(), inner_rate)
        for _ in range(inner_steps):
            self._descend(self.loss(self.sample()), sgd)
        for parameter, before in zip(self.network.parameters(), start, strict=True):
            parameter.data.copy_(before + meta_rate * (parameter.data - before))

    def loss(self, batch: Any, head: Any = None) -> torch.Tensor:
        def q(observations: torch.Tensor) -> torch.Tensor:
            return functional.linear(self.trunk(observations), *(head or self.head.parameters()))

        with torch.no_grad():
            frozen = self.frozen(batch.next_observations)
            valued = q(batch.next_observations) if self.algorithm == "API" else frozen
            following = valued.gather(1, frozen.argmax(dim=1, keepdim=True))
            following = following.clamp(*self.value_range)
            targets = batch.rewards + self.gamma * (1 - batch.dones) * following
        values = q(batch.observations).gather(1, batch.actions)
        if self.algorithm == "DQN":
            return functional.smooth_l1_loss(values, targets)
        return ((targets - values) ** 2).mean() / 2

    def _descend(self, loss: torch.Tensor, *optimizers: torch.optim.Optimizer) -> None:
        self.network.zero_grad()
        loss.backward()
        if self.algorithm == "DQN":
            moving = [p for optimizer in optimizers for p in optimizer.param_groups[0]["params"]]
            nn.utils.clip_grad_norm_(moving, 10)
        for optimizer in optimizers:
            optimizer.step()
