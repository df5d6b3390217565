"""What the tests of `inspect` share."""

import gymnasium
import numpy as np

from interference_sb3 import inspect_checkpoints


def short_pole(scale=1.0):
    env = gymnasium.make("CartPole-v1", max_episode_steps=100)
    space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    return gymnasium.wrappers.TransformObservation(env, lambda seen: scale * seen, space)


def inspected(model, env=short_pole, **options):
    model.save("model")
    return inspect_checkpoints("model", env, progress=False, **options).summary


def kinds(summary):
    return [finding.kind for finding in summary.findings]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
