"""Train DQN on CartPole with RL Zoo's settings, and see what each gradient step damages."""

import argparse
import shlex
import sys
from pathlib import Path

from stable_baselines3 import DQN

from interference_sb3 import InterferenceCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=50_000)
parser.add_argument("--logs", default="runs")
arguments = parser.parse_args()

model = DQN(
    "MlpPolicy",
    "CartPole-v1",
    learning_rate=2.3e-3,
    batch_size=64,
    buffer_size=100_000,
    learning_starts=1_000,
    target_update_interval=10,
    train_freq=256,
    gradient_steps=128,
    exploration_fraction=0.16,
    exploration_final_eps=0.04,
    policy_kwargs={"net_arch": [256, 256]},
    tensorboard_log=arguments.logs,
    seed=0,
)
callback = InterferenceCallback()
model.learn(arguments.steps, callback=callback, progress_bar=True)

print(callback.summary())
tensorboard = str(Path(sys.executable).with_name("tensorboard"))
print("\nSee the curves:", shlex.join([tensorboard, "--logdir", arguments.logs]))
