"""The default's error against the truth on all past transitions, and its own error estimate."""

import copy
from statistics import NormalDist, geometric_mean
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks import tables
from benchmarks.parallel import on_all_cores
from benchmarks.workloads import WORKLOADS, Workload
from interference_sb3 import InterferenceCallback

UNIFORM_ROWS = 1_000
MONITOR_SEEDS = 4
Z_90 = NormalDist().inv_cdf(0.95)

CASES = [
    (name, env, steps)
    for name, steps in (("zoo", 50_000), ("paper", 30_000), ("default", 50_000))
    for env in ("CartPole-v1", "Acrobot-v1")
] + [("deep", "Acrobot-v1", 20_000), ("soft", "MountainCar-v0", 40_000)]


class Truth(BaseCallback):
    """Keeps every transition, and the weights around a random share of the updates."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self._share, self._rng = share, np.random.default_rng(0)
        self._steps: list[list[np.ndarray]] = []
        self._updates = 0
        self.saved: dict[int, list[Any]] = {}

    def _on_training_start(self) -> None:
        self.model.policy.optimizer.register_step_pre_hook(self._before)
        self.model.policy.optimizer.register_step_post_hook(self._after)

    def _on_step(self) -> bool:
        loop = self.locals
        following, terminated = loop["new_obs"].copy(), loop["dones"].copy()
        for env in np.flatnonzero(loop["dones"]):
            following[env] = loop["infos"][env]["terminal_observation"]
            terminated[env] = not loop["infos"][env]["TimeLimit.truncated"]
        step = self.model._last_obs, loop["actions"], loop["rewards"], following, terminated
        self._steps.append([np.copy(part) for part in (*step, loop["dones"])])
        return True

    def _on_training_end(self) -> None:
        self._columns = [torch.as_tensor(np.stack(part)) for part in zip(*self._steps, strict=True)]

    def _before(self, *_: object) -> None:
        self._updates += 1
        if self._rng.random() < self._share:
            networks = self.model.q_net_target, self.model.q_net
            self.saved[self._updates] = [len(self._steps), *map(_weights, networks)]

    def _after(self, *_: object) -> None:
        if self._updates in self.saved:
            self.saved[self._updates].append(_weights(self.model.q_net))

    @torch.no_grad()
    def changes(self, update: int) -> np.ndarray:
        """The accuracy change of every transition before `update`."""
        steps, *states = self.saved[update]
        observations, actions, rewards, following, terminated, dones = self._columns
        network, gamma, n_steps = (
            copy.deepcopy(self.model.q_net),
            self.model.gamma,
            self.model.n_steps,
        )
        rows = steps - n_steps + 1

        def q(state: Any, inputs: torch.Tensor) -> torch.Tensor:
            network.load_state_dict(state)
            return network(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2]).double()

        bootstrap = gamma * ~terminated[:steps] * q(states[0], following[:steps]).amax(dim=2)
        targets = (rewards[:steps] + bootstrap)[n_steps - 1 :]
        for delay in reversed(range(n_steps - 1)):
            span = slice(delay, delay + rows)
            targets = rewards[span] + torch.where(dones[span], bootstrap[span], gamma * targets)
        before, after = (
            q(state, observations[:rows]).gather(2, actions[:rows, :, None])[..., 0]
            for state in states[1:]
        )
        return ((targets - after) ** 2 - (targets - before) ** 2).flatten().numpy()


def run(names: list[str], scale: float) -> None:
    cases = [(name, env, round(steps * scale)) for name, env, steps in CASES if name in names]
    tables.header(
        "Precision",
        *(
            "Workload",
            "Task",
            "Error / uniform 1,000's",
            "Median update",
            "Updates covered",
            "Curves covered",
        ),
        *("Measured", "Tail / all updates' tail: iterations", "curve"),
    )
    ratios = []
    for (name, env, _), (ratio, cells) in zip(cases, on_all_cores(_case, cases), strict=True):
        tables.row(name, env, f"{ratio:.2f}", *cells)
        ratios.append(ratio)
    if ratios:
        print(f"\nGeometric mean of the error ratios: {geometric_mean(ratios):.2f}")


def _case(case: tuple[str, str, int]) -> tuple[float, list[str]]:
    name, env, steps = case
    workload = WORKLOADS[name].on(env)
    defaults = [InterferenceCallback(seed=seed, name=f"s{seed}") for seed in range(MONITOR_SEEDS)]
    every_update = InterferenceCallback(measure_every=1, probe_size=512, seed=MONITOR_SEEDS)
    truth = Truth(share=0.25 if name == "default" else 0.04)
    workload.model().learn(steps, callback=[truth, every_update, *defaults])
    ratio, median, covered = _against_truth(truth, defaults)
    share = defaults[0].summary().measured_share
    tails = [
        _spread(
            [
                _mean_tail(c, table, column) / _mean_tail(every_update, table, column)
                for c in defaults
            ]
        )
        for table, column in (("iterations", "interference"), ("windows", "tail"))
    ]
    curves = _curve_coverage(workload, steps // 6)
    return ratio, [f"{median:.2f}", f"{covered:.0%}", f"{curves:.0%}", f"{share:.0%}", *tails]


def _against_truth(truth: Truth, callbacks: list[InterferenceCallback]) -> tuple[float, ...]:
    """The ratios of root-mean-square and of typical errors, and the 90% intervals' coverage."""
    estimates: dict[int, list[tuple[float, float]]] = {}
    for callback in callbacks:
        table = callback.history.updates
        for row in np.flatnonzero(np.isin(table["update"], list(truth.saved))):
            estimate = table["accuracy_change"][row], table["stderr"][row]
            estimates.setdefault(table["update"][row], []).append(estimate)
    ours, uniform, covered = [], [], []
    for update in estimates:
        changes = truth.changes(update)
        # The exact variance of a mean of 1,000 rows drawn without replacement.
        variance = changes.var(ddof=1) * max(1 / UNIFORM_ROWS - 1 / len(changes), 0)
        for value, stderr in estimates[update]:
            ours.append((value - changes.mean()) ** 2)
            uniform.append(variance)
            covered += [abs(value - changes.mean()) <= Z_90 * stderr] if stderr else []
    ratios = [np.sqrt(error / base) for error, base in zip(ours, uniform, strict=True) if base]
    median = np.median(ratios) / NormalDist().inv_cdf(0.75)
    return float(np.sqrt(sum(ours) / sum(uniform))), float(median), float(np.mean(covered))


def _curve_coverage(workload: Workload, steps: int) -> float:
    """Against the curves of every update on every past transition, which needs a shorter run."""
    defaults = [
        InterferenceCallback(seed=seed, name=f"s{seed}", window=1_000)
        for seed in range(MONITOR_SEEDS)
    ]
    exact = InterferenceCallback.paper(reservoir_size=2 * steps, window=1_000)
    workload.model(seed=1).learn(steps, callback=[exact, *defaults])
    true = exact.history.windows
    covered = []
    for windows in (callback.history.windows for callback in defaults):
        shared = np.isin(true["timestep"], windows["timestep"])
        for curve in ("tail", "mean", "block/trunk", "block/head", "squared_td_error", "q"):
            error, stderr = windows[curve] - true[curve][shared], windows[f"stderr/{curve}"]
            covered += list((abs(error) <= Z_90 * stderr)[np.isfinite(stderr)])
    return float(np.mean(covered))


def _mean_tail(callback: InterferenceCallback, table: str, column: str) -> float:
    return float(getattr(callback.history, table)[column].mean())


def _spread(ratios: list[float]) -> str:
    return f"{np.mean(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})"


def _weights(network: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor.clone() for name, tensor in network.state_dict().items()}
