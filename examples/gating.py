"""Give PPO good and bad demonstrations, a teacher, and a loss with its own head, each gated."""

import argparse
from pathlib import Path

from catch import WideCatch, demonstrate, ppo
from torch import nn

from interference_sb3 import AuxiliaryLossCallback, DistillationLoss, ImitationLoss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=24_000)
parser.add_argument("--logs", type=Path, default=Path("runs"))
arguments = parser.parse_args()


class Reconstruct(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 144)

    def forward(self, batch):
        return (self.head(batch.features) - batch.observations.flatten(1) / 255).square().mean()


losses = {
    "good": ImitationLoss(demonstrate(arguments.steps // 5)),
    "bad": ImitationLoss(demonstrate(arguments.steps // 5, is_good=False)),
    "teacher": DistillationLoss(ppo(WideCatch).learn(arguments.steps)),
    "reconstruction": Reconstruct(),
}
for name, loss in losses.items():
    gated = AuxiliaryLossCallback(loss)
    ppo(tensorboard_log=str(arguments.logs)).learn(arguments.steps, gated, tb_log_name=name)
    print(f"{name}: the gate was open for {gated.history['open_share'].mean():.0%} of the steps.")
    if name != "reconstruction":  # which has no adviser, and is gated by the cosine
        print(gated.verdict())
