"""A TOML file of settings and seeds, as a checked list of runs. See docs/studies.md."""

import inspect
import itertools
import json
import math
import pkgutil
from annotationlib import Format
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tomli
from tqdm import tqdm

from interference_monitor.settings import whole_number
from interference_monitor.studies.arguments import check_trial, refuse_unknown
from interference_monitor.studies.sources import digest_of_text

MAX_BYTES = 1_000_000
MAX_RUNS = 20_000
_DEFAULT_SEEDS = 3
_TWICE = "Give each key and each table once."
_SYNTAX = (
    'Write `key = value`, with text in straight "quotes", `true` in lower case and numbers as '
    "0.5 or 10_000."
)
_KEYS = ("title", "trial", "seeds", "settings", "grid", "cases")


@dataclass(frozen=True)
class Setting:
    label: str
    values: dict[str, Any]
    """By dotted name, such as `policy_kwargs.net_arch`."""
    seeds: list[int]

    @property
    def identity(self) -> str:
        return identity(self.values)


@dataclass(frozen=True)
class Spec:
    title: str
    trial: str
    """`module:function`, called with `seed`, `folder` and a setting's values."""
    settings: list[Setting]
    code: str | None = None
    """A digest of the module of a user's own trial, which is part of what a run means."""


@dataclass(frozen=True)
class _Case:
    """Fixed values, crossed with a grid."""

    label: str | None
    own: dict[str, Any]
    grid: Mapping[str, list[Any]]
    seeds: Sequence[int]


def read_spec(path: Path, default_trial: str) -> Spec:
    """Raises a `ValueError` that names the cause for anything that could not run."""
    try:
        return _interpret(_parse(path), path.stem, default_trial)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def identity(values: Mapping[str, Any]) -> str:
    return json.dumps(values, sort_keys=True)


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """
    >>> nested({"a.b": 1, "a.c": 2, "d": 3})
    {'a': {'b': 1, 'c': 2}, 'd': 3}
    """
    tables: dict[str, Any] = {}
    for name, value in values.items():
        *path, last = name.split(".")
        table: Any = tables
        for part in path:
            table = table.setdefault(part, {}) if isinstance(table, dict) else None
        if not isinstance(table, dict) or last in table:
            raise ValueError(f"`{name}` is given both as a table and as a value.")
        table[last] = value
    return tables


def _dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in table.items():
        is_table = isinstance(value, dict)
        values |= _dotted(value, f"{prefix}{name}.") if is_table else {prefix + name: value}
    return values


def _parse(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"A spec may have at most {MAX_BYTES:,} bytes.")
    try:
        return tomli.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("This is not UTF-8 text. Save it as UTF-8.") from None
    except tomli.TOMLDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1].strip()
        advice = _TWICE if "overwrite" in error.msg or "twice" in error.msg else _SYNTAX
        problem = f"Line {error.lineno} is not TOML ({error.msg}): {line[:200]!r}."
        raise ValueError(f"{problem} {advice}") from None


def _interpret(document: dict[str, Any], stem: str, default_trial: str) -> Spec:
    fixed, grid = (_table(document, name) for name in ("settings", "grid"))
    # A line typed below a table's header belongs to that table.
    stray = [table.pop("seeds") for table in (document, fixed, grid) if "seeds" in table]
    if len(stray) > 1:
        raise ValueError("`seeds` is given twice.")
    try:
        refuse_unknown(document, _KEYS)
    except ValueError as error:
        raise ValueError(f"{error} Settings go under [settings] or [grid].") from None
    tables = document.get("cases") or [{}]
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise ValueError("Start each case with [[cases]], in double brackets.")
    cases = _cases(tables, grid, _seeds(stray[0] if stray else _DEFAULT_SEEDS))
    if both := sorted(fixed.keys() & grid.keys()):
        raise ValueError(f"`{both[0]}` stands under both [settings] and [grid].")
    trial = str(document.get("trial", default_trial))
    function = _function(trial)
    checked = _settings(cases, fixed, getattr(function, "check", partial(check_trial, function)))
    settings = list(tqdm(checked, "Checking", unit=" settings", delay=3, leave=False))
    for key in ("identity", "label"):
        repeated, count = Counter(getattr(s, key) for s in settings).most_common(1)[0]
        if count > 1:
            raise ValueError(f"The setting {repeated} comes {count} times.")
    is_built_in = function.__module__.partition(".")[0] == default_trial.partition(".")[0]
    code = None if is_built_in else _digest(function)
    return Spec(str(document.get("title", stem)), trial, settings, code)


