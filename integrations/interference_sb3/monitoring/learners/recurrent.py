"""RecurrentPPO."""

from dataclasses import replace
from typing import Any

import torch
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import BaseModel
from torch.nn.utils.rnn import pack_padded_sequence

from interference_monitor import Batch, Normaliser, Outputs, map_observations
from interference_sb3.monitoring import sequences
from interference_sb3.monitoring.learners.on_policy import ValueLearner
from interference_sb3.monitoring.sequences import ACTOR, CRITIC, part_of

# Training calls its LSTMs step by step. Each step costs about this share of an optimizer's step.
_COST_OF_A_STEP = 0.12


class RecurrentLearner(ValueLearner):
    """As in training, each set of weights unrolls a whole sequence from its stored state."""

    description = f"{ValueLearner.description}, and each V unrolled from a stored LSTM state"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        # A measured row costs half a sequence of steps, and a trained one a step of two LSTMs.
        self.workload = replace(
            self.workload,
            rows=4 * self.workload.rows / sequences.sequence_length(model),
            optimizers=self.workload.optimizers + _COST_OF_A_STEP * sequences.trained_length(model),
        )

    def normaliser(self) -> Normaliser | None:
        of_steps = super().normaliser()
        return of_steps and sequences.SequenceNormaliser(of_steps)

    def forward(self, network: Any, batch: Batch) -> Outputs:
        return _values(network, batch.observations)

    def next_values(self, target: Any, batch: Batch) -> torch.Tensor:
        return _values(target, batch.next_observations).reshape(-1)

    def distribution(self, network: Any, batch: Batch) -> Distribution:
        step = _last_step(
            network, batch.observations, network.pi_features_extractor, network.lstm_actor, ACTOR
        )
        distribution: Distribution = network.get_distribution(*step)[0]
        return distribution


def _values(policy: Any, observations: Any) -> torch.Tensor:
    lstm = policy.lstm_actor if policy.shared_lstm else policy.lstm_critic
    step = _last_step(policy, observations, policy.vf_features_extractor, lstm, CRITIC)
    values: torch.Tensor = policy.predict_values(*step)
    return values


def _last_step(policy: Any, seen: Any, extractor: Any, lstm: Any, part: int) -> tuple[Any, ...]:
    """The policy's arguments for the latest step: its observation, state and episode start."""
    latest, lengths = part_of(seen, "latest"), seen["length"]
    state = stored = tuple(seen["state"][:, part].permute(1, 2, 0, 3).contiguous())
    if lstm is not None:
        earlier = part_of(seen, "earlier")
        place = torch.arange(max(1, int(lengths.max())), device=lengths.device)
        is_real = place < lengths[:, None]
        # The latest steps go first, since the companion signals read a layer's first rows.
        steps = map_observations(
            lambda now, before: torch.cat([now, before[:, : len(place)][is_real]]), latest, earlier
        )
        features = BaseModel.extract_features(policy, steps, extractor)
        index = len(lengths) - 1 + is_real.flatten().cumsum(0).view_as(is_real)
        # Packing needs a step in every sequence. What an empty one gives is dropped again.
        packed = pack_padded_sequence(features[index], lengths.clamp(min=1).cpu(), True, False)
        unrolled = zip(lstm(packed, stored)[1], stored, strict=True)
        state = tuple(torch.where(lengths[:, None] > 0, new, old) for new, old in unrolled)
    return latest, state, stored[0].new_zeros(len(lengths))
