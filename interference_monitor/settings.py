"""The options of a monitor, checked before training starts."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from interference_monitor.evaluation.blocks import BlockSpec, check_spec
from interference_monitor.sampling.schedule import MAX_ONE_IN
from interference_monitor.transitions import Transitions

PAPER_ROWS = 1_000
MAX_ROWS = 10_000_000


@dataclass
class Settings:
    """See `InterferenceMonitor` for what each one means."""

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
                setattr(self, option, whole_number(option, getattr(self, option), 2, MAX_ROWS))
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
        check_spec(self.blocks)
        check_name(self.name)
        if (self.probe_size or 0) > (self.reservoir_size or math.inf):
            raise ValueError(
                f"`probe_size` ({self.probe_size}) rows are drawn from the reservoir, so it "
                f"cannot exceed `reservoir_size` ({self.reservoir_size})."
            )
        if self.eval_set is not None:
            self.eval_set = self._checked_eval_set(self.eval_set)

    def _checked_eval_set(self, rows: object) -> Transitions:
        if self.reservoir_size or self.probe_size:
            raise ValueError(
                "Every row of `eval_set` is measured, and no reservoir is kept. "
                "Leave out `reservoir_size` and `probe_size`."
            )
        if isinstance(rows, str | os.PathLike):
            rows = Transitions.load(os.path.expanduser(rows))
        if not isinstance(rows, Transitions):
            raise TypeError(
                "`eval_set` must be an interference_monitor.Transitions or the path of a saved "
                f"one, but is a {type(rows).__name__}."
            )
        if not 0 < len(rows) <= MAX_ROWS:
            raise ValueError(f"`eval_set` needs 1 to {MAX_ROWS:,} rows, but has {len(rows):,}.")
        rows.check_finite("eval_set")
        return rows


def paper_recipe(overrides: dict[str, Any]) -> dict[str, Any]:
    """Options for a reservoir of 1,000, every row of it and every update, then `overrides`."""
    recipe: dict[str, Any] = {"measure_every": 1}
    if overrides.get("eval_set") is None:
        recipe["reservoir_size"] = recipe["probe_size"] = overrides.get(
            "reservoir_size", PAPER_ROWS
        )
    return recipe | overrides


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
