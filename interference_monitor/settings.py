"""The options of a monitor, checked before training starts."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from interference_monitor.transitions import Transitions

type BlockSpec = str | Mapping[str, str | Sequence[str]]

PAPER_SIZE = 1_000
MAX_SIZE = 10_000_000
MAX_ONE_IN = 65_535


@dataclass
class Settings:
    """See `InterferenceCallback` for what each one means."""

    reservoir_size: int | None = None
    probe_size: int | None = None
    measure_every: int | Literal["auto"] = "auto"
    blocks: BlockSpec = "head"
    eval_set: Transitions | str | os.PathLike[str] | None = None
    window: int | None = None
    name: str = "interference"
    seed: int = 0
    companions: bool = True
    gradient_alignment: bool = False

    def __post_init__(self) -> None:
        for option in ("reservoir_size", "probe_size"):
            if getattr(self, option) is not None:
                setattr(self, option, whole_number(option, getattr(self, option), 2, MAX_SIZE))
        if self.measure_every != "auto":
            self.measure_every = whole_number(
                "measure_every", self.measure_every, 1, MAX_ONE_IN, also='"auto" or '
            )
        if self.window is not None:
            self.window = whole_number("window", self.window, 1)
        self.seed = whole_number("seed", self.seed, 0)
        for option in ("companions", "gradient_alignment"):
            if not isinstance(getattr(self, option), bool):
                raise ValueError(
                    f"`{option}` must be True or False, but is {vars(self)[option]!r}."
                )
        _check_blocks(self.blocks)
        check_name(self.name)
        if (self.probe_size or 0) > (self.reservoir_size or math.inf):
            raise ValueError(
                f"`probe_size` ({self.probe_size}) is drawn from the reservoir, so it "
                f"cannot exceed `reservoir_size` ({self.reservoir_size})."
            )
        if self.eval_set is not None:
            self.eval_set = self._checked_eval_set(self.eval_set)

    @property
    def fixed_transitions(self) -> Transitions | None:
        """The `eval_set`, loaded."""
        return self.eval_set if isinstance(self.eval_set, Transitions) else None

    def _checked_eval_set(self, given: object) -> Transitions:
        if self.reservoir_size or self.probe_size:
            raise ValueError(
                "All of `eval_set` is measured, and no reservoir is kept. "
                "Leave out `reservoir_size` and `probe_size`."
            )
        if isinstance(given, str | os.PathLike):
            given = Transitions.load(os.path.expanduser(given))
        if not isinstance(given, Transitions):
            raise TypeError(
                "`eval_set` must be an interference_monitor.Transitions or the path of a saved "
                f"one, but is a {type(given).__name__}."
            )
        if not 0 < len(given) <= MAX_SIZE:
            raise ValueError(
                f"`eval_set` needs 1 to {MAX_SIZE:,} transitions, but has {len(given):,}."
            )
        given.check_finite("eval_set")
        return given


def paper_recipe(overrides: dict[str, Any]) -> dict[str, Any]:
    """Options for a reservoir of 1,000, all of it and every update, then `overrides`."""
    recipe: dict[str, Any] = {"measure_every": 1}
    if overrides.get("eval_set") is None:
        recipe["reservoir_size"] = recipe["probe_size"] = overrides.get(
            "reservoir_size", PAPER_SIZE
        )
    return recipe | overrides


def _check_blocks(spec: object) -> None:
    """Refuse what is no `BlockSpec`, whatever the network."""
    if isinstance(spec, str) and spec in ("head", "layers"):
        return
    if not isinstance(spec, Mapping) or not spec:
        raise ValueError(
            '`blocks` must be "head", "layers", or a mapping from block name to module names, '
            f"but is {spec!r}."
        )
    for name, modules in spec.items():
        if not (
            isinstance(name, str)
            and name
            and isinstance(modules, Sequence)
            and modules
            and all(isinstance(module, str) for module in modules)
        ):
            raise ValueError(
                "Each block needs a name and one or more module names, such as "
                f'{{"first": ["q_net.0"]}}, but got {name!r}: {modules!r}.'
            )


def check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise ValueError(
            "`name` goes into tags and file names, so it takes up to 64 letters, digits, "
            f"'_' and '-', but is {name!r}."
        )


def whole_number(option: str, value: Any, low: int, high: float = math.inf, also: str = "") -> int:
    """`value` as an int. Text counts too, since YAML reads `1e3` as a string."""
    number: Any = value
    with suppress(ValueError):
        number = float(value) if isinstance(value, str) else value
    is_number = isinstance(number, Real) and not isinstance(number, bool)
    if not (is_number and number % 1 == 0 and low <= number <= high):
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise ValueError(f"`{option}` must be {also}a whole number {span}, but is {value!r}.")
    return int(number)
