"""Holds typed-in values against a function's signature, before anything runs."""

import difflib
import functools
import inspect
import math
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping
from typing import Any, get_type_hints

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError


def check_trial(function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The check of a trial that has no `check` attribute. With `**` it takes any further key."""
    is_open = any(p.kind is p.VAR_KEYWORD for p in _signature(function).parameters.values())
    named = {n: x for n, x in given.items() if n in _parameters(function) or not is_open}
    return {**given, **checked_arguments([function], named, reserved=("seed", "folder"))}


def checked_arguments(
    functions: Iterable[Callable[..., Any]],
    given: Mapping[str, Any],
    prefix: str = "",
    reserved: Iterable[str] = (),
) -> dict[str, Any]:
    """`given` in the annotated types: `1e5` becomes an int where one is needed.

    :param functions: they share the arguments, and the first to name one decides its type.
    :param prefix: the table that the arguments stand in, for messages.
    :param reserved: parameters that the caller fills in.
    """
    parameters: dict[str, inspect.Parameter] = {}
    for function in functions:
        parameters = _parameters(function) | parameters
    for name in reserved:
        parameters.pop(name, None)
    refuse_unknown(given, parameters, prefix)
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in given:
            raise ValueError(f"The setting `{prefix}{name}` is missing.")
    return {name: _typed(prefix + name, value, parameters[name]) for name, value in given.items()}


def refuse_unknown(given: Iterable[str], known: Iterable[str], prefix: str = "") -> None:
    known = list(known)
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"Known: {', '.join(sorted(known))}."
            raise ValueError(f"Unknown key `{prefix}{name}`. {hint}")


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


@functools.cache
def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        signature, hints = inspect.signature(function, eval_str=True), {}
    except NameError:  # A type is imported only for type checkers. The others still count.
        signature = _signature(function)
        hints = get_type_hints(function, include_extras=True, format=Format.FORWARDREF)
    return {
        name: parameter.replace(annotation=hints.get(name, parameter.annotation))
        for name, parameter in signature.parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and not name.startswith("_")
    }


@functools.cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))


def _typed(name: str, value: Any, parameter: inspect.Parameter) -> Any:
    if parameter.annotation is parameter.empty:
        return value
    try:
        typed = _adapter(parameter.annotation).validate_python(value)
    except PydanticUserError:  # The type is imported only for type checkers.
        return value
    except ValidationError as error:
        problem = error.errors()[0]["msg"].replace("Input", "It")
        if isinstance(value, list):
            problem += ". To try several values, put the key under [grid]"
        elif error.errors()[0]["type"] == "list_type":
            problem += ". Under [grid] that takes two pairs of brackets, as in [[64, 64]]"
        raise ValueError(f"`{name}` cannot be {value!r}. {problem}.") from None
    for before, after in zip(_items(value), _items(typed), strict=False):
        is_nan = isinstance(after, float) and math.isnan(after)
        if is_nan or (isinstance(before, bool) and not isinstance(after, bool)):
            raise ValueError(f"`{name}` cannot be {value!r}. It should be a number.")
    return typed


def _items(value: Any) -> Iterable[Any]:
    return value if isinstance(value, list | tuple) else [value]
