"""What an auxiliary loss is given at each gradient step."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch

from interference_sb3.transfer.actors import PolicyActor


class Minibatches:
    """Draws from a model's buffer. Make a new one for each rollout."""

    def __init__(self, model: Any) -> None:
        self.size = int(getattr(model, "batch_size", None) or model.n_envs * model.n_steps)
        self._epoch: Iterator[Any] = iter(())

    def draw(self, model: Any) -> Any:
        if not hasattr(model, "rollout_buffer"):
            buffer = model.replay_buffer  # The class's `sample`: a steady model lends it another.
            return type(buffer).sample(buffer, self.size, env=model.get_vec_normalize_env())
        # `get` shuffles the whole rollout, so one call must serve a whole epoch.
        if (data := next(self._epoch, None)) is None:
            self._epoch = model.rollout_buffer.get(self.size)
            data = next(self._epoch)
        return data


class AuxiliaryBatch:
    """What a loss gets at each step. A field costs time only if it is read."""

    def __init__(self, model: Any, actor: PolicyActor, source: Minibatches | None = None) -> None:
        self.model, self.actor, self._source = model, actor, source or Minibatches(model)
        self.size = self._source.size

    @cached_property
    def data(self) -> Any:
        """A fresh minibatch from the model's buffer, as SB3 samples it."""
        return self._source.draw(self.model)

    @property
    def observations(self) -> Any:
        return self.data.observations

    @property
    def features(self) -> torch.Tensor:
        """The last hidden layer of the Q-network or the actor, on `observations`."""
        return self._forward[0]

    @property
    def outputs(self) -> torch.Tensor:
        """Its Q-values, logits or mean actions."""
        return self._forward[1]

    @cached_property
    def _forward(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.actor.features_and_outputs(self.observations)
