"""DQN and QRDQN."""

from typing import Any

import torch

from interference_monitor import Batch, Outputs, QLearner, Workload
from interference_sb3 import capture
from interference_sb3.learners.base import ModelLearner, env_steps_per_update


class DQNLearner(ModelLearner):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.iteration = capture.sync_counter(model)  # type: ignore[method-assign]
        self._q = self._q_learner()
        self.network, self.target = self._q.network, self._q.target
        self.description = self._q.description
        self.workload = Workload(4 * model.batch_size, env_steps=env_steps_per_update(model))

    def forward(self, network: Any, batch: Batch) -> Outputs:
        outputs: Outputs = network(batch.observations)
        return outputs

    def values(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        return self._q.values(outputs, batch)

    def next_values(self, target: Any, batch: Batch) -> torch.Tensor:
        return self._q.next_values(target, batch)

    def _q_learner(self) -> QLearner:
        return QLearner(self.model.q_net, self.model.q_net_target)


class QRDQNLearner(DQNLearner):
    """Outputs are (rows, quantiles, actions), and Q is their mean over the quantiles."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.description += ", with Q the mean of the quantiles"

    def values(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        return super().values(outputs.mean(dim=2), batch)

    def _q_learner(self) -> QLearner:
        return QLearner(
            self.model.quantile_net,
            self.model.quantile_net_target,
            q_values=lambda network, observations: network(observations).mean(dim=1),
        )
