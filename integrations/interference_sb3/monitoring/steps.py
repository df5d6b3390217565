"""Transitions of an on-policy model, from its rollout loop."""

import copy
from typing import Any

import numpy as np

from interference_sb3.internals import has_raw_observations, has_raw_rewards, last_observations


class StepReader:
    """Reads steps before SB3 adds γ·V to truncated rewards."""

    def __init__(self, model: Any) -> None:
        self._model, self._fields = model, vars(model)
        self._wrapper = model.get_vec_normalize_env()
        self._unnormalise = getattr(self._wrapper, "norm_obs", False) and has_raw_observations(
            model
        )
        self._raw_rewards = getattr(self._wrapper, "norm_reward", False) and has_raw_rewards(model)
        self._observations = (
            self._wrapper.get_original_obs()
            if self._unnormalise
            else last_observations(self._fields)
        )
        self._copy: Any = copy.deepcopy if isinstance(self._observations, dict) else np.array

    def read(self, loop: dict[str, Any]) -> tuple[Any, ...]:
        """Copies of the parts of a transition, from the loop's local variables."""
        if self._unnormalise:
            observations, self._observations = self._observations, self._wrapper.get_original_obs()
        else:
            observations, self._observations = last_observations(self._fields), loop["new_obs"]
        following, terminated = self._copy(self._observations), np.array(loop["dones"])
        if True in terminated.tolist():
            for env in np.flatnonzero(terminated).tolist():
                info = loop["infos"][env]
                last = info.get("terminal_observation")
                if last is not None:
                    terminated[env] = not info.get("TimeLimit.truncated", False)
                    last = self._wrapper.unnormalize_obs(last) if self._unnormalise else last
                    _set_one(following, env, last)
        rewards = self._wrapper.get_original_reward() if self._raw_rewards else loop["rewards"]
        actions = loop.get("clipped_actions", loop["actions"])
        return self._copy(observations), np.array(actions), np.array(rewards), following, terminated


def _set_one(observations: Any, env: int, value: Any) -> None:
    if isinstance(observations, dict):
        for key, array in observations.items():
            _set_one(array, env, value[key])
    else:  # Undoing the normalisation leaves whole numbers a little off.
        observations[env] = np.rint(value) if observations.dtype.kind in "iu" else value
