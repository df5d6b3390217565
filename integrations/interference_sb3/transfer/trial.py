"""The adviser plays some episodes, and the student's own are then held against them."""

import weakref
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from interference_monitor.learning import ReturnGate, Sample
from interference_sb3 import internals
from interference_sb3.greedy.rollouts import takes_masks
from interference_sb3.transfer.actors import PolicyActor
from interference_sb3.transfer.playing import playing

SHARE_OF_THE_RUN = 0.01
FEWEST_EPISODES, MOST_EPISODES = 3, 100
LONGEST_EPISODE = 5_000
"""A longer one counts as several, for both sides, since some tasks never end."""


class Trial:
    """Plays as it is made, and then tells how strongly the model should follow the adviser."""

    def __init__(self, adviser: PolicyActor, model: Any, env: VecEnv) -> None:
        if env.action_space != model.action_space:
            raise ValueError(
                f"`trial_env` has the actions {env.action_space}, but the model has "
                f"{model.action_space}. Wrap it as for training."
            )
        budget = SHARE_OF_THE_RUN * (internals.planned_end(model) - model.num_timesteps)
        episodes, self.steps = _play(adviser, model, env, budget)
        self._earned = [np.cumsum([0, *rewards], dtype=float) for rewards in episodes]
        is_off_policy = not hasattr(model, "rollout_buffer")
        self._gate = ReturnGate([earned[-1] for earned in self._earned], settles=is_off_policy)
        self._subjects = weakref.ref(model), weakref.ref(model.get_env())
        self._returns, self._lengths = np.zeros(model.n_envs), np.zeros(model.n_envs, int)
        self._now, self._was_followed = 0, False

    def __str__(self) -> str:
        adviser, student = self._gate.adviser, self._gate.student
        text = f"The adviser earned {adviser.mean:.4g} on average in {adviser.count} episodes"
        text += f", which took {self.steps:,} steps. "
        if student:
            text += f"The model earned {student.mean:.4g} in its last {student.count}. "
        if strength := self._strength():
            return text + f"It is following the adviser at {strength:.0%} of the full strength."
        if self._was_followed:
            return text + "It followed the adviser, and has let go."
        return text + "The adviser was never clearly better, so its advice was not used."

    def holds_for(self, model: Any) -> bool:
        return [subject() for subject in self._subjects] == [model, model.get_env()]

    def drop_running_episodes(self) -> None:
        self._returns[:] = self._lengths[:] = 0

    def observe(self, rewards: np.ndarray, dones: np.ndarray, steps_left: float) -> None:
        """A step of the student."""
        self._now += len(rewards)
        self._returns += rewards
        self._lengths += 1
        for env in np.flatnonzero(dones | (self._lengths == LONGEST_EPISODE)):
            self._gate.add_episode(float(self._returns[env]), self._now, self._now + steps_left)
            self._returns[env] = self._lengths[env] = 0

    def figures(self) -> dict[str, float]:
        """For the next gradient step."""
        figures = {"strength": self._strength(), "adviser_return": self._gate.adviser.mean}
        self._was_followed |= figures["strength"] > 0
        student = self._gate.student
        return figures | ({"student_return": student.mean} if student else {})

    def _strength(self) -> float:
        if self._gate.student:
            return self._gate.strength
        # The first episodes may be long. Until one ends, their beginnings are compared.
        so_far = [earned[: self._lengths[0] + 1][-1] for earned in self._earned]
        return float(Sample(so_far).beats(Sample(self._returns.tolist())))


def _play(
    adviser: PolicyActor, model: Any, env: VecEnv, budget: float
) -> tuple[list[list[float]], int]:
    """Each episode's rewards, and the steps taken.

    An episode counts if it began in time. Taking those that end in time would favour short ones.
    """
    running: dict[int, list[float]] = {index: [] for index in range(env.num_envs)}
    episodes, steps, is_masked = list(running.values()), 0, takes_masks(model)
    with playing(adviser, model, env) as player:
        while running:
            _, rewards, dones, _ = player.step(player.choose(is_masked))
            steps += env.num_envs
            for index, episode in list(running.items()):
                episode.append(rewards[index])
                if dones[index] or len(episode) == LONGEST_EPISODE:
                    del running[index]
                    if len(episodes) < (MOST_EPISODES if steps < budget else FEWEST_EPISODES):
                        episodes.append(running.setdefault(index, []))
    return episodes, steps
