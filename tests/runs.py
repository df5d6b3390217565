"""Small real models, and ways to look at what they left behind."""

import random
from pathlib import Path

import gymnasium
import numpy as np
import torch
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from environments import Logged
from interference_monitor import Transitions

EXAMPLES = Path(__file__).parent.parent / "examples"
CRITICS = [SAC, TD3, DDPG, TQC, CrossQ]
OFF_POLICY = [DQN, QRDQN, *CRITICS]
ON_POLICY = [PPO, A2C, TRPO, MaskablePPO]
ALGORITHMS = OFF_POLICY + ON_POLICY


class NoisyExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 12)
        self.layers = nn.Sequential(
            nn.Linear(space.shape[0], 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.2)
        )

    def forward(self, observations):
        return self.layers(observations)


class DenseExtractor(NoisyExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 12), nn.Tanh())


class Every(BaseCallback):
    """Calls `action(model)` every `steps` timesteps."""

    def __init__(self, steps, action):
        super().__init__()
        self._steps, self._action = steps, action

    def _on_step(self):
        if self.num_timesteps % self._steps == 0:
            self._action(self.model)
        return True


def small(algorithm=DQN, env="CartPole-v1", policy_kwargs=None, policy=None, **overrides):
    settings = {"seed": 0, "device": "cpu", "learning_rate": 1e-3}
    if issubclass(algorithm, tuple(OFF_POLICY)):
        settings |= {"learning_starts": 20, "batch_size": 16, "buffer_size": 2_000, "train_freq": 2}
    else:
        settings |= {"n_steps": 16} | ({} if issubclass(algorithm, A2C) else {"batch_size": 8})
    if issubclass(algorithm, DQN | QRDQN):
        settings["target_update_interval"] = 50
    space = getattr(env, "observation_space", gymnasium.spaces.Discrete(1))
    plain = "CnnPolicy" if len(space.shape or ()) == 3 else "MlpPolicy"
    plain = "MultiInputPolicy" if isinstance(space, gymnasium.spaces.Dict) else plain
    policy_kwargs = {"net_arch": [16, 16]} | (policy_kwargs or {})
    return algorithm(policy or plain, env, policy_kwargs=policy_kwargs, **settings | overrides)


def learn_the_start(model, steps, *callbacks):
    """Of a run that is planned to be long, and so gets the share and windows of a long one."""

    class Stop(BaseCallback):
        def _on_step(self):
            return self.num_timesteps <= steps

    return model.learn(1_000_000, callback=[*callbacks, Stop()])


def random_transitions(env="CartPole-v1", count=200):
    env = Logged(gymnasium.make(env) if isinstance(env, str) else env)
    env.reset(seed=1)
    env.action_space.seed(1)
    for _ in range(count):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    return Transitions(*zip(*env.steps, strict=True))


def fingerprint(model):
    """Everything that a monitor must leave alone, as comparable bytes."""
    return {
        **{
            name: value.cpu().numpy().tobytes() for name, value in model.policy.state_dict().items()
        },
        "modes": [module.training for module in model.policy.modules()],
        "torch": torch.get_rng_state().numpy().tobytes(),
        "numpy": (np.random.get_state()[1].tobytes(), np.random.get_state()[2]),
        "python": random.getstate(),
        "actions": model.action_space.np_random.bit_generator.state,
    }


def events(folder):
    return EventAccumulator(str(folder), size_guidance={"scalars": 0, "histograms": 0}).Reload()


def curve(folder, tag):
    return {event.step: event.value for event in events(folder).Scalars(tag)}


def weights(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def changed(before, module):
    """The names of the tensors that differ from `before`."""
    return [name for name, value in module.state_dict().items() if not before[name].equal(value)]


def hook_count(optimizer):
    return len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)


def assert_same_tables(table, expected):
    assert table.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(table[name], expected[name], err_msg=name)
