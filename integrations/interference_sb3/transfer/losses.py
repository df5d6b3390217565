"""Ready-made losses for `AuxiliaryLossCallback`."""

import math
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.utils import obs_as_tensor

from interference_monitor import map_observations, private_rngs, transfer
from interference_monitor.transfer import take_rows
from interference_sb3.transfer.actors import ModelOrPath, PolicyActor, QActor, actor_of
from interference_sb3.transfer.batch import AuxiliaryBatch
from interference_sb3.transfer.demonstrations import load_demonstrations
from interference_sb3.transfer.pretraining import start_statistics

Q_TEMPERATURE = 0.01
CLONING_STEPS = 4_000
"""Cloning the demonstrator stops with the epoch that reaches this many gradient steps."""


class DistillationLoss:
    """Act as `teacher`, a model or its file, on the student's own observations.

    For discrete actions this is the KL divergence between their softmaxes, and else the
    imitation loss on the teacher's greedy actions.

    :param temperature: divides the teacher's scores. By default 1, or 0.01 for Q-values, whose
        differences are small.
    """

    def __init__(self, teacher: ModelOrPath, temperature: float | None = None) -> None:
        self._teacher = actor_of(teacher, acting=True)
        self._teacher.check_normaliser()
        if temperature is None:
            temperature = Q_TEMPERATURE if isinstance(self._teacher, QActor) else 1.0
        if not temperature > 0:
            raise ValueError(f"`temperature` must be above 0, but is {temperature!r}.")
        self._temperature = temperature
        # The teacher stays as it is now, even if it goes on learning or is the student itself.
        self._teacher = self._teacher.frozen_copy()

    def start(self, student: PolicyActor) -> None:
        student.check_normaliser()
        self._teacher.check_normaliser(assume_raw=student.normaliser is None)
        for name in ("observation_space", "action_space"):
            ours, theirs = (getattr(actor.policy, name) for actor in (student, self._teacher))
            if (ours != theirs) if name == "action_space" else _shapes(ours) != _shapes(theirs):
                raise ValueError(f"The teacher's {name} is {theirs}, but the student's is {ours}.")
        self._teacher.policy.to(student.device)
        self._teacher.device = student.device

    def adviser(self, _student: PolicyActor) -> PolicyActor:
        """Who plays in the trial."""
        return self._teacher

    def __call__(self, batch: AuxiliaryBatch) -> torch.Tensor:
        inputs, advice = self.lesson(batch)
        return batch.actor.distillation_loss(batch.actor.outputs(inputs), advice)

    def lesson(self, batch: AuxiliaryBatch) -> tuple[Any, torch.Tensor]:
        """The student's inputs, and the teacher's logits or actions."""
        student, teacher, inputs = batch.actor, self._teacher, batch.observations
        if student.normaliser or teacher.normaliser:
            rows = map_observations(lambda part: part.numpy(force=True), inputs)
            rows = student.normaliser.unnormalize_obs(rows) if student.normaliser else rows
            rows = teacher.normaliser.normalize_obs(rows) if teacher.normaliser else rows
            inputs = obs_as_tensor(rows, teacher.device)
        with torch.no_grad():
            scores = teacher.outputs(inputs)
        advice = (
            scores / self._temperature if student.is_discrete else teacher.greedy_actions(scores)
        )
        return batch.observations, advice


class ImitationLoss:
    """Predict the demonstrated actions. `demonstrations` is as for `pretrain`."""

    def __init__(self, demonstrations: Any, seed: int = 0) -> None:
        self._source = demonstrations
        self._generator = np.random.default_rng(seed)

    def start(self, student: PolicyActor) -> None:
        student.check_normaliser()
        self._rows = load_demonstrations(self._source, student.policy)

    def adviser(self, student: PolicyActor) -> PolicyActor:
        """Who plays in the trial: a copy of the student that has learned the demonstrations."""
        clone, (observations, actions) = student.trainable_copy(), self._rows
        start_statistics(clone, [observations])
        epochs = min(50, math.ceil(CLONING_STEPS * 64 / len(actions)))
        with private_rngs(clone.device, 0):  # for dropout
            transfer.pretrain(
                clone,
                observations,
                actions,
                epochs=epochs,
                patience=4,
                validation=0.1 * (len(actions) > 1),
                progress=False,
            )
        return clone

    def __call__(self, batch: AuxiliaryBatch) -> torch.Tensor:
        inputs, labels = self.lesson(batch)
        return batch.actor.advice_loss(batch.actor.outputs(inputs), labels)

    def lesson(self, batch: AuxiliaryBatch) -> tuple[Any, torch.Tensor]:
        """The inputs and labels of a fresh batch."""
        actor, (observations, actions) = batch.actor, self._rows
        rows = self._generator.integers(len(actions), size=batch.size)
        return actor.inputs(take_rows(observations, rows)), actor.labels(actions[rows])


def _shapes(space: Any) -> Any:
    if hasattr(space, "items"):
        return {key: _shapes(part) for key, part in space.items()}
    return space.shape, getattr(space, "n", None)
