"""Whether each policy learns with its defaults under FQI, and the sweep that chose them."""

from typing import Any

from benchmarks import tables
from benchmarks.parallel import on_all_cores
from interference_sb3 import API, FQI, ForgettingCallback

STEPS = 24_000
TASKS = ("CartPole-v1", "Acrobot-v1")
POLICIES = ("OMLPolicy", "OnlineAwarePolicy", "SRNNPolicy", "ORLPolicy", "MlpPolicy")
SWEEP = [
    *(("OnlineAwarePolicy", {"rate_scale": scale, "meta_rate": 1}) for scale in (1, 3, 10, 30)),
    *(("OnlineAwarePolicy", {"rate_scale": 3, "meta_rate": rate}) for rate in (0.3, 0.1)),
    *(("OMLPolicy", {"inner_rate": rate}) for rate in (1e-3, 1e-4)),
    *(("SRNNPolicy", {"penalty_weight": weight}) for weight in (1e-2, 1e-3)),
]


def sweep(_workloads: list[str], scale: float) -> None:
    _table("Sweep", [(API, *choice) for choice in SWEEP], seed=100, scale=scale)


def check_defaults(_workloads: list[str], scale: float) -> None:
    choices = [(FQI, policy, {}) for policy in POLICIES]
    _table("Defaults", choices, seed=0, scale=scale)


def _table(title: str, choices: list[tuple[Any, str, Any]], seed: int, scale: float) -> None:
    title += ": greedy return, best and mean of the last quarter"
    tables.header(title, "Algorithm", "Policy", *TASKS)
    cases = [(*choice, task, seed, round(STEPS * scale)) for choice in choices for task in TASKS]
    results = on_all_cores(_learn, cases)
    for algorithm, policy, options in choices:
        name = " ".join([policy, *(f"{option}={value}" for option, value in options.items())])
        tables.row(algorithm.__name__, name, *(next(results) for _ in TASKS))


def _learn(case: tuple[Any, ...]) -> str:
    algorithm, policy, options, task, seed, steps = case
    callback = ForgettingCallback(task)
    form = {"paper": True} if algorithm is API else {}
    algorithm(policy, task, policy_kwargs=options, seed=seed, **form).learn(
        steps, callback=callback
    )
    returns = callback.history.since(0).evaluations["return"]
    return f"{returns.max():.0f}, {returns[len(returns) * 3 // 4 :].mean():.0f}"
