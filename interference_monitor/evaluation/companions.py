"""Signals that tell what interference alone does not, taken on the probe."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from interference_monitor.evaluation.blocks import layer_of
from interference_monitor.evaluation.replica import Replica
from interference_monitor.evaluation.snapshots import Snapshots
from interference_monitor.evaluation.tracing import ACTIVATIONS, Structure
from interference_monitor.interception import Function, Intercept
from interference_monitor.sampling.probe import Probe
from interference_monitor.sampling.schedule import Update
from interference_monitor.td import Batch, Learner, join_outputs
from interference_monitor.transitions import Transitions

# Parts of the probe, with weights that add up to 1 over all parts.
type Batches = Sequence[tuple[Batch, torch.Tensor]]

DORMANT_BELOW = 0.025
SRANK_SHARE = 0.99
RARE_SHARE = 0.01


def dormant_share(activity: torch.Tensor) -> float:
    """The share of a layer's units whose mean |activation| is at most 2.5% of the layer's.

    >>> dormant_share(torch.tensor([0.0, 0.01, 2.0, 2.0]))
    0.5
    """
    if not activity.isfinite().all():
        return math.nan
    return int((activity <= DORMANT_BELOW * activity.mean()).sum()) / len(activity)


def ranks(gram: torch.Tensor) -> tuple[float, float]:
    """srank and effective rank of the features F, given FᵀF or FFᵀ.

    srank is the fewest singular values that hold 99% of their sum. The effective rank is the
    exponential of their entropy.

    >>> [round(rank, 6) for rank in ranks(torch.diag(torch.tensor([1.0, 1.0, 0.0])))]
    [2.0, 2.0]
    """
    if not gram.isfinite().all():
        return math.nan, math.nan
    values = torch.linalg.eigvalsh(gram.cpu().double()).flip(0).clamp(min=0).sqrt()
    if not values[0]:
        return 0.0, 0.0
    shares = values / values.sum()
    srank = float((shares.cumsum(0) < SRANK_SHARE).sum()) + 1
    return srank, float(torch.special.entr(shares).sum().exp())


def error_split(errors: torch.Tensor, one_in: np.ndarray, probe: Probe) -> dict[str, float]:
    """The mean squared TD error of terminal transitions and of the others, if there are any."""
    squares = np.average(errors.square().mean(dim=2).numpy(), axis=0, weights=one_in)
    weights, terminal = probe.weights, probe.transitions.terminated
    return {
        f"squared_td_error/{kind}": float(np.average(squares[chosen], weights=weights[chosen]))
        for kind, chosen in (("terminal", terminal), ("other", ~terminal))
        if chosen.any()
    }


def error_sizes(errors: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    """The median size of weighted TD errors, and the root mean square of the largest 1%.

    >>> error_sizes(np.array([1.0, -30.0, 2.0]), np.array([0.9, 0.01, 0.09]))
    {'td_error/median': 1.0, 'td_error/rare': 30.0}
    """
    if not np.isfinite(errors).all():
        return {}
    order = np.argsort(-np.abs(errors))
    sizes, shares = np.abs(errors)[order], np.cumsum(weights[order]) / weights.sum()
    among_rare = np.diff(shares.clip(max=RARE_SHARE), prepend=0) / RARE_SHARE
    return {
        "td_error/median": float(sizes[np.searchsorted(shares, 0.5)]),
        "td_error/rare": math.sqrt(among_rare @ np.square(sizes)),
    }


class Companions:
    """Loads saved weights into the private copy, and looks inside it."""

    def __init__(
        self, learner: Learner, replica: Replica, snapshots: Snapshots, structure: Structure
    ) -> None:
        self._learner, self._replica, self._snapshots = learner, replica, snapshots
        self._trained = [
            number
            for number in structure.used
            if isinstance(replica.tensors[number], torch.nn.Parameter)
        ]
        # An activation is named for the layer that makes its units, not for a norm after it.
        self._layers = {
            id(replica.tensors[number]): layer_of(replica.names[number])
            for number in self._trained
            if replica.tensors[number].ndim > 1
        }
        self._heads = {id(replica.tensors[number]) for number in structure.heads}

    def value_bounds(self, past: Transitions, update: Update, target: Any) -> dict[str, float]:
        """The range of values that rewards and γ allow."""
        extremes = np.array([past.rewards.min(), past.rewards.max()], dtype=np.float64)
        if update.normaliser:
            pair = past[np.zeros(2, dtype=int)].replace(rewards=extremes, steps=None)
            extremes = update.normaliser(pair).rewards
        rewards = np.append(extremes, self._learner.trained_rewards())
        if update.gamma >= 1 or not rewards.any():
            return {}
        extremes = np.array([rewards.min(), rewards.max()])
        low, high = (extremes + np.array(self._learner.reward_bonus(target))) / (1 - update.gamma)
        return {"q_low": min(0.0, float(low)), "q_high": max(0.0, float(high))}

    def network_signals(self, place: int, batches: Batches) -> dict[str, float]:
        """Sizes, dormancy and rank after one of the saved updates."""
        signals = {}
        self._replica.state.copy_(self._snapshots.after.bytes[place])
        seen = _Activity(self._layers, self._heads)
        for batch, weights in batches:
            with seen.weighing(weights):
                self._learner.forward(self._replica.module, batch)
        if seen.input_squares is not None:
            signals["input_size"] = float(seen.input_squares.max().sqrt())
        squares = sum(float(weights @ batch.returns.square()) for batch, weights in batches)
        signals["reward_size"] = math.sqrt(squares)
        for layer, activity in seen.activity.items():
            signals[f"dormant/{layer}"] = dormant_share(activity)
        if seen.features:
            by_head = [ranks(gram_of(torch.cat(parts))) for parts in seen.features.values()]
            signals["srank"], signals["effective_rank"] = np.mean(by_head, axis=0)
        return signals

    def alignment(self, place: int, target: Any, batches: Batches) -> tuple[float, float]:
        """The gradient of the mean squared TD error times one update's step, and their cosine."""
        replica, learner = self._replica, self._learner
        replica.state.copy_(self._snapshots.start_of(place))
        weights = [replica.tensors[number] for number in self._trained]
        try:
            for tensor in weights:
                tensor.requires_grad_(True)
            for batch, shares in batches:
                frozen = learner.freeze(target, batch)
                with torch.enable_grad():
                    joined = join_outputs(learner.forward(replica.module, batch))
                    errors = learner.errors(learner.values(joined[None], batch), frozen)
                    (errors[0].square().mean(dim=1) @ shares).backward()
            gradients = [tensor.grad for tensor in weights if tensor.grad is not None]
        finally:
            for tensor in weights:
                tensor.requires_grad_(False).grad = None
        if len(gradients) < len(weights):  # SB3's critics cut a shared extractor off.
            return math.nan, math.nan
        after = self._snapshots.after.tensors
        steps = [after[number][place] - replica.tensors[number] for number in self._trained]
        gradient, step = (torch.cat([t.flatten() for t in part]) for part in (gradients, steps))
        return float(gradient @ step), float(gradient @ step / gradient.norm() / step.norm())


