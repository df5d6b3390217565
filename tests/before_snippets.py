"""What a page of the docs takes for granted. A function here is named after its page.

It runs in the page's empty folder before the first snippet, and may return names for the snippets.
"""

import copy

import gymnasium
import torch
from stable_baselines3 import DQN

from interference_sb3 import InterferenceCallback


def record():
    DQN("MlpPolicy", "CartPole-v1", tensorboard_log="runs").learn(300, InterferenceCallback())


def inspect():
    model = DQN("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [8]})
    model.learn(200).save("best_model")
    model.learn(100, reset_num_timesteps=False).save("final")


def other_libraries():
    env, q = gymnasium.make("CartPole-v1"), torch.nn.Sequential(torch.nn.Linear(4, 2))
    observation, _ = env.reset(seed=0)
    next_observation, reward, terminated, *_ = env.step(0)
    return {
        "q": q,
        "target": copy.deepcopy(q),
        "optimizer": torch.optim.Adam(q.parameters()),
        "observation": observation,
        "action": 0,
        "reward": reward,
        "next_observation": next_observation,
        "terminated": terminated,
    }
