"""Reads a checkpoint: which algorithm wrote it, and copies of its model that can write nothing."""

import pkgutil
import zipfile
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import stable_baselines3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import DISABLED, Logger
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage

from interference_sb3 import internals, policies, steady
from interference_sb3.inspection.files import Files, Skimmed, reading
from interference_sb3.value_based import algorithms

_MODEL = "a model that SB3 saved"
_CONTRIB_BY_POLICY = {
    "CrossQPolicy": "CrossQ",
    "MaskableActorCriticPolicy": "MaskablePPO",
    "QRDQNPolicy": "QRDQN",
    "RecurrentActorCriticPolicy": "RecurrentPPO",
    "TQCPolicy": "TQC",
}
_OURS = {"dqn": algorithms.DQN, "fqi": algorithms.FQI, "api": algorithms.API}


class Saved:
    """A checkpoint's settings. Its weights are read only by `load`.

    :param algorithm: the class, its `module:name`, or "dqn", "fqi" or "api" for one of ours.
    """

    def __init__(self, files: Files, algorithm: type | str | None = None) -> None:
        self.files, path = files, files.model
        if not zipfile.is_zipfile(path):
            raise ValueError(f"{path} is cut off, or is no zip file.")
        with reading(path, _MODEL), zipfile.ZipFile(path) as archive:
            self.fields: dict[str, Any] = json_to_data(archive.read("data").decode())
            self.timestep = int(self.fields["num_timesteps"])
            self.n_envs = int(self.fields["n_envs"])
            policy = self.fields["policy_class"]
            self.updates, self.progress_left = internals.saved_progress(self.fields)
        self.algorithm: Any = _named(algorithm) if algorithm else _found(path, policy, self.fields)
        self.is_off_policy = issubclass(self.algorithm, OffPolicyAlgorithm)
        if self.is_off_policy != ("train_freq" in self.fields):
            raise ValueError(f"{path} was not saved by a {self.algorithm.__name__}.")
        if files.buffer and not self.is_off_policy:
            name = self.algorithm.__name__
            raise ValueError(f"{path} is a {name}, which has no replay buffer. Leave it out.")

    def check_spaces(self, env: VecEnv) -> None:
        for kind in ("observation", "action"):
            saved, given = self.fields[f"{kind}_space"], getattr(env, f"{kind}_space")
            if saved != given and saved != _channels_first(env, kind):
                raise ValueError(
                    f"{self.files.model} has the {kind} space {_brief(saved, given)}, but the "
                    f"environment has {_brief(given, saved)}. Give the environment of training. "
                    "If that had wrappers, give a function that builds it, as module:function."
                )

    def load(self, env: VecEnv, buffer_size: int) -> Any:
        """On the CPU. It keeps at most `buffer_size` transitions, and seeds nothing."""
        quiet: dict[str, Any] = {"verbose": 0, "tensorboard_log": None}
        for_now: dict[str, Any] = {"seed": None}
        if self.is_off_policy:
            for_now["buffer_size"] = min(buffer_size, self.fields["buffer_size"])
        if "target_update_interval" in self.fields:  # DQN warns if `env` has more copies than that.
            for_now["target_update_interval"] = env.num_envs
        with reading(self.files.model, f"a {self.algorithm.__name__}"):
            model = self.algorithm.load(self.files.model, env, "cpu", quiet | for_now)
        vars(model).update({name: self.fields[name] for name in for_now})
        if isinstance(model.action_noise, VectorizedActionNoise):  # `learn` sizes it anew.
            model.action_noise = model.action_noise.base_noise
        model.set_logger(Logger(None, []))
        model.logger.set_level(DISABLED)
        return model

    def check_buffer(self, model: Any) -> None:
        """Refuse what `load_buffer` would, without reading gigabytes. It uses `model` up."""
        if self.files.buffer is None:
            return
        own = model.replay_buffer
        try:
            with Skimmed(self.files.buffer) as file:
                self.load_buffer(model, file)
        except OSError, ValueError:  # A class of the user's may need its data to be unpickled.
            model.replay_buffer = own
            self.load_buffer(model)

    def load_buffer(self, model: Any, file: Skimmed | None = None) -> None:
        """If there is one."""
        if (path := self.files.buffer) is None:
            return
        own = model.replay_buffer
        with reading(path, "a replay buffer"):
            model.load_replay_buffer(file or path)
        loaded: ReplayBuffer = model.replay_buffer
        for name in ("observation_space", "action_space", "n_envs"):
            if (theirs := getattr(loaded, name)) != (ours := getattr(own, name)):
                raise ValueError(
                    f"{path} is not the buffer of {self.files.model}: its {name} is "
                    f"{_brief(theirs, ours)}, and the model's is {_brief(ours, theirs)}."
                )

    @cached_property
    def episodes(self) -> list[tuple[int, float]]:
        """The last finite returns of training, each with about the timestep at which it ended."""
        episodes = list(self.fields.get("ep_info_buffer") or ())
        lengths = np.array([episode["l"] for episode in episodes], dtype=int)
        ends = (self.timestep - lengths.sum() + lengths.cumsum()).clip(min=1).tolist()
        returns = (float(episode["r"]) for episode in episodes)
        return [pair for pair in zip(ends, returns, strict=True) if np.isfinite(pair[1])]

    @property
    def nonfinite_field(self) -> str | None:
        """What was NaN or infinite among the last things that the environment gave."""
        seen = internals.last_observations(self.fields)
        parts = [] if seen is None else seen.values() if isinstance(seen, dict) else [seen]
        if not all(np.isfinite(part).all() for part in parts):
            return "observations"
        return (
            "rewards" if len(self.episodes) < len(self.fields.get("ep_info_buffer") or ()) else None
        )

    @property
    def can_act_on_nan(self) -> bool:
        """Whether NaN weights give NaN actions. Other policies raise, or pick the first action."""
        return issubclass(self.algorithm, stable_baselines3.TD3)

    @property
    def gradient_steps(self) -> int | None:
        """On-policy models count something else."""
        return self.updates if self.is_off_policy else None

    @property
    def had_vecnormalize(self) -> bool | None:
        """None if the file cannot tell."""
        return None if self.is_off_policy else internals.kept_raw_observation(self.fields)


