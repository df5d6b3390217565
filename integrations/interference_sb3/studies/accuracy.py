"""A trial that holds the measure against the true change in accuracy, on a task with known odds."""

from pathlib import Path
from typing import Any, Literal

import gymnasium
import numpy as np
import torch
from scipy.stats import spearmanr

import interference_sb3
from interference_monitor import Transitions, measures
from interference_monitor.studies import check_trial
from interference_sb3.monitoring.callback import InterferenceCallback

ROWS = 500


class _Tables:
    """The odds of a toy-text environment, by state, action and next state."""

    def __init__(self, task: Any) -> None:
        self.outcomes = task.P
        shape = task.observation_space.n, task.action_space.n
        self.rewards, self.going_on = np.zeros(shape), np.zeros((*shape, shape[0]))
        for state, action in np.ndindex(*shape):
            for chance, following, reward, terminated in task.P[state][action]:
                self.rewards[state, action] += chance * reward
                self.going_on[state, action, following] += chance * (not terminated)
        self.states = np.flatnonzero(self.going_on.any(axis=(0, 1)))

    def sample(self, generator: np.random.Generator) -> Transitions:
        """From states and actions that are drawn uniformly."""
        rows = []
        for state in generator.choice(self.states, ROWS):
            action = generator.integers(self.rewards.shape[1])
            outcomes = self.outcomes[state][action]
            drawn = generator.choice(len(outcomes), p=[outcome[0] for outcome in outcomes])
            _, following, reward, terminated = outcomes[drawn]
            rows.append((state, action, reward, following, terminated))
        return Transitions(*zip(*rows, strict=True))

    def true_targets(self, frozen: np.ndarray, gamma: float, is_api: bool) -> np.ndarray:
        """The paper's f*: one backup of the frozen Q, or for API its greedy policy's values."""
        values = frozen.max(axis=1)
        if is_api:
            chosen = np.arange(len(frozen)), frozen.argmax(axis=1)
            steps = np.eye(len(frozen)) - gamma * self.going_on[chosen]
            values = np.linalg.solve(steps, self.rewards[chosen])
        targets: np.ndarray = self.rewards + gamma * self.going_on @ values
        return targets


def compare_with_truth(
    *,
    seed: int,
    folder: Path,
    env: str,
    algorithm: Literal["FQI", "API"],
    timesteps: int,
    env_kwargs: dict[str, Any] | None = None,
) -> dict[str, float | None]:
    """How well the measure, and gradient alignment, follow the truth on the same rows."""
    task = gymnasium.make(env, **env_kwargs or {})
    tables = _Tables(task.unwrapped)
    rows = tables.sample(np.random.default_rng(seed))
    options = {"seed": seed, "device": "cpu", "policy_kwargs": {"net_arch": [64, 64]}}
    if algorithm == "API":
        options["paper"] = True
    model = getattr(interference_sb3, algorithm)("MlpPolicy", task, **options)
    states, errors = torch.arange(len(tables.rewards)), []

    @torch.no_grad()
    def note_true_error() -> None:
        q, frozen = (net(states).double().numpy() for net in (model.q_net, model.q_net_target))
        truth = tables.true_targets(frozen, model.gamma, algorithm == "API")
        errors.append(np.square(truth - q)[rows.observations, rows.actions].mean())

    model.update_signals.register_step_pre_hook(note_true_error)
    model.update_signals.register_step_post_hook(note_true_error)
    monitor = InterferenceCallback(
        eval_set=rows, measure_every=1, window=1, companions=False, gradient_alignment=True
    )
    model.learn(timesteps, callback=monitor)
    true = np.diff(errors)[::2]
    iterations = (monitor.history.updates["timestep"] - 1) // model.target_update_interval

    def tails(changes: np.ndarray) -> list[float]:
        harm = measures.pointwise_interference(changes)
        return [measures.tail_mean(harm[iterations == k]) for k in np.unique(iterations)]

    figures: dict[str, Any] = {}
    for name, changes in (
        ("td", monitor.history.updates["accuracy_change"]),
        ("alignment", monitor.history.since(0).windows["first_order_change"]),
    ):
        figures[f"{name}/rank_correlation"] = _correlation(changes, true)
        figures[f"{name}/same_sign"] = np.mean((changes > 0) == (true > 0))
        figures[f"{name}/by_iteration"] = _correlation(tails(changes), tails(true))
    return figures


def _correlation(first: Any, second: Any) -> float | None:
    """There is none where one side is constant, as when no iteration did any harm."""
    is_constant = np.ptp(first) == 0 or np.ptp(second) == 0
    return None if is_constant else float(spearmanr(first, second).statistic)


def _check(given: dict[str, Any]) -> dict[str, Any]:
    values = check_trial(compare_with_truth, given)
    try:
        _Tables(gymnasium.make(values["env"], **values.get("env_kwargs", {})).unwrapped)
    except (gymnasium.error.Error, AttributeError, TypeError) as error:
        raise ValueError(f"`env` must be a toy-text task with a table `P`: {error}") from error
    return values


compare_with_truth.check = _check  # type: ignore[attr-defined]
