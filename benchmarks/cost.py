"""What each way of measuring adds to a run's time."""

from functools import partial

from stable_baselines3 import DQN

from benchmarks import tables
from benchmarks.obvious import ROWS, ObviousCallback
from benchmarks.turns import Entrant, race
from benchmarks.workloads import WORKLOADS, Workload
from interference_sb3 import InterferenceCallback

TURNS = 600
SLOW_SECONDS = 4
_entrant = partial(Entrant, splits_training=True)


def run(names: list[str], scale: float) -> None:
    tables.header(
        "Time added by the default",
        *("Workload", "Threads", "Seconds", "Added", "Reported", "Measured"),
    )
    for name in names:
        workload = WORKLOADS[name]
        entrants = {
            "bare": _entrant(workload.model),
            "default": _entrant(workload.model, InterferenceCallback),
        }
        for threads in (1, 2) if workload.device == "cpu" else (1,):
            steps = round(workload.steps * scale * (workload.gain if threads > 1 else 1))
            bare, default = race(entrants, steps, TURNS, threads).values()
            added = f"{default.over(bare) - 1:+.1%}", f"{default.overhead:.1%}"
            share = f"{default.measured_share:.1%}"
            tables.row(f"`{name}`", threads, f"{sum(bare.turns):.0f}", *added, share)


def options(names: list[str], scale: float) -> None:
    """What the other ways of measuring add, at one thread. A second bare run shows the noise."""
    tables.header(
        "Time added by options",
        *("Workload", "Bare again", "Layers", "Own blocks"),
        *("`.paper()`", "Obvious", "Obvious / `.paper()`"),
    )
    for name in names:
        workload = WORKLOADS[name]
        tables.row(f"`{name}`", *_blocks(workload, scale), *_recipes(workload))


def _blocks(workload: Workload, scale: float) -> list[str]:
    entrants = {
        "bare": _entrant(workload.model),
        "again": _entrant(workload.model),
        "layers": _entrant(workload.model, partial(InterferenceCallback, blocks="layers")),
        "own": _entrant(
            workload.model, partial(InterferenceCallback, blocks=_own_blocks(workload))
        ),
    }
    bare, *others = race(entrants, round(workload.steps * scale), TURNS, threads=1).values()
    return [f"{result.over(bare) - 1:+.1%}" for result in others]


def _recipes(workload: Workload) -> list[str]:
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
    results = race(entrants, steps, 12, threads=1)
    paper, obvious = (results[name].over(results["bare"]) - 1 for name in ("paper", "obvious"))
    return [f"{paper:+.0%}", f"{obvious:+,.0%}", f"{obvious / paper:.1f}"]


def _own_blocks(workload: Workload) -> dict[str, list[str]]:
    """The first layer against the rest."""
    if workload.env.startswith(("Pong", "Catch")):
        return {"first": ["features_extractor.cnn.0"]}
    first = {"DQN": ["q_net.0"], "QRDQN": ["quantile_net.0"]}
    first |= {name: ["mlp_extractor.value_net.0"] for name in ("PPO", "A2C")}
    return {"first": first.get(workload.algorithm.__name__, ["qf0.0", "qf1.0"])}
