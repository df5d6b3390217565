"""The trial that holds a steady algorithm against SB3's own, and against cheaper cures."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.utils import LinearSchedule

from interference_monitor.diagnosis import summarise
from interference_monitor.studies import checked_arguments
from interference_sb3 import steady
from interference_sb3.greedy.callback import ForgettingCallback
from interference_sb3.greedy.rollouts import GreedyRollouts, evaluation_env
from interference_sb3.studies.pairs import PAIRS, Pair
from interference_sb3.studies.setups import Setup

Arm = Literal["stock", "steady", "third-rate", "linear-decay"]
_EVALUATIONS = 20
_FRESH_SEED = 10_000
_LONGEST_EPISODE = 27_000


def compare(
    *,
    seed: int,
    folder: Path,
    pair: str,
    arm: Arm = "steady",
    without: str = "",
    monitored: bool = False,
) -> dict[str, Any]:
    """One run of one of `PAIRS`. See docs/evidence/steady.md for the figures.

    :param without: a remedy that the steady arm leaves out.
    """
    task = PAIRS[pair]
    period = task.timesteps // _EVALUATIONS
    setup = Setup(
        seed,
        env=task.env,
        timesteps=task.timesteps,
        recipe="default" if monitored else "none",
        evaluation={"eval_freq": period, "n_eval_episodes": task.episodes},
        **task.settings | _changes(task, arm, without),
    )
    checkpoint = _BestCheckpoint(setup.greedy, period)
    setup.learn(task.timesteps, configure(str(folder), ["tensorboard"]), checkpoint)
    figures = curve_figures(setup.greedy.history.since(0).evaluations["return"])
    figures["final_return"] = _fresh_return(setup.model, task)
    if arm != "steady":
        checkpoint.restore()
        figures["checkpoint_return"] = _fresh_return(setup.model, task)
    if monitored:
        late = setup.monitors[""].history.since(setup.scored_from)
        churn = late.windows.get("policy_churn")
        figures["interference"] = summarise(late).interference
        figures["churn"] = None if churn is None else np.nanmean(churn)
    return figures


def curve_figures(returns: np.ndarray) -> dict[str, Any]:
    """
    >>> {name: float(x) for name, x in curve_figures(np.array([0.0, 8.0, 2.0, 6.0])).items()}
    {'return': 4.0, 'fall': 4.0, 'best_return': 8.0, 'whole_return': 4.0}
    """
    late = slice(len(returns) // 2, None)
    return {
        "return": returns[late].mean(),
        "fall": (np.maximum.accumulate(returns) - returns)[late].mean(),
        "best_return": returns.max(),
        "whole_return": returns.mean(),
    }


def _check(given: Mapping[str, Any]) -> dict[str, Any]:
    values = checked_arguments([compare], given, reserved=("seed", "folder"))
    if values["pair"] not in PAIRS:
        raise ValueError(f"`pair` must be one of {list(PAIRS)}, but is {values['pair']!r}.")
    _changes(PAIRS[values["pair"]], values.get("arm", "steady"), values.get("without", ""))
    return values


compare.check = _check  # type: ignore[attr-defined]


def _changes(task: Pair, arm: Arm, without: str) -> dict[str, Any]:
    known = getattr(steady, task.algorithm).all_remedies if arm == "steady" else ()
    if without and without not in known:
        raise ValueError(f"The {arm} arm of {task.algorithm} has no remedy {without!r}.")
    if arm == "steady":
        remedies = [name for name in known if name != without]
        return {"algorithm": f"steady.{task.algorithm}", "remedies": remedies}
    rate = task.settings["learning_rate"]
    decays = isinstance(rate, LinearSchedule)
    first = (rate.start if decays else rate) / (3 if arm == "third-rate" else 1)
    rate = LinearSchedule(first, 0, 1) if decays or arm == "linear-decay" else first
    return {"algorithm": f"stable_baselines3:{task.algorithm}", "learning_rate": rate}


def _fresh_return(model: Any, task: Pair) -> float:
    env = evaluation_env(task.env, 2 * task.episodes)
    rollouts = GreedyRollouts(env, 2 * task.episodes)
    returns = rollouts.returns(model, _FRESH_SEED, 1.0, False, _LONGEST_EPISODE)
    env.close()
    return float(returns.mean())


class _BestCheckpoint(BaseCallback):
    """Keeps what `EvalCallback` would, by `greedy`'s scores, with its normaliser."""

    def __init__(self, greedy: ForgettingCallback, period: int) -> None:
        super().__init__()
        self._greedy, self._period, self._best = greedy, period, -np.inf

    def restore(self) -> None:
        self.model.policy.load_state_dict(self._weights)
        if (normaliser := self.model.get_vec_normalize_env()) is not None:
            normaliser.obs_rms = self._statistics

    def _on_step(self) -> bool:
        if self.num_timesteps % self._period < 2 * self.model.n_envs:  # Just after an evaluation.
            self._on_training_end()
        return True

    def _on_training_end(self) -> None:
        returns = self._greedy.history.since(0).evaluations["return"]
        if len(returns) and returns[-1] > self._best:
            self._best, self._weights = returns[-1], copy.deepcopy(self.model.policy.state_dict())
            statistics: Any = getattr(self.model.get_vec_normalize_env(), "obs_rms", None)
            self._statistics = copy.deepcopy(statistics)
