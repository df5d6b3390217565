"""What each transfer method does for learning, on the pixel task of examples/catch.py.

The settings were chosen on seeds from 100 up. Sources and teachers use seeds from 50 up.
"""

import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.ndimage import binary_dilation
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import tables
from benchmarks.parallel import on_all_cores
from examples.catch import POLICY, Catch, Stripes, WideCatch, demonstrate, ppo
from interference_monitor import Transitions
from interference_monitor.learning import CosineGate
from interference_monitor.studies import mean
from interference_sb3 import (
    DQN,
    AuxiliaryLossCallback,
    DistillationLoss,
    ForgettingCallback,
    ImitationLoss,
    InterferenceCallback,
    copy_layers,
    grad_cam,
    pretrain,
)

SEEDS = range(5)
STEPS = 32_768
LONG_STEPS = 65_536
TARGET = 0.8
EPISODES = 200
GATES = {
    "always on": {"gate": "always"},
    "the paper's": {"threshold": 0.0, "smoothing": 0.0},
    "averaged": {"threshold": 0.0},
    "averaged, with a threshold": {"gate": "unweighted"},
    "weighted, averaged": {"gate": "weighted", "threshold": 0.0},
}


def copying(_workloads: list[str], scale: float) -> None:
    columns = "Mean return", "Interference on the source", "Source return before", "and after"
    tables.header("Layers copied", "Source", "Layers", *columns)
    with tempfile.TemporaryDirectory() as folder:
        _train_sources([WideCatch, Stripes], folder, scale)
        cases = [(task, n, folder) for task in (WideCatch, Stripes) for n in range(5)]
        for (task, layers, _), columns in _over_seeds(_copy, cases, scale):
            tables.row(task.__name__, layers, *(f"{mean(c):.2g}" for c in columns))


def cosine_gates(_workloads: list[str], scale: float) -> None:
    tables.header("Toy problem: θ after 600 steps; the optimum is 10", "Gate", "θ")
    for mode in ("always", "unweighted", "weighted"):
        theta = torch.tensor(-20.0, requires_grad=True)
        gate, optimizer = CosineGate([theta], mode), torch.optim.SGD([theta], 0.01)
        for _ in range(600):
            optimizer.zero_grad()
            gate.backward((theta - 10) ** 2, theta**2)
            optimizer.step()
        tables.row(mode, f"{theta.item():.3f}")
    tables.header("Auxiliary losses", "Advice", "Gate", "Mean return", "Cosine", "Open share")
    with tempfile.TemporaryDirectory() as folder:
        _train_sources([Catch], folder, scale)
        kinds = [f"{q} {kind}" for kind in ("teacher", "demonstrations") for q in ("good", "bad")]
        cases = [("none", "", folder), *((kind, gate, folder) for kind in kinds for gate in GATES)]
        for (advice, gate, _), columns in _over_seeds(_advise, cases, scale):
            tables.row(advice, gate, *(f"{mean(c):.2f}" for c in columns))


def pretraining(_workloads: list[str], scale: float) -> None:
    columns = "Return before RL", f"Thousand steps to {TARGET}", "Runs that got there"
    tables.header("Pre-training", "Algorithm", "Labelled steps", "Variant", *columns)
    cases = [("PPO", labels, "") for labels in (0, 500, 2_000, 5_000)]
    cases += [(algorithm, labels, "") for algorithm in ("A2C", "DQN") for labels in (0, 5_000)]
    cases += [("DQN", 5_000, "q_scale=1")]
    for case, (before, steps, reached) in _over_seeds(_pretrain, cases, scale):
        reached = f"{sum(reached)} of {len(reached)}"
        tables.row(*case, f"{mean(before):.2f}", f"{mean(steps):.1f}", reached)


def heat(_workloads: list[str], scale: float) -> None:
    title = "Grad-CAM: share of the heat over share of the area"
    tables.header(title, "Network", "Form", "Ball and paddle", "Clutter", "Blank maps")
    for (network,), columns in _over_seeds(_heat, [("new",), ("pre-trained",), ("PPO",)], scale):
        for form, part in (("standard", columns[:3]), ("positive_weights", columns[3:])):
            tables.row(network, form, *(f"{mean(c):.2f}" for c in part))


def _over_seeds(
    function: Callable[..., tuple[float, ...]], cases: Sequence[tuple[Any, ...]], scale: float
) -> Iterator[tuple[tuple[Any, ...], list[tuple[float, ...]]]]:
    calls = [functools.partial(function, *case, seed, scale) for case in cases for seed in SEEDS]
    results = on_all_cores(_call, calls)
    for case in cases:
        yield case, list(zip(*(next(results) for _ in SEEDS), strict=True))


def _call(function: Callable[[], Any]) -> Any:
    return function()


def _train_sources(tasks: list[type], folder: str, scale: float) -> None:
    calls = [functools.partial(_source, t, folder, seed, scale) for t in tasks for seed in SEEDS]
    list(on_all_cores(_call, calls))


def _source(task: type, folder: str, seed: int, scale: float) -> None:
    model = ppo(task, 50 + seed).learn(scale * (LONG_STEPS if task is Catch else STEPS))
    model.save(Path(folder, f"{task.__name__}{seed}.zip"))