def _table(document: dict[str, Any], name: str) -> dict[str, Any]:
    table = document.pop(name, {})
    if not isinstance(table, dict):
        raise ValueError(f"`{name}` must be a table, which starts with [{name}].")
    return _dotted(table)


def _cases(tables: list[dict[str, Any]], grid: dict[str, Any], seeds: Sequence[int]) -> list[_Case]:
    """Cases share the common grid and seeds, so a spec past the limit is refused in little time."""
    common = _axes(grid)
    cases, runs, common_points = [], 0, _points(common.values())
    for table in tables:
        axes, label = _axes(_table(table, "grid")), table.pop("label", None)
        own_seeds = _seeds(table.pop("seeds")) if "seeds" in table else seeds
        case = _Case(
            None if label is None else str(label), _dotted(table), ChainMap(axes, common), own_seeds
        )
        for name in filter(case.grid.__contains__, case.own):
            raise ValueError(f"`{name}` stands both in a case and in a grid.")
        replaced = _points(common[name] for name in axes if name in common)
        runs += common_points // replaced * _points(axes.values()) * len(own_seeds)
        if runs > MAX_RUNS:
            count = min(runs, 10**20)  # Python refuses to print thousands of digits.
            raise ValueError(
                f"This makes {count:,} runs or more, and the limit is {MAX_RUNS:,}. Split it."
            )
        cases.append(case)
    return cases


def _axes(grid: dict[str, Any]) -> dict[str, list[Any]]:
    for name, values in grid.items():
        if values == []:
            raise ValueError(f"`{name}` has no value to try.")
    return {name: values if isinstance(values, list) else [values] for name, values in grid.items()}


def _points(axes: Iterable[list[Any]]) -> int:
    return math.prod(map(len, axes))


def _seeds(given: Any) -> Sequence[int]:
    if not isinstance(given, list):
        return range(whole_number("seeds", given, 1, MAX_RUNS, also="a list or "))
    seeds = [whole_number("seeds", seed, 0, 2**31 - 1) for seed in given]
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"`seeds` must list different seeds, but is {given}.")
    return seeds


def _function(trial: str) -> Any:
    try:
        function = pkgutil.resolve_name(trial)
        inspect.signature(function, annotation_format=Format.FORWARDREF).bind_partial(
            seed=0, folder=None
        )
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise ValueError(
            f'`trial` must be "module:function", for a function that takes `seed` and `folder`. '
            f"{trial!r} is not: {error}"
        ) from None
    return function


def _digest(function: Any) -> str:
    return digest_of_text(inspect.getsource(inspect.getmodule(function) or function))


def _settings(
    cases: list[_Case], fixed: dict[str, Any], check: Callable[[dict[str, Any]], dict[str, Any]]
) -> Iterator[Setting]:
    for case in cases:
        for point in itertools.product(*case.grid.values()):
            varied = dict(zip(case.grid, point, strict=True))
            given = _dotted(case.own | varied)
            values = {n: x for n, x in fixed.items() if not _overlaps(n, given)} | given
            if "seed" in values:
                raise ValueError("Give seeds as `seeds = 3` or `seeds = [0, 1, 2]`, at the top.")
            values = _dotted(check(nested(values)))
            try:
                values = json.loads(json.dumps(values))
            except TypeError as error:
                raise ValueError(f"Settings are numbers, text, lists and tables: {error}") from None
            named = _dotted(({} if case.label else case.own) | varied)
            parts = [f"{name.rpartition('.')[2]}={values.get(name)}" for name in named]
            label = ", ".join(filter(None, [case.label, *parts])) or "defaults"
            yield Setting(label, values, list(case.seeds))


def _overlaps(name: str, others: Mapping[str, Any]) -> bool:
    """Whether one of them is a table around `name`, or lies inside it."""
    return any(other.startswith(f"{name}.") or name.startswith(f"{other}.") for other in others)
