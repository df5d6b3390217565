"""`VecNormalize` drifts, so transitions are kept raw and normalised as of each update."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from interference_monitor import Transitions
from interference_sb3 import internals


class FrozenNormalisation:
    """The statistics of one moment."""

    def __init__(self, wrapper: VecNormalize, observations: bool, rewards: bool) -> None:
        self._wrapper = copy.copy(wrapper)  # which leaves the environment behind
        self._wrapper.ret_rms = copy.deepcopy(wrapper.ret_rms)
        self._wrapper.norm_obs, self._wrapper.norm_reward = observations, rewards
        if observations:
            self._wrapper.obs_rms = copy.deepcopy(wrapper.obs_rms)

    def __call__(self, raw: Transitions) -> Transitions:
        return raw.replace(
            observations=self._wrapper.normalize_obs(raw.observations),
            next_observations=self._wrapper.normalize_obs(raw.next_observations),
            rewards=self._wrapper.normalize_reward(raw.rewards),
        )


class NormalisationTracker:
    """Gives the same `FrozenNormalisation` for as long as the statistics stay the same."""

    def __init__(self, model: Any) -> None:
        self._wrapper: VecNormalize = model.get_vec_normalize_env()
        self._observations = internals.has_raw_observations(model)
        self._rewards = internals.has_raw_rewards(model)
        self._key: list[Any] = []
        self._frozen: FrozenNormalisation | None = None

    def current(self) -> FrozenNormalisation | None:
        wrapper = self._wrapper
        observations = self._observations and wrapper.norm_obs
        rewards = self._rewards and wrapper.norm_reward
        statistics = [wrapper.ret_rms] if rewards else []
        if observations:
            rms = wrapper.obs_rms
            statistics += rms.values() if isinstance(rms, Mapping) else [rms]
        key: list[Any] = [wrapper.clip_obs, wrapper.clip_reward, observations]
        key += [np.asarray(part).tobytes() for rms in statistics for part in (rms.mean, rms.var)]
        if key != self._key:
            self._key, self._frozen = key, FrozenNormalisation(wrapper, observations, rewards)
        return self._frozen
