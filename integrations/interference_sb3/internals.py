"""Every read of SB3's private attributes."""

import copy
import inspect
import re
import weakref
from annotationlib import Format
from collections.abc import Callable, Hashable
from itertools import takewhile
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.logger import TensorBoardOutputFormat
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import configure_logger
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    VecVideoRecorder,
)
from torch import nn
from torch.utils.tensorboard import SummaryWriter

LAST_OBSERVATIONS = "_last_obs"
_NOT_SETUP = {"device", "env", "policy", "policy_kwargs", "tensorboard_log", "verbose"}
_LONG_WARM_UP = 1_000
_PASS_ALL_ON = (VecCheckNan, VecMonitor, VecVideoRecorder)


class LearnCall:
    """The `learn()` that is running now. An exception ends one without telling its callbacks."""

    def __init__(self, model: Any) -> None:
        self._model, self.start_time = weakref.ref(model), model.start_time

    @property
    def is_current(self) -> bool:
        """False once another `learn()` has begun."""
        model = self._model()
        return model is not None and bool(model.start_time == self.start_time)


def sync_calls(model: Any) -> int:
    """Steps of the vector environment between two target syncs of DQN or QRDQN."""
    return int(model.target_update_interval // model.n_envs or 1)


def sync_counter(model: Any, target: Any) -> Callable[[], Hashable]:
    """Counts the target syncs of DQN or QRDQN, by a number that survives reset and load."""
    package = type(model)._on_step.__module__.partition(".")[0]
    if package not in ("stable_baselines3", "sb3_contrib"):
        *_, last_weights = target.parameters()  # A subclass may sync when it likes, so look.
        return lambda: last_weights.numpy(force=True).tobytes()
    return lambda: model._n_calls // (model.target_update_interval // model.n_envs or 1)


def log_destination(model: Any) -> tuple[str | None, SummaryWriter | None]:
    """The run's folder and writer. SB3's default logger has only a temporary folder."""
    for output in model.logger.output_formats:
        if isinstance(output, TensorBoardOutputFormat):
            return output.writer.get_logdir(), output.writer
    return (model.logger.get_dir() if model._custom_logger else None), None


def give_logger(model: Any) -> None:
    """`train()` needs one, and a new or loaded model gets its own only from `learn()`."""
    if not hasattr(model, "_logger"):
        model._logger = configure_logger(model.verbose, model.tensorboard_log, "offline")


def describe_setup(model: Any) -> dict[str, str]:
    """The task, its wrappers and the constructor's arguments: what seeds have in common."""
    setup: dict[str, Any] = {
        "algorithm": type(model).__name__,
        "policy": type(model.policy).__name__,
    }
    setup |= {"task": _task(model), "n_envs": model.n_envs}
    setup |= {"normalised": model.get_vec_normalize_env() is not None, **model.policy_kwargs}
    setup |= _normalisable(model.observation_space)
    for cls in type(model).__mro__:
        # A subclass's annotations may name types that exist only for the type checker.
        signature = inspect.signature(cls.__init__, annotation_format=Format.FORWARDREF)  # type: ignore[misc]
        for name in signature.parameters:
            if name not in _NOT_SETUP and vars(model).get(name) is not None:
                setup[name] = vars(model)[name]
    return {name: _described(value) for name, value in setup.items()}


def _normalisable(space: Any) -> dict[str, list[str]]:
    """The keys of the observations that suit VecNormalize, unless all do."""
    parts = space.spaces if isinstance(space, spaces.Dict) else {"": space}
    keys = [
        k for k, part in parts.items() if isinstance(part, spaces.Box) and not is_image_space(part)
    ]
    return {} if len(keys) == len(parts) else {"normalisable": keys}


def _task(model: Any) -> Any:
    """The first environment, as it prints with its wrappers; failing that, its spaces."""
    env = getattr(model.get_env(), "unwrapped", None)
    if isinstance(env, DummyVecEnv):
        options = dict(getattr(env.envs[0].unwrapped.spec, "kwargs", {}))
        options.pop("render_mode", None)
        return f"{env.envs[0]}{options or ''}"
    if isinstance(env, SubprocVecEnv) and not (env.closed or env.waiting):
        # Not its `spec`: a worker that cannot pickle its answer dies, and the run with it.
        return env.env_method("__repr__", indices=0)[0]
    return model.observation_space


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


def what_started_over(model: Any) -> dict[str, Any]:
    """What a trained model has lost as `learn()` begins: its low exploration, or its statistics."""
    lost: dict[str, Any] = {}
    if not has_updates(model):
        return lost
    if not model.num_timesteps and hasattr(model, "exploration_rate"):
        before, after = float(model.exploration_rate), float(model.exploration_schedule(1.0))
        lost |= {"before": before, "after": after} if after > before + 0.25 else {}
    elif not model.num_timesteps and getattr(model, "learning_starts", 0) >= _LONG_WARM_UP:
        lost |= {"before": 0.0, "after": 1.0}
    wrapper = model.get_vec_normalize_env()
    if wrapper and wrapper.norm_obs and wrapper.training:
        rms = wrapper.obs_rms
        seen = min(part.count for part in (rms.values() if isinstance(rms, dict) else [rms]))
        lost |= {"new_statistics": True} if seen < model.n_envs + 1 else {}
    return lost


def learning_rate(model: Any) -> float:
    """That of the last update. Calling the schedule might change the run."""
    optimizer = getattr(model, "actor", model.policy).optimizer
    return float(min(group["lr"] for group in optimizer.param_groups))


def has_updates(model: Any) -> bool:
    return bool(model._n_updates)


def is_pretrained(model: Any) -> bool:
    """Whether it has taken updates, or the layer that acts is not as SB3 makes it."""
    if has_updates(model):
        return True
    policy = model.policy
    parts = (getattr(policy, name, None) for name in ("action_net", "actor", "q_net"))
    acting = next((part for part in parts if part is not None), policy)
    heads = [
        part for part in getattr(acting, "mu", acting).modules() if isinstance(part, nn.Linear)
    ]
    if not heads:
        return False
    if getattr(policy, "ortho_init", False):
        return heads[-1].bias is not None and bool(heads[-1].bias.any())
    torchs_limit = 1.001 * heads[-1].in_features ** -0.5
    return bool(heads[-1].weight.abs().max() > torchs_limit)


def planned_end(model: Any) -> float:
    return float(model._total_timesteps)


def normalisation(fields: dict[str, Any]) -> tuple[VecNormalize | None, bool | None]:
    """What normalises a model's observations, and whether nothing does. `fields` may be saved ones.

    SB3 saves no `VecNormalize`. An on-policy model keeps a raw observation only behind one, but
    an off-policy model always does, so there a file cannot tell.
    """
    if fields.get("env") is not None:
        wrapper = fields["_vec_normalize_env"]
        return (wrapper, False) if wrapper and wrapper.norm_obs else (None, True)
    seen = fields.get(LAST_OBSERVATIONS)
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


def overrides(buffer: Any, method: str) -> bool:
    """Whether a buffer's `method` is not one that SB3 wrote."""
    module = getattr(getattr(buffer, method), "__module__", None) or ""
    return not module.startswith("stable_baselines3.")


def target_steps(model: Any) -> int:
    """The most steps of rewards that one of the model's targets spans."""
    buffer = getattr(model, "replay_buffer", None)
    return int(getattr(model, "target_steps", getattr(buffer, "n_steps", 1)))


def own_way_of_reading(buffer: Any) -> str | None:
    """The name of a method by which a subclass turns its arrays into samples differently."""
    methods = ["_get_samples", "_normalize_obs", "_normalize_reward"]
    methods += ["_get_real_samples"] * hasattr(buffer, "_get_real_samples")
    return next((method for method in methods if overrides(buffer, method)), None)


def step_to_store(model: Any, loop: dict[str, Any]) -> dict[str, Any]:
    """What an off-policy model is about to store, by the names of its buffer's arrays."""
    wrapper = model.get_vec_normalize_env()
    step = {
        "observations": model._last_original_obs if wrapper else model._last_obs,
        "actions": loop["buffer_actions"],
        "rewards": wrapper.get_original_reward() if wrapper else loop["rewards"],
        "dones": loop["dones"],
    }
    if not (loop["dones"].any() or model.optimize_memory_usage):
        step["next_observations"] = wrapper.get_original_obs() if wrapper else loop["new_obs"]
    return copy.deepcopy(step)


def hold_schedules(model: Any, least: float) -> None:
    """Keep every schedule of a loaded copy where it was saved, or at `least` of the run to go."""
    model._current_progress_remaining = max(model._current_progress_remaining, least)
    model._update_current_progress_remaining = lambda *_: None


def saved_progress(fields: dict[str, Any]) -> tuple[int, float]:
    """SB3's count of updates, and the share of the run that was still to go."""
    return int(fields["_n_updates"]), float(fields["_current_progress_remaining"])


def kept_raw_observation(fields: dict[str, Any]) -> bool | None:
    """A saved on-policy model has one only behind `VecNormalize`. None if it never took a step."""
    if fields.get(LAST_OBSERVATIONS) is None or "_last_original_obs" not in fields:
        return None
    return fields["_last_original_obs"] is not None


def was_resumed(fields: dict[str, Any]) -> bool:
    """Whether a saved model's last `learn()` went on from an earlier timestep."""
    return bool(fields.get("_num_timesteps_at_start"))


def last_observations(fields: dict[str, Any]) -> Any:
    """What the policy was last given by each environment, or None. `fields` may be saved ones."""
    return fields.get("_last_obs")


def start_new_episodes(model: Any) -> None:
    """Reset the environment and tell the model, as `learn()` does at the start of a run."""
    model._last_obs, wrapper = model.get_env().reset(), model.get_vec_normalize_env()
    model._last_episode_starts = np.ones(model.n_envs, dtype=bool)
    if wrapper is not None:
        model._last_original_obs = wrapper.get_original_obs()


def lstm_states(model: Any) -> np.ndarray:
    """What RecurrentPPO's next step starts from: (env, pi or vf, hidden or cell, layer, unit)."""
    states = np.array([[part.numpy(force=True) for part in of] for of in model._last_lstm_states])
    states[:, :, :, np.asarray(model._last_episode_starts, dtype=bool)] = 0
    return np.moveaxis(states, 3, 0)


def let_go_of_model(callback: Any) -> None:
    """SB3 leaves a finished callback with its model, and with variables that lead back to both."""
    if not isinstance(callback.model, weakref.ProxyType):  # RL Zoo ends a training twice.
        callback.model = weakref.proxy(callback.model)
    callback.locals, callback.globals = {}, {}
