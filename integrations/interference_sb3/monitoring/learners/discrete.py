"""DQN, QRDQN, and our DQN, FQI and API."""

from typing import Any

import torch

from interference_monitor import Batch, Outputs, QLearner, Steppable, Workload, map_observations
from interference_monitor.learning import Joint, OnlineAware
from interference_sb3 import internals
from interference_sb3.monitoring.learners.base import (
    ModelLearner,
    env_steps_per_update,
    with_quantile_loss,
)


class DQNLearner(ModelLearner):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._q = self._q_learner()
        self.network, self.target = self._q.network, self._q.target
        self.iteration = internals.sync_counter(model, self.target)  # type: ignore[method-assign]
        self.description = self._q.description
        self.workload = Workload(4 * model.batch_size, env_steps=env_steps_per_update(model))

    def forward(self, network: Any, batch: Batch) -> Outputs:
        outputs: Outputs = network(batch.observations)
        return outputs

    def values(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        return self._q.values(outputs, batch)

    def next_values(self, target: Any, batch: Batch) -> torch.Tensor:
        return self._q.next_values(target, batch)

    def greedy_actions(self, network: Any, batch: Batch) -> torch.Tensor:
        return self._q.greedy_actions(network, batch)

    def _q_learner(self) -> QLearner:
        return QLearner(self.model.q_net, self.model.q_net_target)


class QRDQNLearner(DQNLearner):
    """Outputs are (rows, quantiles, actions), and Q is their mean over the quantiles."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.description += ", with Q the mean of the quantiles"
        self.workload = with_quantile_loss(self.workload, model.batch_size * model.n_quantiles**2)

    def values(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        return super().values(outputs.mean(dim=2), batch)

    def _q_learner(self) -> QLearner:
        return QLearner(
            self.model.quantile_net,
            self.model.quantile_net_target,
            q_values=lambda network, observations: network(observations).mean(dim=1),
        )


class StagedLearner(DQNLearner):
    """Our DQN and FQI. An update is all the stages of the policy's rule, not each step."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        rule = model.update_rule
        stages = rule.minibatches if isinstance(rule, OnlineAware) else 1 + (rule != Joint())
        self.workload = Workload(
            rows=4 * model.batch_size * rule.minibatches,
            optimizers=0.35 * stages + 0.06 * rule.minibatches,
            env_steps=0.7 * self.workload.env_steps,
        )

    @property
    def optimizer(self) -> Steppable:
        signals: Steppable = self.model.update_signals
        return signals


class APILearner(StagedLearner):
    """The target bootstraps from the moving network, so only the next action is frozen."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.description = "r + gamma * Q(s', a') - Q(s, a), a' greedy under the frozen network"
        if model.value_range is not None:
            self.target["range"] = model.value_range  # type: ignore[operator]
            self.description += ", Q(s', a') clipped to what the rewards allow"

    def forward(self, network: Any, batch: Batch) -> Outputs:
        both = map_observations(
            lambda *parts: torch.cat(parts), batch.observations, batch.next_observations
        )
        outputs: Outputs = network(both)
        return outputs

    def values(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Q(s, a), then Q(s', ·)."""
        now, following = outputs.chunk(2, dim=1)
        return torch.cat([super().values(now, batch), following], dim=2)

    def freeze(self, target: Any, batch: Batch) -> torch.Tensor:
        actions = target["value"](batch.next_observations).argmax(dim=1)
        frozen = torch.stack([batch.returns, batch.discounts, actions.to(batch.returns)], dim=1)
        if "range" not in target:
            return frozen
        return torch.cat([frozen, target["range"].ends.to(frozen).expand(len(frozen), 2)], dim=1)

    def errors(self, values: torch.Tensor, frozen: torch.Tensor) -> torch.Tensor:
        returns, discounts, actions, *ends = frozen.split(1, dim=-1)
        following = values.gather(-1, 1 + actions.long().expand(*values.shape[:-1], 1))
        if ends:
            following = following.clamp(*ends)
        targets: torch.Tensor = returns + (discounts * following).masked_fill(discounts == 0, 0)
        return targets - values[..., :1]
