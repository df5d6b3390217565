"""What all SB3 learners share."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from interference_monitor import Learner, Normaliser, StepHooks, Steppable, Watch, Workload
from interference_sb3 import internals
from interference_sb3.monitoring.normalisation import NormalisationTracker

_PAIRS_IN_A_STEP = 100_000


class ModelLearner(Learner):
    """The TD error of an SB3 model, and where its updates begin and end."""

    follows_rollouts = False
    """Whether `on_rollout_end` has work to do."""
    starts_with_rollout_end = False
    """Whether the first update after a rollout moves weights before any optimizer steps."""

    def __init__(self, model: Any) -> None:
        self.model = model
        buffer = getattr(model, "replay_buffer", None)
        self._discounter: Any = buffer if hasattr(buffer, "n_steps") else model
        normalised = model.get_vec_normalize_env() is not None
        self._normalisation = NormalisationTracker(model) if normalised else None

    @property
    def gamma(self) -> float:  # type: ignore[override]
        return float(self._discounter.gamma)

    @property
    def optimizer(self) -> Steppable:
        """The one whose steps are the updates."""
        optimizer: Steppable = self.model.policy.optimizer
        return optimizer

    def normaliser(self) -> Normaliser | None:
        return None if self._normalisation is None else self._normalisation.current()

    def signals(self, target: Any) -> dict[str, float]:
        signals = {"learning_rate": internals.learning_rate(self.model)}
        if hasattr(self.model, "exploration_rate"):
            signals["exploration"] = float(self.model.exploration_rate)
        return signals

    def iteration(self) -> Hashable:
        """A value that changes when the target does. By default it does for every update."""
        return object()

    def further_hooks(self, watch: Watch) -> list[StepHooks]:
        """Hooks on the model's other optimizers."""
        return []

    def before_saving(self) -> None:
        """Called as an update begins, at least for each one that is measured."""

    def on_rollout_end(self) -> None:
        """Called before the updates that follow a rollout."""


def with_quantile_loss(workload: Workload, pairs: int) -> Workload:
    """The loss over so many `pairs` of quantiles can cost far more than the network."""
    return replace(workload, optimizers=workload.optimizers + pairs / _PAIRS_IN_A_STEP)


def env_steps_per_update(model: Any) -> float:
    """Of an off-policy model. An episode is taken as 100 steps."""
    frequency, unit = model.train_freq
    if model.gradient_steps < 0:
        return float(1 / model.n_envs)
    return float(frequency * (1 if unit.value == "step" else 100) / max(model.gradient_steps, 1))
