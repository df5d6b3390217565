"""Plays a checkpoint's episodes, and takes trial updates on a copy under the ordinary callback."""

import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from interference_monitor import map_observations
from interference_sb3 import internals
from interference_sb3.greedy.rollouts import GreedyRollouts, random_actions
from interference_sb3.monitoring.callback import InterferenceCallback
from interference_sb3.monitoring.learners.base import env_steps_per_update

COPIES = 10
"""Of the environment, for episodes."""
GATHERED = 3_000
"""Transitions that stand in for a past that was not saved."""
BUFFER_SIZE = 20_000
LEAST_PROGRESS_LEFT = 0.1
"""A rate that has decayed to 0 would hide how the run's last updates went."""

_PLAYED_STEPS, _MOST_EPISODES, _LONGEST_EPISODE = 5_000, 2_000, 5_000
_RANDOM_SHARE = 0.25
_UPDATES, _MEASURED_UPDATES, _MOST_STEPS = 128, 64, 8_000
_ONE_WINDOW = 10**15


class NotingBadData(VecEnvWrapper):
    """Notes NaN and infinity, and zeroes them in observations, on which a policy would raise."""

    field: str | None = None

    def reset(self) -> Any:
        return map_observations(self._finite, self.venv.reset())

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        if not np.isfinite(rewards).all():
            self.field = self.field or "rewards"
        return map_observations(self._finite, observations), rewards, dones, infos

    def _finite(self, observations: np.ndarray) -> np.ndarray:
        if np.isfinite(observations).all():
            return observations
        self.field = self.field or "observations"
        return np.where(np.isfinite(observations), observations, 0)


def play(model: Any, env: VecEnv, seed: int, at_random: bool = False) -> np.ndarray:
    """Returns of greedy episodes: one from each copy, and more if episodes are short."""
    lengths = [episode["l"] for episode in model.ep_info_buffer or ()] or [_LONGEST_EPISODE]
    rounds = math.ceil(min(_PLAYED_STEPS / np.mean(lengths), _MOST_EPISODES) / COPIES)
    limit = max(_LONGEST_EPISODE, max(lengths))
    if at_random:  # They cost no passes, and all else is compared with them.
        model, rounds = _random_player(model, env, seed), 3 * rounds
    returns = GreedyRollouts(env, rounds * COPIES).returns(model, seed, 1.0, False, limit)
    if np.isfinite(returns).sum() < COPIES / 2:
        raise ValueError("The environment gives NaN or infinite rewards in most episodes. Mend it.")
    finite: np.ndarray = returns[np.isfinite(returns)]
    return finite


def _random_player(model: Any, env: VecEnv, seed: int) -> Any:
    @wraps(model.predict)  # so that it gets masks if the model does
    def predict(*_: Any, action_masks: Any = None, **__: Any) -> tuple[np.ndarray, None]:
        return random_actions(model.action_space, env.num_envs, action_masks), None

    model.action_space.seed(seed)
    return SimpleNamespace(predict=predict, get_vec_normalize_env=model.get_vec_normalize_env)


def take_trial_updates(
    model: Any, seed: int, on_step: Callable[[int], object]
) -> InterferenceCallback:
    """`model` is used up by it."""
    internals.hold_schedules(model, LEAST_PROGRESS_LEFT)
    model.action_space.seed(seed)
    steps, updates = _trial_size(model)
    monitor = InterferenceCallback(
        measure_every=max(1, updates // _MEASURED_UPDATES), window=_ONE_WINDOW, seed=seed
    )

    def show_progress(*_: Any) -> bool:
        on_step(model.n_envs)
        return True

    def learn(timesteps: float, *callbacks: InterferenceCallback) -> None:
        every = [*callbacks, ConvertCallback(show_progress)]
        model.learn(math.ceil(timesteps), every, log_interval=None, reset_num_timesteps=False)

    buffer = getattr(model, "replay_buffer", None)
    with _unannounced():
        try:
            if not has_finite_weights(model):
                steps = 0  # The callback still looks through a buffer for bad data.
            elif buffer is None:
                with _without_updates(model):
                    rollout = model.n_steps * model.n_envs
                    learn(max(0, GATHERED // rollout - 1) * rollout, monitor)
            elif not buffer.size():
                _fill_buffer(model, learn)
            learn(steps, monitor)
        except ValueError, RuntimeError:  # Torch's distributions refuse NaN.
            if has_finite_weights(model) and "bad_data" not in monitor.history.info.incidents:
                raise
        finally:
            monitor.close()
    return monitor


def has_finite_weights(model: Any) -> bool:
    return all(weights.isfinite().all() for weights in model.policy.parameters())


def _trial_size(model: Any) -> tuple[float, int]:
    """Timesteps, and about how many updates they bring. On-policy, at least one rollout."""
    if hasattr(model, "train_freq"):
        each = env_steps_per_update(model) * model.n_envs
        frequency, unit = model.train_freq
        least = frequency * model.n_envs if unit.value == "step" else 1
    else:
        least = model.n_steps * model.n_envs
        epochs = getattr(model, "n_epochs", getattr(model, "n_critic_updates", 1))
        each = min(getattr(model, "batch_size", least), least) / epochs
    steps = max(least, min(_UPDATES * each, _MOST_STEPS))
    return steps, round(steps / each)


def _fill_buffer(model: Any, learn: Callable[[float], None]) -> None:
    """As in a real buffer, random actions come first, and then the model's own."""
    never = 10**18
    with _without_updates(model), _changed(model, target_update_interval=never):
        with _changed(model, learning_starts=never):
            learn(GATHERED * _RANDOM_SHARE)
        learn(GATHERED * (1 - _RANDOM_SHARE))


def _without_updates(model: Any) -> Any:
    return _changed(model, train=lambda *_, **__: None)


def _changed(model: Any, **attributes: Any) -> Any:
    return patch.multiple(model, create=True, **attributes)


@contextmanager
def _unannounced() -> Iterator[None]:
    """What the callback says of the trial is not yet the judgement of the checkpoint."""
    logger, thread = logging.getLogger("interference_monitor"), threading.get_ident()

    def is_kept(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno > logging.WARNING

    logger.addFilter(is_kept)
    try:
        yield
    finally:
        logger.removeFilter(is_kept)
