"""Small pixel tasks that PPO learns in seconds, a network for them, and scripted demonstrators."""

import gymnasium
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

SIDE = 12
STEPS = SIDE - 1


class PixelTask(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (1, SIDE, SIDE), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)


class Catch(PixelTask):
    """Move the paddle left, not at all or right, to catch a falling ball. A catch scores 1.

    :param reach: how far the paddle extends to each side.
    :param clutter: the number of dim pixels, which mean nothing.
    """

    def __init__(self, reach=0, clutter=4):
        self.reach, self.clutter = reach, clutter

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = 0
        self.ball, self.paddle = self.np_random.integers(SIDE, size=2).tolist()
        self.background = np.zeros((1, SIDE, SIDE), np.uint8)
        self.background.flat[self.np_random.integers(SIDE * STEPS, size=self.clutter)] = 96
        return self.observe(), {}

    def step(self, action):
        self.paddle = min(max(self.paddle + int(action) - 1, 0), SIDE - 1)
        self.row += 1
        has_landed = self.row == STEPS
        is_caught = has_landed and abs(self.ball - self.paddle) <= self.reach
        return self.observe(), float(is_caught), has_landed, False, {}

    def observe(self):
        image = self.background.copy()
        image[0, -1, max(self.paddle - self.reach, 0) : self.paddle + self.reach + 1] = 255
        image[0, self.row, self.ball] = 255
        return image

    def best_action(self):
        return 1 + (self.ball > self.paddle) - (self.ball < self.paddle)


class WideCatch(Catch):
    """A related task: a paddle of three pixels, and no clutter."""

    def __init__(self):
        super().__init__(reach=1, clutter=0)


class Stripes(PixelTask):
    """An unrelated task: say whether stripes run down, across or at a slant."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        reward = (action == self.direction) / STEPS
        return self.observe(), reward, self.steps == STEPS, False, {}

    def observe(self):
        self.direction, shift = self.np_random.integers([3, 4])
        rows, columns = np.indices((SIDE, SIDE))
        phase = (columns, rows, rows + columns)[self.direction] + shift
        return (255 * (phase % 4 < 2)).astype(np.uint8)[None]


class SmallCnn(BaseFeaturesExtractor):
    """Two convolutions and a dense layer. With the policy's head that makes four layers."""

    def __init__(self, space):
        super().__init__(space, 64)
        self.cnn = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 16, 2, stride=2), nn.ReLU()
        )
        self.linear = nn.Sequential(nn.Flatten(), nn.Linear(16 * (SIDE // 2) ** 2, 64), nn.ReLU())

    def forward(self, images):
        return self.linear(self.cnn(images))


POLICY = {"features_extractor_class": SmallCnn, "net_arch": []}


def ppo(task=Catch, seed=0, **options):
    settings = {"n_steps": 32, "batch_size": 128, "n_epochs": 3, "learning_rate": 2e-3}
    settings |= {"gamma": 0.95, "ent_coef": 0.01, "policy_kwargs": POLICY, "device": "cpu"}
    return PPO("CnnPolicy", make_vec_env(task, 16), seed=seed, **settings | options)


def demonstrate(steps, noise=0.2, is_good=True, seed=0):
    """A script that runs to the ball, or away from it, and acts at random with chance `noise`."""
    env, generator = Catch(), np.random.default_rng(seed)
    observation, _ = env.reset(seed=seed)
    observations, actions = [], []
    for _ in range(steps):
        action = env.best_action() if is_good else 2 - env.best_action()
        observations.append(observation)
        actions.append(generator.integers(3) if generator.random() < noise else action)
        observation, _, has_ended, _, _ = env.step(actions[-1])
        if has_ended:
            observation, _ = env.reset()
    return np.array(observations), np.array(actions)
