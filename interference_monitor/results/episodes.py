"""Episodes' returns in small groups, which keep their spread in a bounded space."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

GROUPS_PER_WINDOW = 10
SINGLE_AT_START = 10
"""A pretrained policy may last for one episode only, so the first ones are not grouped."""


class Group(NamedTuple):
    timestep: int
    """At which the last of them ended."""
    episodes: int
    mean: float
    deviation: float
    """The root mean square distance of their returns from `mean`."""


def grouped(episodes: Sequence[tuple[int, float]], earlier: int) -> list[Group]:
    """One window's `(step, return)` pairs, in equal spans of time. It leaves out NaN.

    :param earlier: how many groups this stretch of training has had.

    >>> grouped([(1, 2.0), (2, 4.0), (100, 9.0)], earlier=50)[0]
    Group(timestep=2, episodes=2, mean=3.0, deviation=1.0)
    """
    steps, returns = np.reshape(episodes, (-1, 2)).T
    steps, returns = steps[np.isfinite(returns)], returns[np.isfinite(returns)]
    if not len(steps):
        return []
    spans = (steps - steps[0]) * GROUPS_PER_WINDOW // (steps[-1] - steps[0] + 1)
    starts = np.diff(spans, prepend=-1) != 0
    starts[: max(0, SINGLE_AT_START + 1 - earlier)] = True
    cuts = np.flatnonzero(starts)[1:]
    return [
        Group(int(when[-1]), len(part), float(part.mean()), float(part.std()))
        for when, part in zip(np.split(steps, cuts), np.split(returns, cuts), strict=True)
    ]
