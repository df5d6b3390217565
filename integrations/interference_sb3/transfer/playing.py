"""Steps in a model's environment outside of its training, which the model does not count."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from interference_sb3 import internals
from interference_sb3.transfer.actors import PolicyActor


class Step(NamedTuple):
    """Of all environments at once, as a vector environment gives it, but never normalised."""

    observations: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]


class Player:
    """Plays `actor`'s greedy actions. Make it with `playing`."""

    def __init__(self, actor: PolicyActor, env: VecEnv) -> None:
        self._actor, self._env = actor, env
        self._normaliser = unwrap_vec_normalize(env)
        self.observations = env.reset()

    @torch.no_grad()
    def choose(self, is_masked: bool = False) -> np.ndarray:
        actor = self._actor
        outputs = actor.outputs(actor.inputs(self.observations))
        if is_masked:
            masks = np.stack(self._env.env_method("action_masks")).reshape(outputs.shape)
            outputs = outputs.masked_fill(~torch.as_tensor(masks).to(outputs).bool(), -torch.inf)
        return actor.greedy_actions(outputs).numpy(force=True)

    def step(self, actions: np.ndarray) -> Step:
        self.observations, rewards, dones, infos = self._env.step(actions)
        rewards = self._normaliser.get_original_reward() if self._normaliser else rewards
        return Step(self.observations, rewards, dones, infos)


@contextmanager
def playing(actor: PolicyActor, model: Any, env: VecEnv) -> Iterator[Player]:
    """A `VecNormalize` learns nothing meanwhile. The model's own `env` is reset afterwards."""
    wrapper = unwrap_vec_normalize(env)
    settings = {name: getattr(wrapper, name) for name in ("training", "norm_obs") if wrapper}
    try:
        for name in settings:
            setattr(wrapper, name, False)
        yield Player(actor, env)
    finally:
        if wrapper:
            wrapper.norm_obs = settings["norm_obs"]
        try:
            if env is model.get_env():
                internals.start_new_episodes(model)
        finally:
            if wrapper:
                wrapper.training = settings["training"]
