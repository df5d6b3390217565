"""The callback that keeps a model doing on old states what it did when training started."""

import os
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from interference_monitor import whole_number
from interference_sb3.transfer.actors import actor_of
from interference_sb3.transfer.auxiliary import AuxiliaryLossCallback
from interference_sb3.transfer.batch import AuxiliaryBatch
from interference_sb3.transfer.behaviour import Behaviour
from interference_sb3.transfer.demonstrations import load_observations, opened

MIN_BATCH = 64
"""A2C's own batches of a few rows would give too noisy a direction."""


class _DriftLoss:
    """The drift on a fresh batch of the old states."""

    def __init__(self, seed: int) -> None:
        self.behaviour: Behaviour | None = None
        self._generator = np.random.default_rng(seed)

    def __call__(self, batch: AuxiliaryBatch) -> torch.Tensor:
        assert self.behaviour is not None
        rows = self._generator.integers(
            len(self.behaviour.outputs), size=max(batch.size, MIN_BATCH)
        )
        return self.behaviour.drift(batch.actor, rows)


class RehearsalCallback(AuxiliaryLossCallback):
    """While the model learns, it keeps doing on some states what it did when training started.

    Each gradient step of the Q-network or the actor gets a second gradient, which undoes the
    drift on a batch of those states. Its length is set against the main gradient's, so that one
    `weight` suits every algorithm and reward scale.

    :param transitions: `InterferenceCallback.transitions`, their file, demonstrations as for
        `pretrain`, or just observations. Only the observations are used.
    :param weight: the length of the added gradient, as a multiple of the main one's.
    :param fade_steps: let the weight fall to 0 over this many timesteps. By default it stays.
    :param save_to: a file to write when training starts, from which `load` resumes the rehearsal.
    :param window: timesteps for each point of the curves.
    :param name: the prefix of the tags.
    :param seed: for the batches.
    """

    def __init__(
        self,
        transitions: Any,
        *,
        weight: float = 1.0,
        fade_steps: int | None = None,
        save_to: str | os.PathLike[str] | None = None,
        window: int = 1_000,
        name: str = "rehearsal",
        seed: int = 0,
    ) -> None:
        self._drift = _DriftLoss(whole_number("seed", seed, 0))
        super().__init__(self._drift, gate="always", weight=weight, window=window, name=name)
        self._gate.is_relative = True
        self._source, self._full_weight, self._save_to = opened(transitions), weight, save_to
        self._fade_steps = None if fade_steps is None else whole_number("fade_steps", fade_steps, 1)
        self._began = self._reached = 0
        """The model's timesteps at the start and now. `_began` is negative after a reset."""
        self._rehearsed: Callable[[], Any] | None = None
        """The model. None while a loaded rehearsal waits for one."""

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> RehearsalCallback:
        """Go on with the rehearsal that was saved to `path`, on a later checkpoint of its model.

        :param options: those of the constructor. `weight` and `fade_steps` default to the saved.
        """
        behaviour, saved = Behaviour.load(path)
        began = saved.pop("began")
        saved["save_to"] = path
        callback = cls(behaviour.observations, **saved | options)
        callback._drift.behaviour = behaviour
        callback._began = callback._reached = began
        return callback

    def _on_training_start(self) -> None:
        actor, now = actor_of(self.model, acting=True), self.model.num_timesteps
        actor.check_normaliser()
        if actor.has_new_normaliser:
            warnings.warn(
                "The VecNormalize is new, so the model does not do on the old states what it "
                "learned. Give it the one that it learned with: `VecNormalize.load(...)`.",
                stacklevel=1,
            )
        behaviour, began = self._drift.behaviour, self._began
        if behaviour is None or not self._goes_on():
            observations = load_observations("`transitions`", self._source, actor.policy)
            behaviour, began = Behaviour.of(actor, observations), now
        else:
            behaviour.check(actor)
            if now == 0:  # `learn` has reset the count.
                began -= self._reached
        super()._on_training_start()
        is_saved = behaviour is self._drift.behaviour and began == self._began
        if self._save_to is not None and not is_saved:
            fade = {} if self._fade_steps is None else {"fade_steps": self._fade_steps}
            behaviour.save(self._save_to, began=began, weight=self._full_weight, **fade)
        self._drift.behaviour, self._began, self._reached = behaviour, began, now
        self._rehearsed = weakref.ref(self.model)

    def _goes_on(self) -> bool:
        """Whether the model is the rehearsed one or a checkpoint of it, and not another run's."""
        if self._rehearsed is None or self._rehearsed() is self.model:
            return True
        return bool(max(self._began, 0) < self.model.num_timesteps <= self._reached)

    def _on_step(self) -> bool:
        self._reached = self.num_timesteps
        return super()._on_step()

    def _judge(self) -> Callable[[], None]:
        passed = max(self.model.num_timesteps - self._began, 0)
        left = 1.0 if self._fade_steps is None else 1 - passed / self._fade_steps
        if left <= 0:
            return lambda: None
        self._weight = self._full_weight * left
        return super()._judge()
