"""Copies the weights of some layers from one network into another, all or nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from interference_monitor.settings import whole_number
from interference_monitor.transfer.layers import Layer, keeps_statistics, layers_of

type Choice = int | str | Sequence[str] | None


class Route(NamedTuple):
    """The layers from the input to one output of the target, and their counterparts."""

    source: list[Layer] | None
    target: list[Layer]
    same_output: bool = True
    """False if the outputs mean different things, as logits and Q-values do."""


@dataclass(repr=False)
class Copied:
    """Both are keyed by the target's layer names."""

    copied: dict[str, str] = field(default_factory=dict)
    """The source's layer."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason."""

    def __repr__(self) -> str:
        lines = [f"copied   {name} from {source}" for name, source in self.copied.items()]
        return "\n".join(lines + [f"skipped  {name}: {why}" for name, why in self.skipped.items()])


def copy_layers(
    source: nn.Module, target: nn.Module, layers: Choice = None, *, freeze: bool = False
) -> Copied:
    """Copy the first `layers` layers, the named ones, or by default all up to the first misfit.

    Layers count in the order in which they were registered.
    """
    if not (isinstance(source, nn.Module) and isinstance(target, nn.Module)):
        raise TypeError("`source` and `target` must be modules. Load a state dict into one first.")
    return copy_along([Route(layers_of(source), layers_of(target))], layers, freeze=freeze)


def copy_along(routes: Sequence[Route], layers: Choice = None, *, freeze: bool = False) -> Copied:
    """`copy_layers` for a network with several outputs. The first route is the main one."""
    pairs: dict[str, tuple[Layer, Layer]] = {}
    report, asked = Copied(), _asked(routes, layers)
    for route in routes:
        reason = "the source has no such output" if route.source is None else None
        for depth, target in enumerate(route.target):
            if reason or asked is None:
                outcome = reason or _if_it_fits(route, depth)
            elif target.name in asked:
                outcome = _as_asked(route, depth, isinstance(layers, Sequence), route is routes[0])
            else:
                outcome = "not asked for"
            if isinstance(outcome, str):
                report.skipped.setdefault(target.name, outcome)
                # Behind a gap a layer would get other inputs than it learned on.
                reason = reason or (None if asked is not None else "an earlier layer was skipped")
            elif pairs.setdefault(target.name, (outcome, target))[0].module is not outcome.module:
                reason = "it learned on other features than the shared layers now give"
    report.copied = {name: source.name for name, (source, _) in pairs.items()}
    report.skipped = {name: why for name, why in report.skipped.items() if name not in pairs}
    if layers is None and not pairs:
        raise ValueError(f"Not even the first layer can be copied.\n{report}")
    if freeze and not report.skipped:
        raise ValueError("Freezing every layer leaves nothing to train. Choose fewer `layers`.")
    for source, _ in pairs.values():
        if not all(parameter.isfinite().all() for parameter in source.parameters):
            raise ValueError(f"The source's {source.name} holds NaN or infinity.")
    for source, target in pairs.values():
        with torch.no_grad():
            for given, taken in zip(source.tensors, target.tensors, strict=True):
                taken.copy_(given)
        if freeze:
            _freeze(target)
    return report


def _asked(routes: Sequence[Route], layers: Choice) -> set[str] | None:
    if layers is None:
        return None
    if isinstance(layers, Sequence):
        return _named(routes, [layers] if isinstance(layers, str) else layers)
    count = whole_number("layers", layers, 0, len(routes[0].target), also="names or ")
    return {layer.name for route in routes for layer in route.target[:count]}


def _as_asked(route: Route, depth: int, by_name: bool, is_main: bool) -> Layer | str:
    """The source of a layer that was asked for."""
    sources, target = route.source or [], route.target[depth]
    if target is route.target[-1] and not (route.same_output or by_name or is_main):
        return "the source has no such output"
    namesakes = [layer for layer in sources if by_name and layer.name == target.name]
    source = next(iter(namesakes + sources[depth:]), None)
    if source is None or source.form != target.form:
        advice = "" if is_main else " Name the `layers` to leave this branch out."
        raise ValueError(
            f"Cannot copy {target.name}: {_misfit(source, target)}. Nothing changed.{advice}"
        )
    return source


def _if_it_fits(route: Route, depth: int) -> Layer | str:
    """The source of a layer, or the reason that it has none."""
    sources, target = route.source or [], route.target[depth]
    source = next(iter(sources[depth:]), None)
    if source is None or source.form != target.form:
        return _misfit(source, target)
    outputs = target is route.target[-1], source is sources[-1]
    if any(outputs) and not (all(outputs) and route.same_output):
        return f"its output means something else than that of the source's {source.name}"
    return source


def _misfit(source: Layer | None, target: Layer) -> str:
    if source is None:
        return "the source has fewer layers"
    return f"it is {target.form}, but the source's {source.name} is {source.form}"


def _named(routes: Sequence[Route], names: Sequence[str]) -> set[str]:
    """A name is a layer's or a parent's. Failing that, it may leave out the start of the path."""
    known = list(dict.fromkeys(layer.name for route in routes for layer in route.target))
    asked: set[str] = set()
    for name in names:
        matches = {layer for layer in known if f"{layer}.".startswith(f"{name}.")}
        matches = matches or {layer for layer in known if f".{name}." in f"{layer}."}
        if not matches or not isinstance(name, str):
            raise ValueError(f"The target has no layer {name!r}. It has {', '.join(known)}.")
        asked |= matches
    return asked


def _freeze(layer: Layer) -> None:
    for parameter in layer.parameters:
        parameter.requires_grad_(False)
        parameter.grad = None
    for module in (layer.module, *layer.companions):
        if keeps_statistics(module):
            module.momentum = 0.0  # type: ignore[assignment]
