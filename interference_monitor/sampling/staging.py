"""Steps that are observed one by one, on their way to the reservoir."""

from typing import Any

import numpy as np
import torch

from interference_monitor.transitions import Transitions, join_observations, map_observations

_MAX_STEPS = 1024
_MAX_BYTES = 8_000_000


class StagedSteps:
    """Appending to a list is far cheaper than adding each step to the reservoir's arrays."""

    def __init__(self) -> None:
        self._steps: list[tuple[Any, ...]] = []
        self._rows, self._row_bytes = 0, 0
        self._shapes: list[Any] = []

    @property
    def is_full(self) -> bool:
        return len(self._steps) >= _MAX_STEPS or self._rows * self._row_bytes >= _MAX_BYTES

    def add(self, *step: Any) -> int:
        """Copy one transition, or one from each environment, and return how many that was."""
        step = tuple(
            [field.copy() if type(field) is np.ndarray else _copy(field) for field in step]
        )
        if step[2].ndim == 0:
            step = tuple(map_observations(lambda array: array[None], field) for field in step)
        shapes = [_shape_of_one(field) for field in step]
        if shapes != self._shapes or len(step[2]) != len(step[4]):
            self._check(step, shapes)
        self._steps.append(step)
        self._rows += len(step[2])
        return len(step[2])

    def take(self) -> Transitions | None:
        """All that was added since the last call."""
        steps, self._steps, self._rows = self._steps, [], 0
        if not steps:
            return None
        return Transitions(*map(join_observations, zip(*steps, strict=True)))

    def _check(self, step: tuple[Any, ...], shapes: list[Any]) -> None:
        """A bad step is refused now, and not a thousand steps later when it is stored."""
        step_bytes = Transitions(*step).nbytes
        if self._shapes:
            raise ValueError(
                f"This step has the shapes {shapes}, but the first had {self._shapes}."
            )
        self._shapes, self._row_bytes = shapes, step_bytes // max(1, len(step[2]))


def _shape_of_one(field: Any) -> Any:
    return field.shape[1:] if type(field) is np.ndarray else map_observations(_shape_of_one, field)


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return map_observations(_copy, value)
    return np.array(value.numpy(force=True) if isinstance(value, torch.Tensor) else value)
