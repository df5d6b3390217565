"""Plot return, interference and forgetting of the paper's API with two policies on one task."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from interference_sb3 import API, ForgettingCallback, InterferenceCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--task", default="Acrobot-v1")
parser.add_argument("--policies", nargs="+", default=["ORLPolicy", "OMLPolicy"])
parser.add_argument("--steps", type=int, default=24_000)
parser.add_argument("--logs", type=Path, default=Path("runs"))
arguments = parser.parse_args()

figure = Figure(figsize=(11, 3), layout="constrained")
returns, interference, forgetting = figure.subplots(1, 3, sharex=True)
for policy in arguments.policies:
    monitor = InterferenceCallback()
    greedy = ForgettingCallback(arguments.task, eval_freq=max(200, arguments.steps // 24))
    model = API(policy, arguments.task, paper=True, tensorboard_log=str(arguments.logs), seed=0)
    model.learn(arguments.steps, callback=[monitor, greedy], tb_log_name=policy)
    print(f"{policy}: forgetting {greedy.forgetting}", monitor.summary(), sep="\n")

    evaluations, windows = greedy.history.evaluations, monitor.history.windows
    returns.plot(evaluations["timestep"], evaluations["return"], label=policy)
    interference.plot(windows["timestep"], windows["tail"])
    forgetting.plot(evaluations["timestep"], evaluations["forgetting"])

returns.set(title=f"Greedy return on {arguments.task}", xlabel="Timestep")
interference.set(title="Interference, worst 10% of updates", xlabel="Timestep", yscale="log")
forgetting.set(title="Forgetting", xlabel="Timestep")
figure.legend(loc="outside upper center", ncols=len(arguments.policies))
figure.savefig(arguments.logs / "comparison.png", dpi=90)
print("Wrote", arguments.logs / "comparison.png")
