"""Trains a set-up once. Its records are kept, so that rules can be tried again without training."""

import json
import shutil
import time
from pathlib import Path
from typing import Any

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure

from benchmarks.findings.recipe import Setup
from benchmarks.findings.tasks import TASKS
from interference_sb3 import ForgettingCallback, InterferenceCallback

EVALUATIONS = 20


def trained(setup: Setup, seed: int, folder: Path, change: str = "") -> dict[str, Any]:
    """The greedy returns of a run, which is trained unless `folder` already holds it."""
    result = folder / "greedy.json"
    if not result.exists():
        shutil.rmtree(folder, ignore_errors=True)
        began = time.process_time()
        returns = _train(setup, seed, folder, change)
        result.write_text(json.dumps({"returns": returns, "seconds": time.process_time() - began}))
    return json.loads(result.read_text())


def _train(setup: Setup, seed: int, folder: Path, change: str) -> list[float]:
    task, (model, arguments) = TASKS[setup.task], setup.start(seed, change)
    model.set_logger(configure(str(folder), []))
    # Under another name the summary does not see it, and has only training returns to go by.
    judge = ForgettingCallback(
        make_vec_env(setup.env, task.episodes, env_kwargs={"is_for_training": False}),
        eval_freq=arguments["total_timesteps"] // EVALUATIONS,
        n_eval_episodes=task.episodes,
        name="judge",
    )
    monitor = InterferenceCallback()
    try:
        model.learn(**arguments, callback=[judge] if change else [judge, monitor])
    except ValueError, RuntimeError:  # A policy that holds NaN ends its run itself.
        if all(weights.isfinite().all() for weights in model.policy.parameters()) and not setup.gap:
            raise
        monitor.close()
    model.save(folder / "model.zip")
    if normaliser := model.get_vec_normalize_env():
        normaliser.save(folder / "vecnormalize.pkl")
    returns = judge.history.evaluations["return"].tolist()
    return returns + [task.floor] * (EVALUATIONS + 1 - len(returns))
