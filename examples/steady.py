"""Train A2C twice with the same seed and SB3's defaults. Only the import differs."""

import argparse
from pathlib import Path

import stable_baselines3
from matplotlib.figure import Figure

from interference_sb3 import ForgettingCallback, steady

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=50_000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--logs", type=Path, default="runs")
arguments = parser.parse_args()

figure = Figure(figsize=(8, 3.6), layout="constrained")
axes = figure.subplots()
for name, algorithm, colour in [
    ("from stable_baselines3 import A2C", stable_baselines3.A2C, "tab:orange"),
    ("from interference_sb3.steady import A2C", steady.A2C, "tab:blue"),
]:
    greedy = ForgettingCallback("CartPole-v1", eval_freq=max(arguments.steps // 40, 1))
    model = algorithm("MlpPolicy", "CartPole-v1", seed=arguments.seed, device="cpu")
    model.learn(arguments.steps, greedy)

    steps, returns = (greedy.history.evaluations[column] for column in ("timestep", "return"))
    print(f"{name}: {returns[len(returns) // 2 :].mean():.0f} over the second half")
    axes.plot(steps, returns, color=colour, linewidth=2, label=name)

axes.set(xlabel="Timestep", ylabel="Greedy return", ylim=(0, 520))
axes.set_title(f"CartPole-v1, default settings, seed {arguments.seed}")
axes.spines[["top", "right"]].set_visible(False)
figure.legend(loc="outside lower center", ncols=2, frameon=False, prop={"family": "monospace"})
arguments.logs.mkdir(parents=True, exist_ok=True)
figure.savefig(arguments.logs / "steady.png", dpi=130)
print("See", arguments.logs / "steady.png")
