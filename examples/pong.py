"""The paper's chain on Atari: Breakout's layers, demonstrations, pre-training, RL, Grad-CAM.

It needs `pip install ale-py opencv-python-headless`.
"""

import argparse
from pathlib import Path

import ale_py
import gymnasium
import numpy as np
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from interference_sb3 import (
    AuxiliaryLossCallback,
    ImitationLoss,
    InterferenceCallback,
    copy_layers,
    grad_cam_gif,
    grad_cam_image,
    pretrain,
    random_observations,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=3_000)
parser.add_argument("--logs", type=Path, default=Path("runs"))
arguments = parser.parse_args()
steps = arguments.steps
gymnasium.register_envs(ale_py)


def atari(game, count=1):
    return VecFrameStack(make_atari_env(f"{game}NoFrameskip-v4", count, seed=0), 4)


def follow_the_ball():
    """A script that reads the console's memory, and acts at random one time in five."""
    env, generator = atari("Pong"), np.random.default_rng(0)
    console, observation = env.get_attr("unwrapped")[0].ale, env.reset()
    observations, actions = [], []
    for _ in range(steps):
        memory = console.getRAM().astype(int)
        gap = memory[54] - memory[51] - 5 if memory[54] else 0  # the ball's and the paddle's height
        action = 0 if abs(gap) < 8 else 2 + (gap > 0)
        observations.append(observation[0])
        actions.append(generator.integers(6) if generator.random() < 0.2 else action)
        observation, *_ = env.step(actions[-1:])
    return np.array(observations), np.array(actions)


breakout = A2C("CnnPolicy", atari("Breakout", 4), seed=0).learn(steps)
model = A2C("CnnPolicy", atari("Pong", 4), seed=0, tensorboard_log=str(arguments.logs))
print(copy_layers(breakout, model))

demonstrations, unlabelled = follow_the_ball(), random_observations(atari("Pong"), steps)
options = {"reconstruction_weight": 0.1, "epochs": 1 + steps // 500}
print(pretrain(model, demonstrations, unlabelled=unlabelled, **options))
model.save(arguments.logs / "pong_pretrained.zip")

monitor = InterferenceCallback()
gated = AuxiliaryLossCallback(ImitationLoss(demonstrations), gate="unweighted")
model.learn(steps, callback=[monitor, gated], tb_log_name="pong")
print(monitor.summary(), f"\nThe gate was open for {gated.history['open_share'].mean():.0%}.")

models = {"pre-trained": arguments.logs / "pong_pretrained.zip", "trained": model}
frames = demonstrations[0][steps // 10 :: steps // 5]
grad_cam_image(models, frames, arguments.logs / "pong.png", form="positive_weights")
grad_cam_gif(models, atari("Pong"), arguments.logs / "pong.gif", max_steps=steps // 20)
