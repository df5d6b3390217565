"""How long the steady algorithms take, against SB3's."""

from dataclasses import replace

import stable_baselines3

from benchmarks import tables
from benchmarks.turns import Entrant, race
from benchmarks.workloads import Workload
from interference_sb3 import steady

WIDE = {"policy_kwargs": {"net_arch": [128, 128]}}
SHORT = {"n_steps": 64}  # The same work for each timestep, in turns that can be interleaved.
WORKLOADS = {
    "DQN, 128×128": Workload(stable_baselines3.DQN, "CartPole-v1", 12_000, WIDE),
    "A2C": Workload(stable_baselines3.A2C, "CartPole-v1", 4_000),
    "A2C, 8 environments": Workload(stable_baselines3.A2C, "CartPole-v1", 24_000, n_envs=8),
    "PPO": Workload(stable_baselines3.PPO, "CartPole-v1", 8_192, SHORT),
    "PPO, 8 environments": Workload(stable_baselines3.PPO, "Pendulum-v1", 16_384, SHORT, 8),
    "SAC": Workload(stable_baselines3.SAC, "Pendulum-v1", 500),
    "TD3": Workload(stable_baselines3.TD3, "Pendulum-v1", 500),
}
# By algorithm, the width that gives about ten times the weights.
_WIDER = {"DQN": 400, "A2C": 208, "PPO": 208, "SAC": 816, "TD3": 1_100}


def times(_workloads: list[str], scale: float) -> None:
    columns = "Algorithm", "Default network", "Ten times the weights"
    tables.header("Time of `learn()` over SB3's, 1 thread", *columns)
    for name, stock in WORKLOADS.items():
        network = {"policy_kwargs": {"net_arch": [_WIDER[stock.algorithm.__name__]] * 2}}
        wide = replace(stock, settings=stock.settings | network, steps=stock.steps // 2)
        tables.row(name, *(f"{_ratio(each, scale):.2f}" for each in (stock, wide)))


def _ratio(stock: Workload, scale: float) -> float:
    ours = replace(stock, algorithm=getattr(steady, stock.algorithm.__name__))
    entrants = {"stock": Entrant(stock.model), "steady": Entrant(ours.model)}
    results = race(entrants, round(stock.steps * scale), turns=32, threads=1)
    return results["steady"].over(results["stock"])
