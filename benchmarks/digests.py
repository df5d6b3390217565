"""Digests of what seeded runs give users: `python benchmarks/digests.py`.

Run it on two checkouts, on one machine, and compare. A refactoring must change no line. It uses
only public names, so `PYTHONPATH` can point it at any release.
"""

import copy
import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from interference_sb3 import API, FQI, ForgettingCallback, InterferenceCallback

SMALL = {"policy_kwargs": {"net_arch": [64, 64]}, "batch_size": 64, "learning_rate": 1e-2}
RESTING = {"target_update_interval": 1_200, "train_freq": 1, "batch_size": 128}

# The model's class, environment and settings, the callback's options, and the timesteps.
RUNS: dict[str, tuple[Any, Any, dict[str, Any], dict[str, Any], int]] = {
    "DQN": (DQN, "CartPole-v1", {"target_update_interval": 500}, {}, 4_000),
    "DQN, resting target": (DQN, "Acrobot-v1", RESTING, {"measure_every": 1}, 2_600),
    "DQN, 3 steps": (DQN, "CartPole-v1", {"n_steps": 3, "learning_rate": 0.01}, {}, 2_000),
    "DQN, images": (DQN, FakeImageEnv, {"buffer_size": 500}, {"measure_every": 4}, 400),
    "FQI, layers": (FQI, "Acrobot-v1", {}, {"blocks": "layers"}, 2_000),
    "API, alignment": (API, "CartPole-v1", {}, {"gradient_alignment": True}, 1_000),
    "PPO": (PPO, "CartPole-v1", {"n_steps": 256}, {}, 1_536),
    "A2C, normalised": (A2C, lambda: VecNormalize(make_vec_env("Pendulum-v1", 2)), {}, {}, 2_000),
    "SAC": (SAC, "Pendulum-v1", SMALL, {}, 500),
    "TD3": (TD3, "Pendulum-v1", SMALL, {}, 500),
}


def digest(*tables: dict[str, Any]) -> str:
    parts = [(name, np.asarray(table[name]).tolist()) for table in tables for name in sorted(table)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def record_lines(folder: Path) -> list[str]:
    """Without the times, which differ from run to run."""
    files = sorted(folder.glob("*.jsonl"))
    entries = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    totals = {key: value for entry in entries for key, value in entry.pop("info").items()}
    timeless = {key: value for key, value in totals.items() if not key.endswith("_seconds")}
    return [json.dumps(entry, sort_keys=True) for entry in [*entries, timeless]]


def digests_of(name: str) -> dict[str, str]:
    algorithm, env, settings, options, steps = copy.deepcopy(RUNS[name])
    monitor = InterferenceCallback(**options)
    greedy = [ForgettingCallback(env, eval_freq=1_000)] if name == "DQN" else []
    with tempfile.TemporaryDirectory() as logs:
        policy = "CnnPolicy" if env is FakeImageEnv else "MlpPolicy"
        env = env if isinstance(env, str) else env()
        if policy == "CnnPolicy":
            env.observation_space.seed(0)
        model = algorithm(policy, env, seed=0, device="cpu", tensorboard_log=logs, **settings)
        model.learn(steps, callback=[monitor, *greedy])
        (folder,) = Path(logs).iterdir()
        events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
        ours = [tag for tag in events.Tags()["scalars"] if tag.startswith(("inter", "forget"))]
        history, summary = monitor.history, monitor.summary()
        return {
            "weights": digest(model.policy.state_dict()),
            "updates": digest(history.updates),
            "iterations": digest(history.iterations),
            "windows": digest(history.windows),
            "record": digest({"lines": record_lines(folder)}),
            "events": digest({t: [(e.step, e.value) for e in events.Scalars(t)] for t in ours}),
            "summary": digest({"tail": summary.interference, **summary.block_percentages}),
        }


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in RUNS:
        print(f"{name:20}", *(f"{part}={value}" for part, value in digests_of(name).items()))
