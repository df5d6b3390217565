"""Layer copying between SB3 models of any two algorithms."""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import obs_as_tensor

from interference_monitor.transfer import Copied, Layer, Route, copy_along, evaluating, layers_of
from interference_sb3 import conventions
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
    given, taken = _branches(giver), _branches(taker)
    main = given[giver.output_kind]
    routes = [
        Route(given.get(kind, main), branch, same_output=kind in given)
        for kind, branch in taken.items()
        if kind in given or not kind.startswith("Q") or kind == taker.output_kind
    ]
    report = copy_along(routes, layers, freeze=freeze)
    if set(taken) <= set(given) and not report.skipped:
        _copy_noise(giver, taker, report)
    for layer in (layer for branch in taken.values() for layer in branch):
        if layer.name not in report.copied:
            report.skipped.setdefault(layer.name, "the source has no such output")
            continue
        for part in taker.policy.modules():  # Old moments would undo the copy.
            for parameter in layer.parameters:
                getattr(getattr(part, "optimizer", None), "state", {}).pop(parameter, None)
    if report.copied:
        taker.sync_targets()
        for difference in _differences(giver, taker, report):
            warnings.warn(
                f"The copied layers will compute something else: {difference}", stacklevel=2
            )
    return report


def _branches(actor: PolicyActor) -> dict[str, list[Layer]]:
    """The layers that lead to each output, the acting one first."""
    inputs = obs_as_tensor(conventions.lowest(actor.policy.observation_space), actor.device)
    with evaluating(actor.policy):
        passes: dict[str, Any] = {
            actor.output_kind: partial(actor.outputs, inputs),
            **actor.critics(inputs),
        }
        return {kind: layers_of(actor.policy, forward) for kind, forward in passes.items()}


def _copy_noise(giver: PolicyActor, taker: PolicyActor, report: Copied) -> None:
    """The spread of continuous actions lies on no route, and goes with a whole copy."""
    given = dict(giver.policy.named_parameters())
    for name, parameter in taker.policy.named_parameters():
        if "log_std" in name and name in given and given[name].shape == parameter.shape:
            with torch.no_grad():
                parameter.copy_(given[name])
            report.copied[name] = name


def _differences(giver: PolicyActor, taker: PolicyActor, report: Copied) -> Iterator[str]:
    ours, theirs = (getattr(actor.policy, "activation_fn", None) for actor in (taker, giver))
    heads = {name for name in report.copied if "features_extractor" not in name}
    if ours is not theirs and heads and ours and theirs and taker.policy.net_arch:
        yield (
            f"they learned with {theirs.__name__}, and the target has {ours.__name__}. "
            "Set `activation_fn` in its `policy_kwargs`."
        )
    if giver.is_raw is False and taker.is_raw:
        yield "they learned behind a VecNormalize. Give the target the same one."
    if giver.is_raw and taker.is_raw is False:
        yield "they learned on raw observations, and the target has a VecNormalize."
