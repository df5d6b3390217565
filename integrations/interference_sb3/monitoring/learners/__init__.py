"""One TD error for each family of SB3 algorithms."""

from typing import Any

from interference_sb3.monitoring.learners.base import ModelLearner
from interference_sb3.monitoring.learners.critics import (
    CrossQLearner,
    SACLearner,
    TD3Learner,
    TQCLearner,
)
from interference_sb3.monitoring.learners.discrete import (
    APILearner,
    DQNLearner,
    QRDQNLearner,
    StagedLearner,
)
from interference_sb3.monitoring.learners.on_policy import TRPOLearner, ValueLearner
from interference_sb3.monitoring.learners.recurrent import RecurrentLearner

__all__ = ["ModelLearner", "learner_for", "stock_class"]

# By package and class name, so that sb3-contrib need not be installed.
_LEARNERS: dict[tuple[str, str], type[ModelLearner]] = {
    ("interference_sb3", "DQN"): StagedLearner,
    ("interference_sb3", "FQI"): StagedLearner,
    ("interference_sb3", "API"): APILearner,
    ("interference_sb3", "SAC"): SACLearner,
    ("interference_sb3", "TD3"): TD3Learner,
    ("interference_sb3", "PPO"): ValueLearner,
    ("interference_sb3", "A2C"): ValueLearner,
    ("stable_baselines3", "DQN"): DQNLearner,
    ("stable_baselines3", "SAC"): SACLearner,
    ("stable_baselines3", "TD3"): TD3Learner,
    ("stable_baselines3", "DDPG"): TD3Learner,
    ("stable_baselines3", "PPO"): ValueLearner,
    ("stable_baselines3", "A2C"): ValueLearner,
    ("sb3_contrib", "QRDQN"): QRDQNLearner,
    ("sb3_contrib", "TQC"): TQCLearner,
    ("sb3_contrib", "CrossQ"): CrossQLearner,
    ("sb3_contrib", "TRPO"): TRPOLearner,
    ("sb3_contrib", "MaskablePPO"): ValueLearner,
    ("sb3_contrib", "RecurrentPPO"): RecurrentLearner,
}
_REFUSALS = {
    ("sb3_contrib", "ARS"): "it has no value network and takes no gradient steps. Use PPO",
}


def learner_for(model: Any) -> ModelLearner:
    return _LEARNERS[_key(stock_class(model))](model)


def stock_class(model: Any) -> type:
    """The supported algorithm that `model` is an instance of."""
    reason = f"its TD error is unknown. Use one of {', '.join(sorted({n for _, n in _LEARNERS}))}"
    for cls in type(model).__mro__:
        key = _key(cls)
        if key in _LEARNERS:
            return cls
        if key[0] == "sbx":
            reason = "SBX trains in JAX, not PyTorch. Use the same algorithm from Stable-Baselines3"
        reason = _REFUSALS.get(key, reason)
    raise ValueError(f"{type(model).__name__} cannot be measured: {reason}, or drop the callback.")


def _key(cls: type) -> tuple[str, str]:
    return cls.__module__.partition(".")[0], cls.__name__
