"""Transitions of an on-policy model, from its rollout loop."""

from typing import Any

import numpy as np

from interference_monitor import join_observations, map_observations
from interference_sb3.internals import LAST_OBSERVATIONS, has_raw_observations, has_raw_rewards

type Steps = tuple[Any, ...]
"""The five parts of transitions, step by step and within a step env by env."""


class StepReader:
    """Notes steps before SB3 adds γ·V to truncated rewards.

    `note` runs at every step on cold caches, so whatever can wait is done in bulk by `take`.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._fields = model, vars(model)
        wrapper = self._wrapper = model.get_vec_normalize_env()
        self._unnormalise = getattr(wrapper, "norm_obs", False) and has_raw_observations(model)
        self._raw_rewards = getattr(wrapper, "norm_reward", False) and has_raw_rewards(model)
        self._observations = (
            wrapper.get_original_obs() if self._unnormalise else self._fields[LAST_OBSERVATIONS]
        )
        self._copy: Any = _copy_dict if isinstance(self._observations, dict) else np.array
        self._noted: list[tuple[Any, ...]] = []
        self.timestep: int = model.num_timesteps
        """Of the last step that was noted."""

    def note(self, loop: dict[str, Any]) -> None:
        """Copy a step from the loop's local variables."""
        if self._unnormalise:
            seen, following = self._observations, self._wrapper.get_original_obs()
            self._observations = following
        else:
            seen, following = (
                self._copy(self._fields[LAST_OBSERVATIONS]),
                self._copy(loop["new_obs"]),
            )
        rewards = self._wrapper.get_original_reward() if self._raw_rewards else loop["rewards"]
        dones, self.timestep = loop["dones"].tolist(), self._model.num_timesteps
        self._noted.append(
            (
                seen,
                np.array(loop["clipped_actions" if "clipped_actions" in loop else "actions"]),
                np.array(rewards),
                following,
                dones,
                self._ends(dones, loop["infos"]) if True in dones else (),
            )
        )

    def take(self) -> Steps | None:
        """All that was noted since the last call."""
        noted, self._noted = self._noted, []
        if not noted:
            return None
        seen, actions, rewards, following, dones, ends = zip(*noted, strict=True)
        reached, terminated = join_observations(following), np.array(dones, dtype=bool).ravel()
        for step, of_step in enumerate(ends):
            for env, last, is_truncated in of_step:
                row = step * len(dones[0]) + env
                terminated[row] = not is_truncated
                _set_one(reached, row, last)
        return *map(join_observations, (seen, actions, rewards)), reached, terminated

    def _ends(self, dones: list[bool], infos: Any) -> list[tuple[int, Any, bool]]:
        """Of each ended episode: its environment, its last observation and whether it was cut."""
        copy = self._wrapper.unnormalize_obs if self._unnormalise else self._copy
        return [
            (env, copy(last), info.get("TimeLimit.truncated", False))
            for env, info in enumerate(infos)
            if dones[env] and (last := info.get("terminal_observation")) is not None
        ]


def _copy_dict(observations: dict[str, Any]) -> Any:
    return map_observations(np.array, observations)


def _set_one(observations: Any, row: int, value: Any) -> None:
    if isinstance(observations, dict):
        for key, array in observations.items():
            _set_one(array, row, value[key])
    else:  # Undoing the normalisation leaves whole numbers a little off.
        observations[row] = np.rint(value) if observations.dtype.kind in "iu" else value
