"""The default trial: train one SB3 model, and score the late part of its run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.logger import Logger, configure

from interference_monitor import History, measures
from interference_monitor.diagnosis import summarise
from interference_sb3.studies.setups import Setup, typed_settings


def train(*, seed: int, folder: Path, **settings: Any) -> dict[str, Any]:
    """See docs/studies.md for the settings and the figures."""
    setup = Setup(seed, **settings)

    def has_diverged() -> bool:
        return any(monitor.history.info.diverged for monitor in setup.monitors.values())

    try:
        setup.learn(setup.timesteps, configure(str(folder), ["tensorboard"]))
    except ValueError, RuntimeError:
        if not has_diverged():  # A policy that holds NaN ends its run itself.
            raise
    figures = _performance(setup.greedy.history.since(setup.scored_from))
    for prefix, callback in setup.monitors.items():
        harm = _harm(callback.history.since(setup.scored_from))
        figures |= {prefix + name: value for name, value in harm.items()}
    return figures | {"diverged": has_diverged()}


def _check(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in their proper types. Starting the run shows what the types cannot."""
    values = typed_settings(given)
    refusals = AssertionError, ImportError, MemoryError, RuntimeError, TypeError
    try:
        setup = Setup(0, **_with_brief_evaluation(values))
        setup.model.policy.set_training_mode(True)  # refuses a policy that it cannot train
        setup.learn(0, Logger(None, []))
    except (gymnasium.error.Error, *refusals) as error:
        algorithm = values.get("algorithm", "DQN")
        raise ValueError(f"{algorithm} cannot be set up on {values['env']}: {error}") from error
    return values


def _with_brief_evaluation(values: dict[str, Any]) -> dict[str, Any]:
    """A run starts with an evaluation, and one step of it shows as much as all."""
    given, limits = values.get("evaluation", {}), ("n_eval_episodes", "max_episode_steps")
    return values | {"evaluation": given | {name: min(given.get(name, 1), 1) for name in limits}}


train.check = _check  # type: ignore[attr-defined]


def _performance(history: History) -> dict[str, Any]:
    returns, forgetting = (history.evaluations[name] for name in ("return", "forgetting"))
    forgetting = forgetting[~np.isnan(forgetting)]
    return {
        "return": returns.mean() if len(returns) else None,
        "forgetting": measures.tail_mean(forgetting) if len(forgetting) else None,
    }


def _harm(history: History) -> dict[str, Any]:
    summary, errors = summarise(history), history.windows.get("squared_td_error")
    return {
        "interference": summary.interference,
        "mean_interference": summary.mean_interference,
        "squared_td_error": None if errors is None else errors.mean(),
        **{f"percent/{block}": share for block, share in summary.block_percentages.items()},
    }
