"""The paper's Figure 5: each transition's accuracy change in three updates, by block."""

import copy

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks import tables
from benchmarks.claims import EVIDENCE
from interference_monitor import measures
from interference_sb3 import API, InterferenceCallback

STEPS = 40_000  # as in the paper


def run(_workloads: list[str], scale: float) -> None:
    """One run finds the updates. Its repeat, which is the same bit for bit, keeps their weights."""
    torch.set_num_threads(1)
    monitor = InterferenceCallback.paper(companions=False)
    API("ORLPolicy", "CartPole-v1", seed=0, device="cpu", paper=True).learn(scale * STEPS, monitor)
    changes = monitor.history.updates["accuracy_change"]
    picks = {"largest": changes.argmax(), "smallest": changes.argmin()}
    picks["closest to 0"] = np.abs(changes).argmin()

    model, monitor = (
        API("ORLPolicy", "CartPole-v1", seed=0, device="cpu", paper=True),
        InterferenceCallback.paper(measure_every=1_000),
    )
    kept = {update: [] for update in picks.values()}

    def keep() -> None:
        if model._n_updates in kept:
            kept[model._n_updates].append((copy.deepcopy(model.policy), monitor.transitions))

    model.update_signals.register_step_pre_hook(keep)
    model.update_signals.register_step_post_hook(keep)
    model.learn(scale * STEPS, monitor)

    tables.header("Mean size of a transition's accuracy change", "Update", "Inner layers", "Last")
    figure = Figure(figsize=(11, 2.7), layout="constrained")
    for axis, (title, update) in zip(figure.subplots(1, 3), picks.items(), strict=True):
        (before, rows), (after, _) = kept[update]
        between = copy.deepcopy(after)
        between.q_net.q_net[-1] = before.q_net.q_net[-1]
        errors = [_errors(policy, rows, model.gamma) for policy in (before, between, after)]
        parts = [measures.accuracy_change(*errors[n : n + 2]).numpy() for n in (0, 1)]
        tables.row(title, *(f"{np.abs(part).mean():.2g}" for part in parts))
        axis.hist(parts, 30, log=True, label=["inner layers", "last layer"])
        axis.set(title=f"Mean change {title}", xlabel="Accuracy change", ylabel="Transitions")
        axis.spines[["top", "right"]].set_visible(False)
    axis.legend()
    figure.savefig(EVIDENCE / "images" / "pointwise.png", dpi=90)


@torch.no_grad()
def _errors(policy, rows, gamma: float) -> torch.Tensor:
    now, following = torch.tensor(rows.observations), torch.tensor(rows.next_observations)
    choice = policy.q_net_target(following).argmax(dim=1, keepdim=True)
    later = policy.q_net(following).gather(1, choice)[:, 0] * torch.tensor(~rows.terminated)
    taken = policy.q_net(now).gather(1, torch.tensor(rows.actions)[:, None])[:, 0]
    return torch.tensor(rows.rewards) + gamma * later - taken
