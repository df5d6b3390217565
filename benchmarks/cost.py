"""What each way of measuring adds to a run's time."""

from functools import partial

import torch
from stable_baselines3 import DQN

from benchmarks import tables
from benchmarks.obvious import ROWS, ObviousCallback
from benchmarks.turns import Entrant, race
from benchmarks.workloads import WORKLOADS, Workload
from interference_sb3 import InterferenceCallback

TURNS = 100
SLOW_SECONDS = 4


def run(names: list[str], scale: float) -> None:
    for threads in sorted({1, torch.get_num_threads()}):
        tables.header(
            f"Time added, {threads} thread{'s' * (threads > 1)}",
            *("Workload", "Bare again", "Default", "Measured", "Layers", "Own blocks"),
            *("`.paper()`", "Obvious", "Obvious / `.paper()`"),
        )
        for name in names:
            workload = WORKLOADS[name]
            length = scale if threads == 1 else scale / 3
            tables.row(name, *_defaults(workload, length, threads), *_recipes(workload, threads))


def _defaults(workload: Workload, scale: float, threads: int) -> list[str]:
    entrants = {
        "bare": Entrant(workload.model),
        "again": Entrant(workload.model),
        "head": Entrant(workload.model, InterferenceCallback),
        "layers": Entrant(workload.model, partial(InterferenceCallback, blocks="layers")),
        "own": Entrant(workload.model, partial(InterferenceCallback, blocks=_own_blocks(workload))),
    }
    results = race(entrants, round(workload.steps * scale), TURNS, threads)
    again, head, layers, own = (
        f"{results[name].over(results['bare']) - 1:+.1%}" for name in list(entrants)[1:]
    )
    return [again, head, f"{results['head'].measured_share:.0%}", layers, own]


def _recipes(workload: Workload, threads: int) -> list[str]:
    """On a buffer that already holds 1,000 rows, so that both recipes work at their full size."""
    if workload.algorithm is not DQN:
        return ["", "", ""]
    entrant = partial(Entrant, workload.model, warm_up_steps=5 * ROWS)
    entrants = {
        "bare": entrant(),
        "paper": entrant(InterferenceCallback.paper, SLOW_SECONDS),
        "obvious": entrant(ObviousCallback, SLOW_SECONDS),
    }
    steps = 200 if workload.env.startswith("Pong") else 4_000
    results = race(entrants, steps, 12, threads)
    paper, obvious = (results[name].over(results["bare"]) - 1 for name in ("paper", "obvious"))
    return [f"{paper:+.0%}", f"{obvious:+,.0%}", f"{obvious / paper:.1f}"]


def _own_blocks(workload: Workload) -> dict[str, list[str]]:
    """The first layer against the rest."""
    if workload.env.startswith("Pong"):
        return {"first": ["features_extractor.cnn.0"]}
    first = {"DQN": ["q_net.0"], "PPO": ["mlp_extractor.value_net.0"]}
    return {"first": first.get(workload.algorithm.__name__, ["qf0.0", "qf1.0"])}
