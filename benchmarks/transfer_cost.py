"""The time of each transfer function at two sizes, beside the least that its job could take."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
import torch
from captum.attr import LayerGradCam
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


class _NoGate:
    """The auxiliary loss's own pass and nothing else."""

    cosine, factor = None, 1.0

    def judge(self, loss: torch.Tensor, _staged: Any) -> Callable[[], Any]:
        torch.autograd.grad(loss, self.shared, allow_unused=True)
        return tuple


def run(_workloads: list[str], scale: float) -> None:
    torch.set_num_threads(1)
    _functions(scale)
    _gate(scale)


def _medians(calls: list[Callable[[], Any]], rounds: int) -> list[float]:
    """The calls take turns, so that the machine's noise hits them alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, own in zip(calls, times, strict=True):
            began = time.perf_counter()
            call()
            own.append(time.perf_counter() - began)
    return [statistics.median(own[1:]) for own in times]


def _functions(scale: float) -> None:
    tables.header("Time", "Function", "Size", "ms", "Baseline", "Ratio")

    def row(name: str, size: str, call: Any, baseline: str, bare: Any, rounds: int) -> None:
        ours, theirs = _medians([call, bare], max(1, round(rounds * scale)))
        tables.row(name, size, f"{1e3 * ours:,.1f}", baseline, f"{ours / theirs:.2f}")

    for width in (256, 820):
        options = {"policy_kwargs": {"net_arch": [width, width]}, "device": "cpu"}
        source, target = (
            stable_baselines3.DQN("MlpPolicy", "CartPole-v1", **options) for _ in "st"
        )
        size = f"{sum(p.numel() for p in source.q_net.parameters()):,} weights"
        bare = partial(target.policy.load_state_dict, source.policy.state_dict())
        row("copy_layers", size, partial(copy_layers, source, target), "load_state_dict", bare, 20)
    model = stable_baselines3.DQN("CnnPolicy", Frames(), buffer_size=10, device="cpu")
    frames = np.random.default_rng(0).integers(256, size=(12_800, 4, 84, 84), dtype=np.uint8)
    for count in (1_280, 12_800):
        data = frames[:count], np.arange(count) % 6
        ours = partial(pretrain, model, data, epochs=1, progress=False)
        bare = partial(_plain_epoch, model.q_net, *data)
        row("pretrain, one epoch", f"{count:,} frames", ours, "a plain training loop", bare, 1)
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


def _plain_epoch(network: torch.nn.Module, frames: np.ndarray, actions: np.ndarray) -> None:
    optimizer = torch.optim.Adam(network.parameters())
    for rows in np.random.permutation(len(frames)).reshape(-1, 64):
        outputs = network(torch.as_tensor(frames[rows]))
        optimizer.zero_grad()
        functional.cross_entropy(outputs, torch.as_tensor(actions[rows])).backward()
        optimizer.step()


def _captum(method: LayerGradCam, frames: np.ndarray) -> None:
    heat = method.attribute(torch.as_tensor(frames).float(), 0, relu_attributions=True)
    method.interpolate(heat, (84, 84), "bilinear")


def _gate(scale: float) -> None:
    columns = "Model", "Loss", "A step, ms", "The loss's pass", "The gate"
    tables.header("What a gated loss adds, as a share of a gradient step", *columns)
    wide = {"policy_kwargs": {"net_arch": [210, 210]}}
    cases = [
        ("DQN, 64×64", stable_baselines3.DQN, "CartPole-v1", {}),
        ("DQN, 210×210", stable_baselines3.DQN, "CartPole-v1", wide),
        ("our DQN, 64×64", interference_sb3.DQN, "CartPole-v1", {}),
        ("our DQN, 210×210", interference_sb3.DQN, "CartPole-v1", wide),
        ("PPO, 64×64", stable_baselines3.PPO, "CartPole-v1", {}),
        ("DQN, NatureCNN", stable_baselines3.DQN, Frames(), {"buffer_size": 200}),
    ]
    for name, algorithm, env, options in cases:
        for kind in ("imitation", "distillation"):
            calls = [_steps(algorithm, env, options, kind, how) for how in ("bare", "pass", "gate")]
            bare, with_pass, gated = _medians(calls, max(3, round(40 * scale)))
            shares = (f"{part / bare:.0%}" for part in (with_pass - bare, gated - with_pass))
            tables.row(name, kind, f"{1e3 * bare / calls[0].count:.3g}", *shares)


def _steps(algorithm: Any, env: Any, options: dict[str, Any], kind: str, how: str) -> Any:
    """A function that takes some gradient steps, with the callback's hook in place."""
    is_ppo, is_small = algorithm is stable_baselines3.PPO, isinstance(env, str)
    count = 16 if is_small else 1
    options = options | ({"n_steps": 64 * count, "n_epochs": 1} if is_ppo else {})
    model = algorithm(
        "MlpPolicy" if is_small else "CnnPolicy", env, seed=0, device="cpu", **options
    )
    model.learn(128).set_logger(Logger(None, []))
    if how != "bare":
        observations = np.array([model.observation_space.sample() for _ in range(100)]).clip(
            -5, 255
        )
        demonstrations = observations, np.arange(100) % 2
        loss = ImitationLoss(demonstrations) if kind == "imitation" else DistillationLoss(model)
        callback = AuxiliaryLossCallback(loss, threshold=-1)  # An open gate costs most.
        if how == "pass":
            callback._gate = _NoGate()
        callback.init_callback(model)
        callback.on_training_start({}, {})
    call = partial(model.train) if is_ppo else partial(model.train, count, 32)
    call.count = count
    return call
