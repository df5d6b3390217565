"""Layer copying between SB3 models of any two algorithms."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from interference_monitor.transfer import Copied, Route, copy_along
from interference_sb3.transfer.actors import ModelOrPath, PolicyActor, actor_of


def copy_layers(
    source: ModelOrPath,
    target: BaseAlgorithm,
    layers: int | str | Sequence[str] | None = None,
    *,
    freeze: bool = False,
) -> Copied:
    """Copy weights into `target` and its target networks. A misfit changes nothing, and raises.

    :param source: a model, or a file from its `save`.
    :param layers: the first n that have weights, or names from the target's policy. By default
        all up to the first that does not fit.
    :param freeze: keep the copied layers as they are from now on. `save` does not store this.
    """
    if not isinstance(target, BaseAlgorithm):
        raise TypeError(
            "`target` must be a model. Load a checkpoint first, and save it afterwards."
        )
    giver, taker = actor_of(source), actor_of(target)
    seen_by_giver, seen_by_taker = _real_observations(giver, taker)
    given, taken = giver.branches(seen_by_giver), taker.branches(seen_by_taker)
    # A value branch takes the source's acting layers if there is no other. A critic of
    # continuous actions cannot, for it has actions among its inputs.
    routes = [
        Route(given.get(kind, given[giver.output_kind]), branch, same_output=kind in given)
        if kind in (*given, "value", taker.output_kind)
        else Route(None, branch)
        for kind, branch in taken.items()
    ]
    report = copy_along(routes, layers, freeze=freeze)
    copied = [layer for route in routes for layer in route.target if layer.name in report.copied]
    for part in taker.policy.modules():
        if optimizer := getattr(part, "optimizer", None):
            for parameter in (parameter for layer in copied for parameter in layer.parameters):
                optimizer.state.pop(parameter, None)  # Old moments would undo the copy.
    if copied:
        taker.sync_targets()
        if taker.has_new_normaliser and giver.normaliser and _shapes(giver) == _shapes(taker):
            taker.normaliser.obs_rms = copy.deepcopy(giver.normaliser.obs_rms)  # type: ignore[union-attr]
            report.copied["VecNormalize"] = "the source's statistics of observations"
        for difference in _differences(giver, taker, [layer.name for layer in copied]):
            message = f"The copied layers will compute something else: {difference}"
            warnings.warn(message, stacklevel=2)
    return report


def _real_observations(giver: PolicyActor, taker: PolicyActor) -> tuple[Any, Any]:
    """Some for each of the two, or for neither: their layers must be counted in the same way."""
    seen = [actor.last_seen for actor in (giver, taker) if actor.last_seen is not None]
    if len(seen) == 2:
        return seen[0], seen[1]
    if seen and giver.policy.observation_space == taker.policy.observation_space:
        return seen[0], seen[0]
    return None, None


def _shapes(actor: PolicyActor) -> dict[object, tuple[int, ...]]:
    return {key: part.mean.shape for key, part in actor.statistics.items()}


def _differences(giver: PolicyActor, taker: PolicyActor, copied: list[str]) -> Iterator[str]:
    theirs, ours = giver.policy, taker.policy
    has_dense = ours.net_arch and any("features_extractor" not in name for name in copied)
    for option in ("activation_fn", "normalize_images") if has_dense else ("normalize_images",):
        old, new = (getattr(policy, option, None) for policy in (theirs, ours))
        if old != new and None not in (old, new):
            yield (
                f"they learned with {getattr(old, '__name__', old)}, and the target has "
                f"{getattr(new, '__name__', new)}. Set `{option}` in its `policy_kwargs`."
            )
    if giver.is_raw is False and taker.is_raw:
        yield "they learned behind a VecNormalize. Give the target the same one."
    elif giver.is_raw and taker.normaliser:
        yield "they learned on raw observations, and the target has a VecNormalize."
    elif giver.normaliser is None and taker.has_new_normaliser:
        yield "the target's VecNormalize is new. Give it the one that the source had."
    elif giver.normaliser and taker.normaliser:
        pairs = zip(giver.statistics.values(), taker.statistics.values(), strict=False)
        if not all(np.array_equal(old.var, new.var) for old, new in pairs):
            yield "the statistics of the two VecNormalize wrappers differ."
