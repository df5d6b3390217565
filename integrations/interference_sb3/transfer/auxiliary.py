"""The callback that adds a gated loss to every gradient step."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Literal, get_args

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from torch import nn

from interference_monitor import StepHooks, check_name, whole_number
from interference_monitor.learning import CosineGate, GateMode
from interference_monitor.transfer import evaluating, keeps_statistics
from interference_sb3 import internals
from interference_sb3.environments import as_vector_env
from interference_sb3.transfer.actors import actor_of
from interference_sb3.transfer.batch import AuxiliaryBatch, Minibatches
from interference_sb3.transfer.by_hand import HandAdvice, HandLoss
from interference_sb3.transfer.curves import Curves
from interference_sb3.transfer.losses import DistillationLoss, ImitationLoss
from interference_sb3.transfer.trial import Trial

_ADVICE = (DistillationLoss, ImitationLoss)
_GATES = ("returns", *get_args(GateMode.__value__))
ADVICE_LENGTH = 3.0
"""Of an adviser's gradient in an off-policy model, as a multiple of the main gradient's. That one
grows with the rewards, so no fixed weight would suit every task."""


class AuxiliaryLossCallback(BaseCallback):
    """Adds the gradient of `loss` to each step of the Q-network or the actor, if a gate lets it.

    :param loss: takes an `AuxiliaryBatch` and gives a scalar. If it is a module, its own
        parameters are trained too, at every step, by Adam at the model's learning rate.
    :param gate: "returns" lets the adviser play a few episodes first, and is open while the model
        earns less. It is the default for `DistillationLoss` and `ImitationLoss`. For other losses
        that is "unweighted". See `CosineGate` for it, for "weighted" and for "always".
    :param threshold: of the cosine gates, 0.02 by default. Giving it chooses "unweighted".
    :param smoothing: likewise, 0.99 by default. The cosine of one RL step is mostly noise, so here
        it is averaged, and must be clearly above 0. The paper has 0 for both.
    :param trial_env: where the adviser plays. By default it is the model's own environment.
    :param weight: multiplies the loss's gradient, after clipping to the model's `max_grad_norm`.
        By default it is 1, but an adviser's gradient in an off-policy model gets three times the
        length of the main one.
    :param window: timesteps for each point of the curves.
    :param name: the prefix of the tags.
    """

    def __init__(
        self,
        loss: Callable[[AuxiliaryBatch], torch.Tensor],
        *,
        gate: GateMode | Literal["returns"] | None = None,
        weight: float | None = None,
        threshold: float | None = None,
        smoothing: float | None = None,
        trial_env: Any = None,
        window: int = 1_000,
        name: str = "auxiliary",
    ) -> None:
        super().__init__()
        if not callable(loss):
            raise TypeError(f"`loss` must be callable, but is a {type(loss).__name__}.")
        check_name(name)
        gate = _chosen_gate(gate, loss, (threshold, smoothing) != (None, None), trial_env)
        self._gate = CosineGate(
            [],
            "always" if gate == "returns" else gate,
            threshold=0.02 if threshold is None else threshold,
            smoothing=0.99 if smoothing is None else smoothing,
            weight=1.0 if weight is None else weight,
        )
        self._goes_by_returns = gate == "returns"
        self._chooses_weight = weight is None and isinstance(loss, _ADVICE)
        self._curves = Curves(name, self._goes_by_returns)
        self._trial_env = None if trial_env is None else as_vector_env(trial_env)
        self._trial: Trial | None = None
        self._loss, self._name, self._weight = loss, name, self._gate.weight
        self._window = whole_number("window", window, 1)
        self._own_optimizer: torch.optim.Optimizer | None = None
        self._hook: Any = None

    @property
    def history(self) -> dict[str, np.ndarray]:
        """A row per window: `timestep`, and the means `cosine`, `open_share` and `loss`.

        The gate "returns" adds `strength`, `adviser_return` and `student_return`. While it is
        shut the loss is not computed, so `cosine` and `loss` are NaN.
        """
        return self._curves.columns()

    @property
    def trial_steps(self) -> int:
        """The steps that the adviser played. They are not among the model's timesteps."""
        return self._trial.steps if self._trial else 0

    def verdict(self) -> str:
        """In a few sentences, what the gate "returns" made of the adviser."""
        if self._trial is None:
            raise ValueError('Only the gate "returns" has a verdict, once `learn` has begun.')
        return str(self._trial)

    def _init_callback(self) -> None:
        # The trial resets the environment, so it must come before any callback's training start.
        model: Any = self.model
        if self.parent is not None:
            raise ValueError(f"Pass {type(self).__name__} to `learn` itself, not to a callback.")
        if hasattr(model, "cg_max_steps"):
            raise ValueError("TRPO's policy takes no gradient steps to add a loss to. Use PPO.")
        self._actor = actor_of(model)
        if hasattr(self._loss, "start"):
            self._loss.start(self._actor)
        if self._trial and self._trial.holds_for(model):
            if not model.num_timesteps:
                self._trial.drop_running_episodes()
        elif self._goes_by_returns:
            adviser = self._loss.adviser(self._actor)  # type: ignore[attr-defined]
            if self._trial_env and model.seed is not None:
                self._trial_env.seed(model.seed)
            self._trial = Trial(adviser, model, self._trial_env or model.get_env())

    def _on_training_start(self) -> None:
        model: Any = self.model
        self._gate.max_norm = getattr(model, "max_grad_norm", None) or math.inf
        if self._chooses_weight:
            self._gate.is_relative = not hasattr(model, "rollout_buffer")
            self._weight = ADVICE_LENGTH if self._gate.is_relative else 1.0
        self._minibatches, self._by_hand = Minibatches(model), HandAdvice(model.policy)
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
        if self._trial:
            wrapper = self.model.get_vec_normalize_env()
            rewards = wrapper.get_original_reward() if wrapper else self.locals["rewards"]
            left = internals.planned_end(self.model) - self.num_timesteps
            self._trial.observe(rewards, self.locals["dones"], left)
        # One step late, when the updates of the window's last timestep are done.
        done = self.num_timesteps - self.model.n_envs
        if done // self._window > self._written // self._window:
            self._write(done)
        return True

    def _on_rollout_end(self) -> None:
        self._minibatches = Minibatches(self.model)
        if self._actor.optimizer is not self._optimizer:
            self._attach()

    def _on_training_end(self) -> None:
        self._detach()
        self._write(self.model.num_timesteps)
        self._peers, self._minibatches = [], Minibatches(self.model)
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
        figures = self._trial.figures() if self._trial else {}
        strength = figures.get("strength", 1.0)
        if not strength:
            self._curves.add(open_share=False, **figures)
            return lambda: None
        self._gate.weight = self._weight * strength
        loss = self._evaluate(AuxiliaryBatch(self.model, self._actor, self._minibatches))
        apply = self._gate.judge(loss, self._staged)
        is_open = self._gate.factor > 0
        self._curves.add(cosine=self._gate.cosine, open_share=is_open, loss=loss.item(), **figures)
        if own := self._own_optimizer:
            own.param_groups[0]["lr"] = self._optimizer.param_groups[0]["lr"]
            own.step()
            own.zero_grad()
        return apply

    def _evaluate(self, batch: AuxiliaryBatch) -> torch.Tensor | HandLoss:
        if type(self._loss) in _ADVICE and self._by_hand.applies:  # A subclass may differ.
            return self._by_hand.loss(*self._loss.lesson(batch))  # type: ignore[attr-defined]
        with ExitStack() as modes:  # Batch norm's statistics would get past a closed gate.
            for norm in self._norms:
                modes.enter_context(evaluating(norm))
            loss = self._loss(batch)
        if not self._is_checked:
            self._check(loss)
        return loss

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
        self._curves.end_window(self.model, timestep)


def _chosen_gate(gate: Any, loss: Any, has_cosine_options: bool, trial_env: Any) -> Any:
    has_adviser = isinstance(loss, _ADVICE)
    if gate is None:
        gate = "returns" if has_adviser and not has_cosine_options else "unweighted"
    if gate not in _GATES:
        raise ValueError(f"The gate must be one of {_GATES}, but is {gate!r}.")
    if gate == "returns" and not has_adviser:
        raise ValueError(
            'The gate "returns" needs an adviser that can play, as `DistillationLoss` and '
            '`ImitationLoss` have. For a loss of your own use "unweighted".'
        )
    if gate == "returns" and has_cosine_options:
        raise ValueError('`threshold` and `smoothing` belong to the cosine gates, not "returns".')
    if gate != "returns" and trial_env is not None:
        raise ValueError(f'`trial_env` belongs to the gate "returns", but the gate is {gate!r}.')
    return gate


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
