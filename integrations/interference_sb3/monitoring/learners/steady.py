"""The one steady algorithm whose target is not SB3's."""

from typing import Any

import torch

from interference_monitor import Batch
from interference_monitor.learning import GAP_SHARE, gap_penalty
from interference_sb3.monitoring.learners.discrete import StagedLearner


class GapLearner(StagedLearner):
    """Our DQNs. The steady one takes a share of the action gap off its target."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._widens_gaps = "action_gap" in getattr(model, "remedies", ())
        if self._widens_gaps:
            self.description += f" - {GAP_SHARE} * (max Q_target(s) - Q_target(s, a))"

    def targets(self, target: Any, batch: Batch) -> torch.Tensor:
        targets = super().targets(target, batch)
        if not self._widens_gaps:
            return targets
        values = target["value"](batch.observations)
        return targets - gap_penalty(values, batch.actions.long().reshape(-1, 1)).flatten()
