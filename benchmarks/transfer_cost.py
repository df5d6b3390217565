"""The time of each transfer function at two sizes, beside the least that its job could take."""

import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from captum.attr import LayerGradCam
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.logger import Logger
from torch.nn import functional

import interference_sb3
from benchmarks import tables
from interference_sb3 import (
    AuxiliaryLossCallback,
    DistillationLoss,
    ImitationLoss,
    copy_layers,
    grad_cam,
    pretrain,
)


class Frames(gymnasium.Env):
    """Atari's spaces, without the emulator."""

    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def run(_workloads: list[str], scale: float) -> None:
    torch.set_num_threads(1)
    _functions(scale)
    _pretraining(scale)
    _losses(scale)


def _medians(calls: list[Callable[[], Any]], rounds: int) -> list[float]:
    """The calls take turns, so that the machine's noise hits them alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, own in zip(calls, times, strict=True):
            began = time.process_time()
            call()
            own.append(time.process_time() - began)
    return [statistics.median(own[1:] or own) for own in times]


def _functions(scale: float) -> None:
    tables.header("Time", "Function", "Size", "ms", "Baseline", "Ratio")

    def row(name: str, size: str, call: Any, baseline: str, bare: Any, rounds: int) -> None:
        ours, theirs = _medians([call, bare], max(1, round(rounds * scale)))
        tables.row(name, size, f"{1e3 * ours:,.1f}", baseline, f"{ours / theirs:.2f}")

    for width in (256, 820):
        options = {"policy_kwargs": {"net_arch": [width, width]}, "device": "cpu"}
        source, target = (DQN("MlpPolicy", "CartPole-v1", **options) for _ in "st")
        size = f"{sum(p.numel() for p in source.q_net.parameters()):,} weights"
        bare = partial(target.policy.load_state_dict, source.policy.state_dict())
        row("copy_layers", size, partial(copy_layers, source, target), "load_state_dict", bare, 20)
    model = DQN("CnnPolicy", Frames(), buffer_size=10, device="cpu")
    frames = np.random.default_rng(0).integers(256, size=(100, 4, 84, 84), dtype=np.uint8)
    captum = LayerGradCam(model.q_net, model.q_net.features_extractor.cnn[5])
    for count in (1, 10, 100):
        bare = partial(_captum, captum, frames[:count])
        row(
            "grad_cam",
            f"{count} frames",
            partial(grad_cam, model, frames[:count], action=0),
            "Captum",
            bare,
            20,
        )


def _captum(method: LayerGradCam, frames: np.ndarray) -> None:
    heat = method.attribute(torch.as_tensor(frames).float(), 0, relu_attributions=True)
    method.interpolate(heat, (84, 84), "bilinear")


def _rows(model: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    generator, space = np.random.default_rng(0), model.observation_space
    observations = generator.integers(256, size=(count, *space.shape), dtype=np.uint8)
    actions = generator.integers(2, size=(count, *model.action_space.shape))
    if space.dtype != np.uint8:
        observations = observations.astype(np.float32) / 256
    return observations, actions.astype(model.action_space.dtype)


def _plain_loss(model: Any, observations: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """What a user would write with SB3's public methods."""
    outputs = _plain_outputs(model, observations)
    is_continuous = isinstance(model.action_space, gymnasium.spaces.Box)
    return (functional.mse_loss if is_continuous else functional.cross_entropy)(outputs, labels)


def _plain_outputs(model: Any, observations: torch.Tensor) -> torch.Tensor:
    if hasattr(model, "q_net"):
        return model.q_net(observations)
    if hasattr(model, "actor"):
        return model.actor(observations, deterministic=True)
    return model.policy.get_distribution(observations).distribution.logits


def _model(algorithm: Any, env: Any, **options: Any) -> Any:
    options |= {} if algorithm is PPO else {"buffer_size": 200}
    policy = "MlpPolicy" if isinstance(env, str) else "CnnPolicy"
    return algorithm(policy, env, seed=0, device="cpu", **options)


