"""DQN learns Acrobot and loses it again. We follow the summary's advice."""

import argparse
import shlex
import sys
from pathlib import Path

import stable_baselines3
import torch
from matplotlib.figure import Figure
from stable_baselines3.common.env_util import make_vec_env

from interference_monitor.cli import main as command_line
from interference_sb3 import ForgettingCallback, InterferenceCallback, steady

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=50_000, help="of each of the two runs")
parser.add_argument("--seed", type=int, default=4)
parser.add_argument("--logs", type=Path, default=Path("runs/demo"))
arguments = parser.parse_args()
torch.set_num_threads(1)  # The fastest for so small a network.


def train(algorithm, name, axis):
    model = algorithm(
        "MlpPolicy",
        make_vec_env("Acrobot-v1", n_envs=4, seed=arguments.seed),
        learning_rate=2e-3,
        buffer_size=10_000,
        train_freq=1,
        target_update_interval=250,
        tensorboard_log=arguments.logs,
        seed=arguments.seed,
        device="cpu",
    )
    monitor, greedy = InterferenceCallback(), ForgettingCallback("Acrobot-v1")
    model.learn(arguments.steps, [monitor, greedy], tb_log_name=name, progress_bar=True)
    model.save(Path(model.logger.dir) / "model.zip")
    summary = monitor.summary()
    print(f"\n{summary}\n")

    windows, evaluations = monitor.history.windows, greedy.history.evaluations
    axis.plot(evaluations["timestep"], evaluations["return"], "k.-", label="greedy")
    if "return" in windows:  # A very short run ends no episode.
        axis.plot(windows["timestep"], windows["return"], alpha=0.6, label="training")
    for finding in summary.findings:
        axis.axvline(finding.timestep, color="firebrick", linestyle="--", linewidth=1)
        place = {"ha": "right" if finding.timestep > arguments.steps / 2 else "left", "va": "top"}
        axis.text(finding.timestep, -15, f" {finding.title} ", color="firebrick", **place)
    axis.set(title=f"{name} DQN: {summary.status}", xlabel="Timestep", ylim=(-520, 0))
    return summary


figure = Figure(figsize=(10, 2.6), layout="constrained")
left, right = figure.subplots(1, 2, sharey=True)
left.set_ylabel("Return")

print("1. SB3's DQN on Acrobot. A return of -100 is good, and -500 is the worst.\n")
before = train(stable_baselines3.DQN, "stock", left)

ADVICE = "from interference_sb3.steady import DQN"
if before.findings and str(before.findings[0].change) == ADVICE:
    print(f"2. The same run with the advice followed: {ADVICE}\n")
else:
    print(f"2. This run did not call for it, but here is the cure for a fall: {ADVICE}\n")
after = train(steady.DQN, "steady", right)

print("3. Compare the two.\n")
right.legend(loc="lower right", title="Episodes")
figure.savefig(arguments.logs / "demo.png", dpi=130)
print(f"Wrote {arguments.logs / 'demo.png'}")
command_line(["report", str(arguments.logs), "--output", str(arguments.logs / "report.html")])
tensorboard = str(Path(sys.executable).with_name("tensorboard"))
print("See the curves:", shlex.join([tensorboard, "--logdir", str(arguments.logs)]))
