"""Learn an easy game, copy its layers into an agent for a harder one, and compare with none."""

import argparse
from pathlib import Path

from catch import Catch, WideCatch, ppo
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from interference_sb3 import copy_layers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=16_000)
parser.add_argument("--logs", type=Path, default=Path("runs"))
arguments = parser.parse_args()

ppo(WideCatch).learn(2 * arguments.steps).save(arguments.logs / "wide_catch.zip")
for layers in (0, 4):
    model = ppo(Catch)
    print(copy_layers(arguments.logs / "wide_catch.zip", model, layers))
    score, _ = evaluate_policy(model.learn(arguments.steps), make_vec_env(Catch, 50), 200)
    print(f"With {layers} layers copied it catches {score:.0%}.\n")
