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
    "good": ImitationLoss(demonstrate(5_000)),
    "bad": ImitationLoss(demonstrate(5_000, is_good=False)),
    "teacher": DistillationLoss(ppo(WideCatch).learn(arguments.steps)),
    "reconstruction": Reconstruct(),
}
for name, loss in losses.items():
    gated = AuxiliaryLossCallback(loss)
    ppo(tensorboard_log=str(arguments.logs)).learn(arguments.steps, gated, tb_log_name=name)
    cosine, share = (gated.history[column].mean() for column in ("cosine", "open_share"))
    print(f"{name}: cosine {cosine:+.3f}, and the gate was open for {share:.0%} of the steps.")
