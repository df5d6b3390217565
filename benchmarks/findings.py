"""Whether the findings are right, on runs that are healthy or broken on purpose.

No rule was set on these runs' seed. What really happened to a run is judged
apart from the monitor: from greedy episodes, and from the final network on the run's own states.
Runs are kept in runs/findings, and not repeated.
"""

import json
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation, TransformReward
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from benchmarks import tables
from benchmarks.parallel import on_all_cores
from benchmarks.workloads import ZOO
from interference_monitor import read_record
from interference_monitor.diagnosis import summarise
from interference_sb3 import ForgettingCallback, InterferenceCallback

FOLDER = Path("runs/findings")
SEED = 1
KINDS = ("divergence", "collapse", "setback", "dying_units", "bad_scale")
CARTPOLE, ACROBOT, PENDULUM = "CartPole-v1", "Acrobot-v1", "Pendulum-v1"
# The range of true values, the return of doing nothing useful, and one that counts as learned.
TASKS = {
    CARTPOLE: ((0, 100), 20, 200),
    ACROBOT: ((-100, 0), -500, -150),
    PENDULUM: ((-1_700, 70), -1_400, -400),
}


@dataclass(frozen=True)
class Recipe:
    algorithm: Any
    task: str
    steps: int
    settings: dict[str, Any] = field(default_factory=dict)
    scales: tuple[float, float] = (1.0, 1.0)
    """Of observations and rewards."""
    normalise: bool = False

    def but(self, **settings: Any) -> "Recipe":
        normalise = settings.pop("normalise", self.normalise)
        return replace(self, settings=self.settings | settings, normalise=normalise)

    def env(self, scales_rewards: bool = True) -> gymnasium.Env[Any, Any]:
        env, (inputs, rewards) = gymnasium.make(self.task), self.scales
        space = Box(-np.inf, np.inf, env.observation_space.shape)
        env = TransformObservation(env, lambda seen: seen * inputs, space)
        return TransformReward(env, lambda reward: reward * rewards) if scales_rewards else env


def _rate_jumps(early: float, late: float, progress_left: float) -> float:
    return early if progress_left > 0.35 else late


_ZOO = Recipe(DQN, CARTPOLE, 40_000, ZOO | {"learning_rate": 2.3e-4})
_ACROBOT = Recipe(DQN, ACROBOT, 40_000, {"learning_rate": 1e-3, "target_update_interval": 250})
_PPO = Recipe(PPO, CARTPOLE, 40_000)
_SMALL_SAC = {"learning_rate": 2e-3, "batch_size": 128, "policy_kwargs": {"net_arch": [64, 64]}}
_SAC = Recipe(SAC, PENDULUM, 6_000, _SMALL_SAC)
_SHORT = Recipe(DQN, CARTPOLE, 12_000, {"learning_rate": 1e-3, "target_update_interval": 500})
RECIPES = {
    "dqn-zoo": _ZOO,
    "sac": _SAC,
    "sac-high-rate": _SAC.but(learning_rate=1e-2),
    "sac-no-target": replace(_SAC, steps=4_000).but(
        tau=1.0, learning_rate=3e-2, policy_kwargs={"net_arch": [64, 64], "n_critics": 1}
    ),
    "ppo": _PPO,
    "ppo-normalised": Recipe(PPO, ACROBOT, 24_000, normalise=True),
    "ppo-rate-jump": _PPO.but(learning_rate=partial(_rate_jumps, 3e-4, 1e-1)),
    "ppo-relu-high-rate": replace(_PPO, steps=16_000).but(
        learning_rate=1e-1, policy_kwargs={"activation_fn": nn.ReLU}
    ),
    "dqn-acrobot": _ACROBOT,
    "dqn-defaults": Recipe(DQN, CARTPOLE, 30_000),
    "dqn-rate-jump": _ZOO.but(learning_rate=partial(_rate_jumps, 1e-3, 3e-1)),
    "dqn-zoo-high-rate": replace(_ZOO, steps=16_000).but(learning_rate=3e-2),
    "dqn-no-target": Recipe(DQN, CARTPOLE, 10_000).but(
        target_update_interval=1, learning_rate=1e-3
    ),
    "dqn-soft-target": replace(_SHORT, steps=10_000).but(target_update_interval=1, tau=0.2),
    "dqn-acrobot-no-target": replace(_ACROBOT, steps=12_000).but(
        target_update_interval=1, learning_rate=1e-2, batch_size=8
    ),
    "sac-large-inputs": replace(_SAC, scales=(1e4, 1)),
    "ppo-large-inputs": replace(_PPO, steps=16_000, scales=(1e4, 1)),
    "dqn-large-rewards": replace(_SHORT, scales=(1, 1e4)),
}
_ELU = {"net_arch": [256, 256], "activation_fn": nn.ELU}
ADVICE = [
    ("divergence", "dqn-no-target", "lower-rate", {"learning_rate": 1e-5}),
    ("divergence", "dqn-no-target", "slower-target", {"target_update_interval": 250}),
    ("collapse", "ppo-rate-jump", "lower-rate", {"learning_rate": 3e-4}),
    ("dying_units", "dqn-zoo-high-rate", "lower-rate", {"learning_rate": 1e-3}),
    ("dying_units", "dqn-zoo-high-rate", "elu", {"policy_kwargs": _ELU}),
    *(
        ("bad_scale", name, "normalised", {"normalise": True})
        for name in RECIPES
        if "large" in name
    ),
]


