"""Stores what a release writes, with the values that it reads back, as `<version>.tar.xz`.

Run `python write.py VERSION` with that release installed. Never write an existing archive anew.
"""

import json
import os
import sys
import tarfile
import tempfile
from dataclasses import asdict
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import configure

import interference_sb3
from interference_monitor import Transitions, read_record
from interference_monitor.cli import main
from interference_sb3 import DQN, ForgettingCallback, InterferenceCallback, TileCodingExtractor

SMALL = {"learning_starts": 8, "batch_size": 4, "buffer_size": 200, "seed": 0, "device": "cpu"}
TILES = {
    "features_extractor_class": TileCodingExtractor,
    "features_extractor_kwargs": {"low": -2, "high": 2, "tilings": 2, "tiles": 2},
}
MODELS = {
    "mlp": ("MlpPolicy", {}),
    "image": ("CnnPolicy", {"features_extractor_kwargs": {"features_dim": 4}}),
    "dict": ("MultiInputPolicy", {}),
    "orl": ("ORLPolicy", {}),
    "srnn": ("SRNNPolicy", {"sparsity": 0.2, "activation_fn": torch.nn.Sigmoid}),
    "oml": ("OMLPolicy", {"inner_steps": 2, "inner_rate": 0.01}),
    "online_aware": ("OnlineAwarePolicy", {"inner_steps": 2, "meta_rate": 0.5}),
    "tiles": ("MlpPolicy", TILES),
}
STUDY = """seeds = 1
[settings]
env = "CartPole-v1"
timesteps = 160
algorithm = "FQI"
policy_kwargs.net_arch = [4]
evaluation = { eval_freq = 40, n_eval_episodes = 2 }
[grid]
policy = ["MlpPolicy", "ORLPolicy"]
"""


def cart_pole(kind):
    env = gymnasium.make("CartPole-v1")
    if kind == "dict":
        space = spaces.Dict(state=env.observation_space, side=spaces.Discrete(2))
        return TransformObservation(env, lambda x: {"state": x, "side": int(x[0] > 0)}, space)
    if kind == "image":
        space = spaces.Box(0, 255, (1, 36, 36), np.uint8)
        return TransformObservation(env, lambda x: space.high * (x[2] > 0), space)
    return env


def plain(value):
    """As JSON holds it."""
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def describe_model(model, kind):
    observations = [cart_pole(kind).reset(seed=seed)[0] for seed in range(4)]
    inputs = [model.policy.obs_to_tensor(each)[0] for each in observations]
    moments = model.policy.optimizer.state_dict()["state"]
    return {
        "exact": {
            "policy": type(model.policy).__name__,
            "rule": [type(model.update_rule).__name__, asdict(model.update_rule)],
            "counts": [model.num_timesteps, model._n_updates, model.target_update_interval],
            "weights": model.policy.state_dict(),
            "moments": moments,
        },
        "q": [[net(x).detach() for x in inputs] for net in (model.q_net, model.q_net_target)],
    }


def describe_record(history):
    tables = ("updates", "windows", "evaluations", "worst_updates")
    return {name: getattr(history, name) for name in tables} | {"info": asdict(history.info)}


def describe_transitions(transitions):
    return {name: [str(column.dtype), column] for name, column in transitions.columns().items()}


def write_models():
    for algorithm in ("DQN", "FQI", "API"):
        for kind, (policy, options) in MODELS.items():
            cls, path = getattr(interference_sb3, algorithm), f"models/{algorithm}-{kind}.zip"
            model = cls(policy, cart_pole(kind), policy_kwargs={"net_arch": [4]} | options, **SMALL)
            if kind == "image":  # Constant convolutions take no room in the archive.
                for network in (model.q_net, model.q_net_target):
                    for parameter in network.features_extractor.cnn.parameters():
                        parameter.requires_grad_(False).fill_(2**-8)
            model.learn(16).save(path)
            yield path, describe_model(cls.load(path, device="cpu"), kind)


class Poison(BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 60:
            self.model.q_net.q_net[0].bias.data.fill_(np.nan)
        return True


def write_runs():
    def run(name, model, steps, *others, **options):
        callback = InterferenceCallback(window=40, **options)
        model.set_logger(configure(f"records/{name}", []))
        model.learn(steps, [callback, *others], reset_num_timesteps=False)
        callback.transitions.save(f"transitions/{name}.npz")

    def dqn(kind, **options):
        policy = MODELS[kind][0]
        return DQN(policy, cart_pole(kind), policy_kwargs={"net_arch": [4, 4]}, **SMALL | options)

    resumed = dqn("mlp", train_freq=1, target_update_interval=30)
    for _ in range(2):
        greedy = ForgettingCallback("CartPole-v1", eval_freq=40, n_eval_episodes=2)
        run("resumed", resumed, 120, greedy, blocks="layers")
    run("sampled", dqn("dict", train_freq=1), 120, measure_every=3)
    run("diverged", dqn("mlp", n_steps=3), 120, Poison())
    options = {"n_steps": 32, "batch_size": 16, "n_epochs": 2, "seed": 0, "device": "cpu"}
    run("ppo", PPO("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [4]}, **options), 96)


def write_all():
    expected = dict(write_models())
    write_runs()
    Path("study.toml").write_text(STUDY)
    main(["study", "study.toml", "--out", "study", "--workers", "1"])
    for file in [*Path().rglob("*tfevents*"), Path("study/report.html")]:
        file.unlink()  # The first are named after the computer, and each command makes the page.
    for file in sorted(Path().rglob("*.1.jsonl")):
        history = read_record(file.parent, file.name.partition(".")[0])
        expected[file.as_posix()] = describe_record(history)
    for file in sorted(Path().rglob("*.npz")):
        expected[file.as_posix()] = describe_transitions(Transitions.load(file))
    Path("expected.json").write_text(json.dumps(plain(expected)))


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"{sys.argv[1]}.tar.xz")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_all()
        with tarfile.open(archive, "x:xz") as tar:
            tar.add(".", filter=anonymous)
