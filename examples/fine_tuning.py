"""Keep one task's transitions, and watch what fine-tuning on another does to them."""

import argparse
from pathlib import Path

import gymnasium
from stable_baselines3 import DQN

from interference_sb3 import InterferenceCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20_000)
parser.add_argument("--logs", type=Path, default=Path("runs"))
arguments = parser.parse_args()

model = DQN(
    "MlpPolicy",
    "CartPole-v1",
    learning_rate=1e-3,
    target_update_interval=250,
    tensorboard_log=str(arguments.logs),
    seed=0,
)
first = InterferenceCallback(reservoir_size=1_000)
model.learn(arguments.steps, callback=first, tb_log_name="fine_tuning")
first.transitions.save(arguments.logs / "cartpole.npz")

heavy = gymnasium.make("CartPole-v1")
heavy.unwrapped.gravity = 20.0
model.set_env(heavy)
model.replay_buffer.reset()
new_task = InterferenceCallback()
old_task = InterferenceCallback(eval_set=arguments.logs / "cartpole.npz", name="old_task")
model.learn(
    arguments.steps,
    callback=[new_task, old_task],
    tb_log_name="fine_tuning",
    reset_num_timesteps=False,
)

for title, callback in (("On the new task", new_task), ("On the old task", old_task)):
    errors = callback.history.windows["squared_td_error"]
    print(f"{title}, squared TD error went from {errors[0]:.3g} to {errors[-1]:.3g}.")
    print(callback.summary())