class _Activity:
    """Adds up each layer's mean |activation|, and keeps the weighted inputs of the heads."""

    def __init__(self, layers: dict[int, str], heads: set[int]) -> None:
        self._layers, self._heads = layers, heads
        self.activity: dict[str, torch.Tensor] = {}
        self.features: dict[int, list[torch.Tensor]] = {}
        self.input_squares: torch.Tensor | None = None

    def weighing(self, weights: torch.Tensor) -> Intercept:
        self._weights, self._layer, self._is_first = weights, "", True
        return Intercept(self._note)

    def _note(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        weights = self._weights
        if func is torch.lstm and self._is_first:  # Its steps are not in the order of `weights`.
            squares = weights.sum() * args[0].flatten(end_dim=-2).square().mean(dim=0)
            self.input_squares = squares + (0 if self.input_squares is None else self.input_squares)
            self._is_first = False
        elif len(args) > 1 and id(args[1]) in self._layers:
            self._layer = self._layers[id(args[1])]
            is_dense = func is functional.linear and args[0].ndim == 2
            if is_dense and self._is_first:
                squares = weights @ args[0][: len(weights)].square()
                self.input_squares = squares + (
                    0 if self.input_squares is None else self.input_squares
                )
            self._is_first = False
            if is_dense and id(args[1]) in self._heads:
                features = args[0][: len(weights)] * weights.sqrt()[:, None]
                self.features.setdefault(id(args[1]), []).append(features)
        elif func in ACTIVATIONS and self._layer and result.ndim in (2, 4):
            by_unit = result[: len(weights)].abs()
            activity = weights @ (by_unit.mean(dim=(2, 3)) if result.ndim == 4 else by_unit)
            self.activity[self._layer] = self.activity.get(self._layer, 0) + activity
            self._layer = ""
        return result


def gram_of(features: torch.Tensor) -> torch.Tensor:
    """The smaller of the two, in float64."""
    features = features.cpu().double()
    return features.T @ features if len(features) > features.shape[1] else features @ features.T