def _curve(model: Any, steps: float, *callbacks: Any, stops: bool = False) -> np.ndarray:
    """The greedy return after each 1,024 steps, if it `stops` only until it is at the target."""
    envs = make_vec_env(Catch, EPISODES)
    greedy = ForgettingCallback(envs, eval_freq=1_024, n_eval_episodes=EPISODES)

    def goes_on(*_: Any) -> bool:
        is_due = stops and model.num_timesteps % 1_024 == 16
        return not (is_due and _is_at_target(greedy.history.evaluations["return"][1:]))

    stop = ConvertCallback(goes_on)
    model.learn(steps, callback=[greedy, stop, *callbacks])
    return greedy.history.evaluations["return"][1:]


def _is_at_target(returns: np.ndarray) -> bool:
    """Over four evaluations, so that a pre-trained policy must survive the start of RL."""
    return len(returns) >= 4 and returns[-4:].mean() >= TARGET


def _play(model: Any, task: type, episodes: int = EPISODES) -> Transitions:
    envs, steps = make_vec_env(task, episodes, seed=0), []
    observations, done = envs.reset(), np.zeros(1)
    while not done.any():  # All episodes have the same length.
        actions, _ = model.predict(observations, deterministic=True)
        following, rewards, done, _ = envs.step(actions)
        steps.append(Transitions(observations, actions, rewards, following, done))
        observations = following
    return Transitions.concatenate(steps)


def _return(model: Any, task: type) -> float:
    return float(_play(model, task).rewards.sum() / EPISODES)


def _copy(task: type, layers: int, folder: str, seed: int, scale: float) -> tuple[float, ...]:
    source, model = (
        PPO.load(Path(folder, f"{task.__name__}{seed}.zip"), device="cpu"),
        ppo(seed=seed),
    )
    copy_layers(source, model, layers)
    monitor = InterferenceCallback(
        eval_set=_play(source, task, 12), measure_every=1, companions=False
    )
    before, returns = _return(model, task), _curve(model, scale * STEPS, monitor)
    return returns.mean(), monitor.summary().mean_interference, before, _return(model, task)


def _advise(advice: str, gate: str, folder: str, seed: int, scale: float) -> tuple[float, ...]:
    if advice == "none":
        return (_curve(ppo(seed=seed), scale * STEPS).mean(),)
    is_good = advice.startswith("good")
    if advice.endswith("teacher"):
        teacher = PPO.load(Path(folder, f"Catch{seed}.zip"), device="cpu")
        for parameter in () if is_good else teacher.policy.action_net.parameters():
            parameter.data = parameter.data.flip(0)  # It takes left for right.
        loss = DistillationLoss(teacher)
    else:
        loss = ImitationLoss(demonstrate(5_000, is_good=is_good, seed=50 + seed))
    callback = AuxiliaryLossCallback(loss, **GATES[gate])
    returns = _curve(ppo(seed=seed), scale * STEPS, callback)
    return returns.mean(), callback.history["cosine"].mean(), callback.history["open_share"].mean()


def _agent(algorithm: str, seed: int) -> Any:
    if algorithm == "PPO":
        return ppo(seed=seed)
    envs = make_vec_env(Catch, 16)
    shared = {"gamma": 0.95, "policy_kwargs": dict(POLICY), "device": "cpu", "seed": seed}
    if algorithm == "A2C":
        return A2C("CnnPolicy", envs, 2e-3, ent_coef=0.01, **shared)
    settings = {"train_freq": 1, "gradient_steps": 2, "target_update_interval": 500}
    return DQN("CnnPolicy", envs, 1e-3, 50_000, 1_000, 64, **settings, **shared)


def _pretrain(
    algorithm: str, labels: int, variant: str, seed: int, scale: float
) -> tuple[float, ...]:
    """A run that never gets to the target counts with its whole length."""
    model, demonstrations = _agent(algorithm, seed), demonstrate(labels, seed=50 + seed)
    if labels:  # The actions alone, as in the paper.
        pretrain(model, demonstrations, q_scale=1 if variant else 0.2, progress=False)
    before = _return(model, Catch)
    returns = _curve(model, scale * 2 * LONG_STEPS, stops=True)
    return before, len(returns) * 1.024, _is_at_target(returns)


def _heat(network: str, seed: int, scale: float) -> tuple[float, ...]:
    """An object's area is its pixel and the eight around it."""
    model = ppo(seed=seed)
    if network == "pre-trained":
        pretrain(model, demonstrate(5_000, seed=50 + seed), progress=False)
    if network == "PPO":
        model.learn(scale * LONG_STEPS)
    images, _ = demonstrate(1_000, noise=1, seed=200)
    objects, clutter = (binary_dilation(images[:, 0] == v, np.ones((1, 3, 3))) for v in (255, 96))
    figures = []
    for form in ("standard", "positive_weights"):
        maps = grad_cam(model, images, form=form)
        lit = maps.any(axis=(1, 2))
        shares = maps[lit] / maps[lit].sum(axis=(1, 2), keepdims=True)
        areas = objects[lit], (clutter & ~objects)[lit]
        figures += [shares[area].sum() / lit.sum() / area.mean() for area in areas]
        figures.append(1 - lit.mean())
    return tuple(figures)