def _found(path: Path, policy: type, fields: dict[str, Any]) -> Any:
    """SB3 saves no class, but the policy and the names of the settings give it away."""
    families = {cls.__name__ for cls in policy.__mro__}
    if policy.__module__.partition(".")[0] == "sbx" or "ARSPolicy" in families:
        raise ValueError(f"{path} is from SBX or ARS, which have no value network in PyTorch.")
    contrib = [name for family, name in _CONTRIB_BY_POLICY.items() if family in families]
    if contrib := contrib or ["TRPO"] * ("cg_max_steps" in fields):
        with reading(path, _MODEL):
            return pkgutil.resolve_name(f"sb3_contrib:{contrib[0]}")
    if "DQNPolicy" in families:
        name = "DQN"
    elif "SACPolicy" in families:
        name = "SAC"
    elif "TD3Policy" in families:
        is_plain = fields["policy_delay"] == 1 and not fields["target_noise_clip"]
        name = "DDPG" if is_plain and "remedies" not in fields else "TD3"
    elif "ActorCriticPolicy" in families:
        name = "PPO" if "clip_range" in fields else "A2C"
    else:
        raise ValueError(f"{path} has a {policy.__name__}. Name its class: --algo module:Class.")
    if "remedies" in fields:
        return getattr(steady, name)
    if "saved_as" in fields:
        return _OURS[fields["saved_as"]]
    if issubclass(policy, policies.Policy):
        raise ValueError(f"{path} does not say which of ours it is. Add --algo dqn, fqi or api.")
    return getattr(stable_baselines3, name)


def _named(algorithm: type | str) -> Any:
    if not isinstance(algorithm, str):
        return algorithm
    try:
        found = _OURS.get(algorithm.lower()) or pkgutil.resolve_name(algorithm)
    except ImportError, AttributeError, ValueError:
        found = None
    if not (isinstance(found, type) and hasattr(found, "load")):
        raise ValueError(f"The algorithm {algorithm!r} is no module:Class, nor dqn, fqi or api.")
    return found


def _channels_first(env: VecEnv, kind: str) -> Any:
    """What SB3 makes of an environment's images; None if it has none."""
    try:
        return getattr(VecTransposeImage(env), f"{kind}_space")
    except AssertionError:
        return None


def _brief(value: Any, other: Any) -> str:
    """A space by its shape alone, where that is what differs."""
    shape = getattr(value, "shape", None)
    if shape and shape != getattr(other, "shape", None):
        return f"{type(value).__name__} of the shape {shape}"
    return " ".join(str(value).split())[:200]
