"""Every read of SB3's private attributes, and of the way its buffers and loggers are laid out."""

import inspect
import re
import weakref
from collections.abc import Callable, Hashable
from itertools import takewhile
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import TensorBoardOutputFormat
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import (
    VecCheckNan,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    VecVideoRecorder,
)
from torch.utils.tensorboard import SummaryWriter

from interference_monitor import Transitions, map_observations

_NOT_SETUP = {"device", "env", "policy", "policy_kwargs", "tensorboard_log", "verbose"}
_PASS_ALL_ON = (VecCheckNan, VecMonitor, VecVideoRecorder)


class LearnCall:
    """The `learn()` that is running now. An exception ends one without telling its callbacks."""

    def __init__(self, model: Any) -> None:
        self._model, self._start_time = weakref.ref(model), model.start_time

    @property
    def is_current(self) -> bool:
        """False once another `learn()` has begun."""
        model = self._model()
        return model is not None and bool(model.start_time == self._start_time)


def sync_calls(model: Any) -> int:
    """Steps of the vector environment between two target syncs of DQN or QRDQN."""
    return int(model.target_update_interval // model.n_envs or 1)


def sync_counter(model: Any, target: Any) -> Callable[[], Hashable]:
    """Counts the target syncs of DQN or QRDQN, by a number that survives reset and load."""
    package = type(model)._on_step.__module__.partition(".")[0]
    if package not in ("stable_baselines3", "sb3_contrib"):
        *_, last_weights = target.parameters()  # A subclass may sync when it likes, so look.
        return lambda: last_weights.numpy(force=True).tobytes()
    return lambda: model._n_calls // sync_calls(model)


def log_destination(model: Any) -> tuple[str | None, SummaryWriter | None]:
    """The run's folder and writer. SB3's default logger has only a temporary folder."""
    logger = getattr(model, "_logger", None)
    for output in logger.output_formats if logger else []:
        if isinstance(output, TensorBoardOutputFormat):
            return output.writer.get_logdir(), output.writer
    return (model.logger.get_dir() if model._custom_logger else None), None


def describe_setup(model: Any) -> dict[str, str]:
    """The task, its wrappers and the constructor's arguments: what seeds have in common."""
    first_env = next(iter(getattr(getattr(model.get_env(), "unwrapped", None), "envs", [])), None)
    setup: dict[str, Any] = {
        "algorithm": type(model).__name__,
        "policy": type(model.policy).__name__,
    }
    setup |= {"task": first_env or model.observation_space, "n_envs": model.n_envs}
    setup |= {"normalised": model.get_vec_normalize_env() is not None, **model.policy_kwargs}
    for cls in type(model).__mro__:
        for name in inspect.signature(cls.__init__).parameters:  # type: ignore[misc]
            if name not in _NOT_SETUP and vars(model).get(name) is not None:
                setup[name] = vars(model)[name]
    return {name: _described(value) for name, value in setup.items()}


def _described(value: Any) -> str:
    """A schedule is told by the numbers in it. Calling it might change the run."""
    if inspect.isfunction(value):
        parts = [*inspect.getclosurevars(value).nonlocals.values(), *value.__code__.co_consts]
        value = f"{value.__name__}{[part for part in parts if isinstance(part, int | float)]}"
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))[:1_000]


def new_episodes(model: Any, last_seen: Any) -> list[dict[str, Any]]:
    """What SB3's `Monitor` wrapper noted of the episodes that ended after `last_seen`."""
    newest_first = reversed(model.ep_info_buffer or ())
    return list(takewhile(lambda episode: episode is not last_seen, newest_first))[::-1]


def planned_timesteps(model: Any) -> float:
    return float(model._total_timesteps)


def normalisation(fields: dict[str, Any]) -> tuple[VecNormalize | None, bool | None]:
    """What normalises a model's observations, and whether nothing does. `fields` may be saved ones.

    SB3 saves no `VecNormalize`. An on-policy model keeps a raw observation only behind one, but
    an off-policy model always does, so there a file cannot tell.
    """
    if fields.get("env") is not None:
        wrapper = fields["_vec_normalize_env"]
        return (wrapper, False) if wrapper and wrapper.norm_obs else (None, True)
    seen = fields.get("_last_obs")
    if seen is None:  # It never saw its environment.
        return None, None
    parts: Any = seen.values() if isinstance(seen, dict) else [seen]
    if fields.get("_last_original_obs") is None or all(part.dtype != np.float32 for part in parts):
        return None, True
    return None, None if "replay_buffer_class" in fields else False


def has_raw_observations(model: Any) -> bool:
    """False where a wrapper outside `VecNormalize` reworks the normalised observations."""
    return _is_raw(model, "norm_obs", _PASS_ALL_ON)


def has_raw_rewards(model: Any) -> bool:
    """False where a wrapper outside `VecNormalize` may rework the normalised rewards."""
    return _is_raw(model, "norm_reward", (*_PASS_ALL_ON, VecFrameStack, VecTransposeImage))