def _pretraining(scale: float) -> None:
    columns = "Model", "Rows", "Epochs", "Seconds", "Ratio to a plain loop"
    tables.header("pretrain, with its checks and validation", *columns)
    cases = [
        ("PPO, 64×64", PPO, "Acrobot-v1", 2_000, 5),
        ("SAC, 256×256", SAC, "Pendulum-v1", 2_000, 5),
        ("PPO, NatureCNN", PPO, Frames(), 1_280, 1),
    ]
    for name, algorithm, env, least, epochs in cases:
        model = _model(algorithm, env)
        for count in (least, 10 * least):
            data = _rows(model, count)
            calls = [
                partial(pretrain, model, data, epochs=epochs, progress=False),
                partial(_plain_epochs, model, *data, epochs),
            ]
            ours, plain = _medians(calls, max(1, round(scale * 3)) if epochs > 1 else 0)
            tables.row(name, f"{count:,}", epochs, f"{ours:.2f}", f"{ours / plain:.2f}")


def _plain_epochs(model: Any, observations: np.ndarray, actions: np.ndarray, epochs: int) -> None:
    """It takes as many steps as `pretrain`, which holds out a tenth."""
    optimizer = torch.optim.Adam(model.policy.parameters())
    steps = max(20, math.ceil(0.9 * len(actions) / 64))
    for _ in range(epochs):
        for rows in np.resize(np.random.permutation(len(actions)), (steps, 64)):
            optimizer.zero_grad()
            batch = (torch.as_tensor(part[rows]) for part in (observations, actions))
            _plain_loss(model, *batch).backward()
            optimizer.step()


def _losses(scale: float) -> None:
    columns = "Model", "Loss", "A step, ms", "Added by the loss", "Ratio to a plain pass"
    tables.header("An auxiliary loss behind an open gate", *columns)
    wide = {"policy_kwargs": {"net_arch": [210, 210]}}
    cases = [
        ("SB3's DQN, 64×64", DQN, "Acrobot-v1", {}),
        ("our DQN, 64×64", interference_sb3.DQN, "Acrobot-v1", {}),
        ("our DQN, 210×210", interference_sb3.DQN, "Acrobot-v1", wide),
        ("PPO, rollouts of 2,048", PPO, "Acrobot-v1", {"n_epochs": 1}),
        ("PPO, rollouts of 20,480", PPO, "Acrobot-v1", {"n_epochs": 1, "n_steps": 20_480}),
        ("SAC, 256×256", SAC, "Pendulum-v1", {}),
        ("SB3's DQN, NatureCNN", DQN, Frames(), {}),
    ]
    for name, algorithm, env, options in cases:
        model = _model(algorithm, env, **options).learn(104)
        model.set_logger(Logger(None, []))
        count = model.n_steps // 64 if algorithm is PPO else 16 if isinstance(env, str) else 1
        train = model.train if algorithm is PPO else partial(model.train, count, model.batch_size)
        data = _rows(model, 200)
        for kind, loss in (("imitation", ImitationLoss(data)), ("distillation", None)):
            callback = AuxiliaryLossCallback(loss or DistillationLoss(model), gate="always")
            callback.init_callback(model)
            callback.on_training_start({}, {})
            calls = [
                partial(_train_with, train, callback, False),
                partial(_train_with, train, callback, True),
                partial(_plain_passes, model, *data, loss is None, count),
            ]
            bare, helped, plain = _medians(calls, max(3, round(scale * min(20, 640 / count))))
            callback.on_training_end()
            shares = f"{helped / bare - 1:.0%}", f"{(helped - bare) / plain:.2f}"
            tables.row(name, kind, f"{1e3 * bare / count:.3g}", *shares)


def _train_with(train: Callable[[], Any], callback: Any, is_attached: bool) -> None:
    callback._attach() if is_attached else callback._detach()
    train()


def _plain_passes(
    model: Any, observations: np.ndarray, actions: np.ndarray, has_teacher: bool, count: int
) -> None:
    """The loss on a batch and its gradient, with no gate. The model is its own teacher."""
    for _ in range(count):
        rows = np.random.randint(len(actions), size=model.batch_size)
        inputs, labels = torch.as_tensor(observations[rows]), torch.as_tensor(actions[rows])
        if has_teacher:
            with torch.no_grad():
                labels = _plain_outputs(model, inputs).softmax(dim=1)
        _plain_loss(model, inputs, labels).backward()
