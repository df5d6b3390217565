"""Copies the weights of some layers from one network into another, all or nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch
from torch import nn

from interference_monitor.settings import whole_number
from interference_monitor.transfer.layers import Layer, layers_of

Choice: TypeAlias = int | str | Sequence[str] | None


class Route(NamedTuple):
    """The layers from the input to one output of the target, and their counterparts."""

    source: list[Layer]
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
    return copy_along([Route(layers_of(source), layers_of(target))], layers, freeze=freeze)


def copy_along(routes: Sequence[Route], layers: Choice = None, *, freeze: bool = False) -> Copied:
    """`copy_layers` for a network with several outputs. The first route is the main one."""
    pairs: dict[str, tuple[Layer, Layer]] = {}
    report = Copied()
    for target, outcome in _choose(routes, layers):
        if isinstance(outcome, str):
            report.skipped.setdefault(target.name, outcome)
        else:
            pairs.setdefault(target.name, (outcome, target))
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


def _choose(routes: Sequence[Route], layers: Choice) -> Iterator[tuple[Layer, Layer | str]]:
    """Each layer of the target, with its source or the reason that it has none."""
    if layers is None:
        for route in routes:
            yield from _as_far_as_fits(route)
        return
    if isinstance(layers, Sequence):
        asked = _named(routes, [layers] if isinstance(layers, str) else layers)
    else:
        count = whole_number("layers", layers, 0, len(routes[0].target), also="names or ")
        asked = {layer.name for route in routes for layer in route.target[:count]}
    for route in routes:
        for depth, target in enumerate(route.target):
            is_foreign_output = target is route.target[-1] and not route.same_output
            if target.name not in asked:
                yield target, "not asked for"
            elif is_foreign_output and route is not routes[0] and not isinstance(layers, Sequence):
                yield target, "the source has no such output"
            else:
                source = _counterpart(route, depth, by_name=isinstance(layers, Sequence))
                if source is None or source.form != target.form:
                    raise ValueError(
                        f"Cannot copy {target.name}: {_misfit(source, target)}. Nothing changed."
                    )
                yield target, source


def _as_far_as_fits(route: Route) -> Iterator[tuple[Layer, Layer | str]]:
    """Behind a misfit a layer would get other inputs than it learned on, so the copy ends there."""
    has_ended = False
    for depth, target in enumerate(route.target):
        source = _counterpart(route, depth, by_name=False)
        outputs = target is route.target[-1], depth == len(route.source) - 1
        outcome: Layer | str
        if has_ended:
            outcome = "an earlier layer was skipped"
        elif source is None or source.form != target.form:
            outcome = _misfit(source, target)
        elif any(outputs) and not (all(outputs) and route.same_output):
            outcome = f"its output means something else than that of the source's {source.name}"
        else:
            outcome = source
        has_ended = isinstance(outcome, str)
        yield target, outcome


def _counterpart(route: Route, depth: int, by_name: bool) -> Layer | None:
    namesakes = [layer for layer in route.source if layer.name == route.target[depth].name]
    return next(iter((namesakes if by_name else []) + route.source[depth:]), None)


def _misfit(source: Layer | None, target: Layer) -> str:
    if source is None:
        return "the source has fewer layers"
    return f"it is {target.form}, but the source's {source.name} is {source.form}"


def _named(routes: Sequence[Route], names: Sequence[str]) -> set[str]:
    """A name may be any run of whole parts of a layer's path, such as a parent's name."""
    known = list(dict.fromkeys(layer.name for route in routes for layer in route.target))
    asked: set[str] = set()
    for name in names:
        matches = {layer for layer in known if f".{name}." in f".{layer}."}
        if not matches or not isinstance(name, str):
            raise ValueError(f"The target has no layer {name!r}. It has {', '.join(known)}.")
        asked |= matches
    return asked


def _freeze(layer: Layer) -> None:
    for parameter in layer.parameters:
        parameter.requires_grad_(False)
        parameter.grad = None
    for module in (layer.module, *layer.companions):
        if getattr(module, "track_running_stats", False):
            module.momentum = 0.0  # type: ignore[assignment]
