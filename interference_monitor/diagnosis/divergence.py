"""Whether a window shows a network that has diverged."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

# Initial weights give values of about this size at most, however small the rewards are.
_INITIAL_Q = 10.0
_VALUES = ("q", "q_low", "q_high")


def is_diverged(windows: Mapping[str, Any]) -> Any:
    """For each row of `History.windows`, or for a single one.

    Healthy runs overestimate too, so Q may leave its range by the width of that range.
    """
    q, low, high = (windows.get(name, math.nan) for name in _VALUES)
    with np.errstate(all="ignore"):
        slack = np.maximum(high - low, _INITIAL_Q)
        return (windows.get("nonfinite", 0) != 0) | (q > high + slack) | (q < low - slack)


def divergence_in(window: Mapping[str, float]) -> str | None:
    """The evidence, if this row shows it."""
    if window.get("nonfinite"):
        return "weights, values or targets were NaN or infinite."
    if is_diverged(window):
        q, low, high = (window[name] for name in _VALUES)
        return f"mean Q was {q:.4g}, but rewards and gamma allow only {low:.3g} to {high:.3g}."
    return None
