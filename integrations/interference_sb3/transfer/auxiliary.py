"""The callback that adds a cosine-gated loss to every gradient step."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from torch import nn

from interference_monitor import Point, StepHooks, check_name, described, whole_number, write_points
from interference_monitor.learning import CosineGate, GateMode
from interference_monitor.transfer import evaluating, keeps_statistics
from interference_sb3 import internals
from interference_sb3.transfer.actors import PolicyActor, actor_of

_CURVES = {
    "cosine": described(
        "The mean cosine between the auxiliary gradient and the main one.",
        "negative. The two losses then pull against each other.",
        "0, where they are unrelated, and the gate's `threshold`.",
    ),
    "open_share": described(
        "The share of gradient steps in which the gate let the auxiliary gradient through.",
        "0 from the start. The auxiliary loss then costs time and does nothing.",
        "`cosine`.",
    ),
    "loss": described("The mean auxiliary loss.", "rising while the gate is open.", "its start."),
}
_COLUMNS = ("timestep", *_CURVES)


class AuxiliaryBatch:
    """What a loss gets at each step. A field costs time only if it is read."""

    def __init__(self, model: Any, actor: PolicyActor) -> None:
        self.model, self.actor = model, actor

    @property
    def size(self) -> int:
        return int(getattr(self.model, "batch_size", self.model.n_envs * self.model.n_steps))

    @cached_property
    def data(self) -> Any:
        """A fresh minibatch from the model's buffer, as SB3 samples it."""
        model = self.model
        if hasattr(model, "rollout_buffer"):
            return next(model.rollout_buffer.get(self.size))
        buffer = model.replay_buffer  # The class's `sample`: a steady model lends it another one.
        return type(buffer).sample(buffer, self.size, env=model.get_vec_normalize_env())

    @property
    def observations(self) -> Any:
        return self.data.observations

    @property
    def features(self) -> torch.Tensor:
        """The last hidden layer of the Q-network or the actor, on `observations`."""
        return self._forward[0]

    @property
    def outputs(self) -> torch.Tensor:
        """Its Q-values, logits or mean actions."""
        return self._forward[1]

    @cached_property
    def _forward(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.actor.features_and_outputs(self.observations)


class AuxiliaryLossCallback(BaseCallback):
    """Adds the gradient of `loss` to each step of the Q-network or the actor, if the two agree.

    :param loss: takes an `AuxiliaryBatch` and gives a scalar. If it is a module, its own
        parameters are trained too, at every step, by Adam at the model's learning rate.
    :param gate: "unweighted", "weighted" or "always". See `CosineGate`, also for `threshold`
        and `smoothing`. The cosine of one RL step is mostly noise, so here it is averaged,
        and must be clearly above 0. The paper has 0 for both.
    :param weight: multiplies the loss's gradient, after clipping to the model's `max_grad_norm`.
    :param window: timesteps for each point of the curves.
    :param name: the prefix of the tags.
    """

    def __init__(
        self,
        loss: Callable[[AuxiliaryBatch], torch.Tensor],
        *,
        gate: GateMode = "unweighted",
        weight: float = 1.0,
        threshold: float = 0.02,
        smoothing: float = 0.99,
        window: int = 1_000,
        name: str = "auxiliary",
    ) -> None:
        super().__init__()
        if not callable(loss):
            raise TypeError(f"`loss` must be callable, but is a {type(loss).__name__}.")
        check_name(name)
        self._gate = CosineGate([], gate, threshold=threshold, smoothing=smoothing, weight=weight)
        self._loss, self._name = loss, name
        self._window = whole_number("window", window, 1)
        self._own_optimizer: torch.optim.Optimizer | None = None
        self._hook: Any = None
        self._steps: list[tuple[float | None, bool, float]] = []
        self._rows: list[tuple[float, ...]] = []

    @property
    def history(self) -> dict[str, np.ndarray]:
        """A row per window: `timestep`, and the means `cosine`, `open_share` and `loss`."""
        return {name: np.array([row[i] for row in self._rows]) for i, name in enumerate(_COLUMNS)}

    def _on_training_start(self) -> None:
        model: Any = self.model
        if self.parent is not None:
            raise ValueError(f"Pass {type(self).__name__} to `learn` itself, not to a callback.")
        if hasattr(model, "cg_max_steps"):
            raise ValueError("TRPO's policy takes no gradient steps to add a loss to. Use PPO.")
        self._actor = actor_of(model)
        if hasattr(self._loss, "start"):
            self._loss.start(self._actor)
        self._gate.max_norm = getattr(model, "max_grad_norm", None) or math.inf
        self._call, self._written = internals.LearnCall(model), model.num_timesteps
        self._peers = list(_peers_in(self.locals.get("callback"))) or [self]
        if [peer._name for peer in self._peers].count(self._name) > 1:
            raise ValueError(f"Two auxiliary losses are called {self._name!r}. Give each a `name`.")
        acting_layers = self._actor.branches(self._actor.last_seen)[self._actor.output_kind]
        self._staged = {parameter for layer in acting_layers for parameter in layer.parameters}
        self._norms = list(filter(keeps_statistics, model.policy.modules()))
        self._trained = set(model.policy.parameters())
        self._is_checked = False
        if isinstance(self._loss, nn.Module):
            own = [p for p in self._loss.to(model.device).parameters() if p not in self._trained]
            self._trained.update(own)
            if own and self._own_optimizer is None:
                self._own_optimizer = torch.optim.Adam(own, fused=True)
        self._attach()

    def _on_step(self) -> bool:
        # One step late, when the updates of the window's last timestep are done.
        done = self.num_timesteps - self.model.n_envs
        if done // self._window > self._written // self._window:
            self._write(done)
        return True

    def _on_rollout_end(self) -> None:
        if self._actor.optimizer is not self._optimizer:
            self._attach()

    def _on_training_end(self) -> None:
        self._detach()
        self._write(self.model.num_timesteps)
        self._peers = []
        internals.let_go_of_model(self)

    def _attach(self) -> None:
        self._detach()
        self._optimizer = self._actor.optimizer
        self._gate.shared = [p for group in self._optimizer.param_groups for p in group["params"]]
        if self is not self._peers[0]:
            return
        if signals := getattr(self.model, "update_signals", None):
            self._hook = signals.register_gradient_hook(self._add_gradients)
        else:
            self._hook = StepHooks(self._optimizer, before=self._add_gradients)

    def _detach(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _add_gradients(self) -> None:
        """For all of a run's losses at once, or each would count the earlier ones as main."""
        if self._call.is_current:
            for apply in [peer._judge() for peer in self._peers]:
                apply()

    def _judge(self) -> Callable[[], None]:
        with ExitStack() as modes:  # Batch norm's statistics would get past a closed gate.
            for norm in self._norms:
                modes.enter_context(evaluating(norm))
            loss = self._loss(AuxiliaryBatch(self.model, self._actor))
        if not self._is_checked:
            self._check(loss)
        apply = self._gate.judge(loss, self._staged)
        self._steps.append((self._gate.cosine, self._gate.factor > 0, loss.item()))
        if own := self._own_optimizer:
            own.param_groups[0]["lr"] = self._optimizer.param_groups[0]["lr"]
            own.step()
            own.zero_grad()
        return apply

    def _check(self, loss: Any) -> None:
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise ValueError(
                "The auxiliary loss must be one number in a tensor with gradients, but is "
                f"{str(loss)[:200]}. Compute it from `batch.features` or `batch.outputs`."
            )
        self._is_checked = True
        if not self._trained.issuperset(_leaves(loss)):
            warnings.warn(
                "The auxiliary loss has weights that this callback does not train. To have its "
                "head trained, make the loss an `nn.Module` that holds it.",
                stacklevel=1,
            )

    def _write(self, timestep: int) -> None:
        self._written = timestep
        if not self._steps:
            return
        cosines, opened, losses = zip(*self._steps, strict=True)
        known = [cosine for cosine in cosines if cosine is not None]
        row = (
            timestep,
            fmean(known) if known else math.nan,
            fmean(opened),
            sum(losses) / len(losses),
        )
        self._rows.append(row)
        self._steps.clear()
        _, writer = internals.log_destination(self.model)
        if writer is not None:
            tags = (f"{self._name}/{column}" for column in _CURVES)
            with suppress(OSError):  # A full disk costs the curves. `history` is complete.
                write_points(writer, timestep, map(Point, tags, row[1:], _CURVES.values()))


def _peers_in(callback: Any) -> Iterator[AuxiliaryLossCallback]:
    if isinstance(callback, AuxiliaryLossCallback):
        yield callback
    elif isinstance(callback, CallbackList):
        for inner in callback.callbacks:
            yield from _peers_in(inner)


def _leaves(loss: torch.Tensor) -> list[torch.Tensor]:
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]
