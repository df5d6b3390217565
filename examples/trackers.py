"""Send the curves of DQN and PPO to MLflow and to Weights & Biases, beside TensorBoard and CSV.

Both are kept on this machine. It needs `pip install mlflow wandb`.
"""

import argparse
from numbers import Real
from pathlib import Path

import mlflow
import wandb
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.logger import KVWriter, configure

from interference_sb3 import InterferenceCallback


class Tracker(KVWriter):
    """Hands the numbers of each row to a function such as `mlflow.log_metrics`."""

    def __init__(self, log):
        self.log = log

    def write(self, key_values, key_excluded, step=0):
        numbers = {key: float(x) for key, x in key_values.items() if isinstance(x, Real)}
        self.log(numbers, step=step)

    def close(self):
        pass


def log_to_wandb(numbers, step):
    """W&B's own `step` cannot go back, so a late row would be lost."""
    wandb.log(numbers | {"global_step": step})


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20_000)
parser.add_argument("--logs", type=Path, default=Path("runs"))
arguments = parser.parse_args()
arguments.logs.mkdir(parents=True, exist_ok=True)
mlflow.set_tracking_uri(f"sqlite:///{arguments.logs / 'mlflow.db'}")

for algorithm, settings in ((DQN, {}), (PPO, {"n_steps": 256})):
    model, name = algorithm("MlpPolicy", "CartPole-v1", seed=0, **settings), algorithm.__name__
    logger = configure(str(arguments.logs / name), ["tensorboard", "csv"])
    with mlflow.start_run(run_name=name), wandb.init(dir=logger.dir, mode="offline") as run:
        run.define_metric("*", step_metric="global_step")
        logger.output_formats += [Tracker(mlflow.log_metrics), Tracker(log_to_wandb)]
        model.set_logger(logger)
        model.learn(arguments.steps, callback=InterferenceCallback())
    logger.close()
