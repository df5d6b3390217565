"""Small steady models, for the tests of their remedies and of their weights."""

import io

import numpy as np
import pytest

from environments import Noise
from interference_sb3 import steady
from runs import (
    small,
)

NAMES = ["DQN", "A2C", "PPO", "SAC", "TD3"]
every_class = pytest.mark.parametrize("name", NAMES)
OBSERVATIONS = np.random.default_rng(0).uniform(-3, 5, (200, 3))


def model_of(name, env=None, library=steady, **settings):
    short = {"PPO": {"n_epochs": 2}, "A2C": {"n_steps": 4}}.get(name, {})
    env = env or Noise(continuous=name != "DQN")
    return small(getattr(library, name), env, **short | settings)


def greedy(actor):
    return actor.predict(OBSERVATIONS, deterministic=True)[0]


def reloaded(model, cls=None, **options):
    file = io.BytesIO()
    model.save(file)
    file.seek(0)
    return (cls or type(model)).load(file, device="cpu", **options)


def acting(model, policy):
    return policy.get_submodule(model.acting_part)
