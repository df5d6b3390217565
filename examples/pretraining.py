"""Pre-train on a noisy script's play, go on with PPO, and see where each network looks."""

import argparse
from pathlib import Path

from catch import Catch, demonstrate, ppo

from interference_sb3 import grad_cam_gif, grad_cam_image, pretrain

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30_000)
parser.add_argument("--logs", type=Path, default=Path("runs"))
arguments = parser.parse_args()

model = ppo()
print(pretrain(model, demonstrate(arguments.steps // 6)))
model.save(arguments.logs / "pretrained.zip")
model.learn(arguments.steps)

models = {"pre-trained": arguments.logs / "pretrained.zip", "trained": model}
observations, _ = demonstrate(55, seed=1)
grad_cam_image(
    models, observations[3::11], arguments.logs / "grad_cam.png", form="positive_weights"
)
grad_cam_gif(models, Catch(), arguments.logs / "grad_cam.gif", fps=3, form="positive_weights")
print(f"Wrote grad_cam.png and grad_cam.gif to {arguments.logs}")