def _is_raw(model: Any, switch: str, harmless: tuple[type, ...]) -> bool:
    wrapper, env = model.get_vec_normalize_env(), model.get_env()
    if not getattr(wrapper, switch, False) or isinstance(model, OffPolicyAlgorithm):
        return True
    while isinstance(env, harmless):
        env = env.venv  # type: ignore[attr-defined]
    return env is wrapper


class BufferReader:
    """Reads a replay buffer's arrays. Its `sample` would draw from the global generator.

    Slots are numbered in the order in which they were written, and rows slot by slot.
    """

    def __init__(self, buffer: Any) -> None:
        if not isinstance(buffer, ReplayBuffer):
            raise ValueError(
                f"The replay buffer, a {type(buffer).__name__}, cannot be read. "
                "Use a subclass of SB3's ReplayBuffer, or pass an `eval_set`."
            )
        self.buffer: Any = buffer
        self._steps = getattr(buffer, "n_steps", 1)
        self.spare_slots = buffer.buffer_size - self._steps - 2
        if self.spare_slots < 1:
            raise ValueError(
                f"The replay buffer holds only {buffer.buffer_size} steps of each environment. "
                "Raise `buffer_size`, or pass an `eval_set`."
            )
        self._written = buffer.pos + buffer.full * buffer.buffer_size
        # Saving memory, a full buffer's oldest observation is already overwritten.
        self._reported = (buffer.pos + buffer.optimize_memory_usage) * buffer.full

    def new_rows(self) -> tuple[int, int]:
        """The numbers of the rows that became complete since the last call."""
        buffer = self.buffer
        if buffer.pos < self._written and not buffer.full:  # The user emptied it.
            self._written = self._reported = 0
        self._written += (buffer.pos - self._written) % buffer.buffer_size
        start = self._reported
        self._reported = max(start, self._written - (self._steps - 1))
        return start * buffer.n_envs, self._reported * buffer.n_envs

    def fetch(self, rows: np.ndarray) -> Transitions:
        buffer = self.buffer
        slots, envs = np.divmod(rows, buffer.n_envs)
        slots %= buffer.buffer_size
        rewards, last, steps = buffer.rewards[slots, envs], slots, None
        if self._steps > 1:
            ahead = (slots[:, None] + np.arange(self._steps)) % buffer.buffer_size, envs[:, None]
            ends = (buffer.dones[ahead] + buffer.timeouts[ahead]) > 0
            steps = np.where(ends.any(axis=1), ends.argmax(axis=1) + 1, self._steps)
            rewards, last = buffer.rewards[ahead], (slots + steps - 1) % buffer.buffer_size
        if buffer.optimize_memory_usage:
            following = buffer.observations[(last + 1) % buffer.buffer_size, envs]
        else:
            following = map_observations(lambda array: array[last, envs], buffer.next_observations)
        return Transitions(
            map_observations(lambda array: array[slots, envs], buffer.observations),
            buffer.actions[slots, envs],
            rewards,
            following,
            buffer.dones[last, envs] * (1 - buffer.timeouts[last, envs]),
            steps,
        )


class StepReader:
    """Reads on-policy steps from the rollout loop, before SB3 adds γ·V to truncated rewards."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._wrapper = model.get_vec_normalize_env()
        self._unnormalise = getattr(self._wrapper, "norm_obs", False) and has_raw_observations(
            model
        )
        self._raw_rewards = getattr(self._wrapper, "norm_reward", False) and has_raw_rewards(model)
        self._observations = self._raw(model._last_obs)

    def read(self, loop: dict[str, Any]) -> tuple[Any, ...]:
        """The arguments of `InterferenceMonitor.observe`, from the loop's local variables."""
        observations = self._observations if self._unnormalise else self._model._last_obs
        following = self._observations = self._raw(loop["new_obs"])
        terminated = loop["dones"]
        if np.count_nonzero(terminated):
            terminated, following = terminated.copy(), map_observations(np.copy, following)
            for env in np.flatnonzero(terminated).tolist():
                info = loop["infos"][env]
                last = info.get("terminal_observation")
                if last is not None:
                    terminated[env] = not info.get("TimeLimit.truncated", False)
                    last = self._wrapper.unnormalize_obs(last) if self._unnormalise else last
                    _set_row(following, env, last)
        rewards = self._wrapper.get_original_reward() if self._raw_rewards else loop["rewards"]
        actions = loop.get("clipped_actions", loop["actions"])
        return observations, actions, rewards, following, terminated

    def _raw(self, observations: Any) -> Any:
        return self._wrapper.get_original_obs() if self._unnormalise else observations


def _set_row(observations: Any, row: int, value: Any) -> None:
    if isinstance(observations, dict):
        for key, array in observations.items():
            _set_row(array, row, value[key])
    else:  # Undoing the normalisation leaves whole numbers a little off.
        observations[row] = np.rint(value) if observations.dtype.kind in "iu" else value


def last_observations(fields: dict[str, Any]) -> Any:
    """What the policy was last given by each environment, or None. `fields` may be saved ones."""
    return fields.get("_last_obs")