def run(_workloads: list[str], _scale: float) -> None:
    cases = list(RECIPES.items())
    cases += [(f"{name}-{remedy}", RECIPES[name].but(**new)) for _, name, remedy, new in ADVICE]
    tables.header("Runs", "Run", "Final greedy return", "True", "Found")
    results = {}
    for (name, _), result in zip(cases, on_all_cores(_judge, cases), strict=True):
        results[name] = result
        tables.row(
            name, f"{result['return']:.0f}", *(" ".join(result[k]) for k in ("true", "found"))
        )
    tables.header("The rules", "Finding", "Hits", "False alarms")
    for kind in KINDS:
        found = [[], []]
        for name in RECIPES:
            found[kind in results[name]["true"]].append(kind in results[name]["found"])
        tables.row(kind, *(f"{sum(part)} of {len(part)}" for part in reversed(found)))
    tables.header("Following the advice", "Finding", "Run", "Change", "Found", "Greedy return")
    for kind, name, remedy, _ in ADVICE:
        pair = results[name], results[f"{name}-{remedy}"]
        cells = [("yes" if kind in r["found"] else "no", f"{r['return']:.0f}") for r in pair]
        tables.row(kind, name, remedy, *map(" → ".join, zip(*cells, strict=True)))


def _judge(case: tuple[str, Recipe]) -> dict[str, Any]:
    name, recipe = case
    folder = FOLDER / name
    verdict = folder / "truth.json"
    if not verdict.exists():
        verdict.write_text(json.dumps(_train(recipe, SEED, folder)))
    result = json.loads(verdict.read_text())
    summary = summarise(read_record(max(folder.glob("*/interference.1.jsonl"))))
    found = [finding.kind for finding in summary.findings]
    return result | {"found": found}


def _train(recipe: Recipe, seed: int, folder: Path) -> dict[str, Any]:
    env = make_vec_env(recipe.env, seed=seed)
    env = VecNormalize(env) if recipe.normalise else env
    model = recipe.algorithm("MlpPolicy", env, seed=seed, tensorboard_log=folder, **recipe.settings)
    monitor = InterferenceCallback()
    # Under another name the summary does not use it, and has only training returns to go by.
    judged = make_vec_env(recipe.env, 5, env_kwargs={"scales_rewards": False})
    greedy = ForgettingCallback(
        judged, eval_freq=recipe.steps // 20, n_eval_episodes=5, name="judge"
    )
    model.learn(recipe.steps, callback=[monitor, greedy])

    (low, high), useless, learned = TASKS[recipe.task]
    returns = greedy.history.evaluations["return"]
    best, final = np.sort(returns)[-2], float(np.median(returns[-4:]))
    q, dead = _inspect(model, monitor.transitions.observations)
    has_collapsed = best >= learned and final < (best + useless) / 2
    earlier_best, pairs = (
        np.maximum.accumulate(returns)[:-2],
        np.maximum(returns[1:-1], returns[2:]),
    )
    fell = (earlier_best >= learned) & (pairs < (earlier_best + useless) / 2)
    q /= 1 if recipe.normalise else recipe.scales[1]
    true = {
        "divergence": not 2 * low - high < q < 2 * high - low,
        "collapse": has_collapsed,
        "setback": fell.any() and not has_collapsed,
        "bad_scale": max(recipe.scales) > 1 and not recipe.normalise,
        "dying_units": dead >= 0.8,
    }
    return {"return": final, "true": [*filter(true.get, true)]}


@torch.no_grad()
def _inspect(model: Any, observations: np.ndarray) -> tuple[float, float]:
    """The mean value, and the largest share of a layer's units that under 1% of states fire."""
    normaliser, dead = model.get_vec_normalize_env(), [0.0]
    inputs = torch.as_tensor(normaliser.normalize_obs(observations) if normaliser else observations)
    if isinstance(model, PPO):
        network, values = model.policy.mlp_extractor.value_net, model.policy.predict_values
    elif isinstance(model, SAC):
        network = model.critic
        values = partial(model.critic.q1_forward, actions=model.actor(inputs))
    else:
        network = values = model.q_net

    def count_dead(_module: Any, _inputs: Any, output: torch.Tensor) -> None:
        dead.append(((output > 0).float().mean(dim=0) < 0.01).float().mean().item())

    for module in network.modules():
        if isinstance(module, nn.ReLU):
            module.register_forward_hook(count_dead)
    return values(inputs).mean().item(), max(dead)
