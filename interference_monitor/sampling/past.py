"""Every transition so far, whether observed step by step or offered in bulk."""

from typing import Any

import numpy as np
import torch

from interference_monitor.sampling.reservoir import Fetch, Reservoir
from interference_monitor.transitions import Transitions, map_observations

_MAX_STAGED_STEPS = 1024
_MAX_STAGED_BYTES = 8_000_000


class Past:
    """A reservoir behind a list of observed steps, which is cheaper to add to one by one."""

    def __init__(self, capacity: int | None, rng: np.random.Generator) -> None:
        self._reservoir = Reservoir(capacity, rng)
        self._staged: list[tuple[Any, ...]] = []
        self._step_limit = 0
        self._shapes: list[Any] = []
        self.count = 0

    @property
    def is_backed_up(self) -> bool:
        return len(self._staged) >= self._step_limit > 0

    def observe(self, *step: Any) -> int:
        """Copy one transition, or a batch of them, and return how many that was."""
        step = tuple(
            [field.copy() if type(field) is np.ndarray else _copy(field) for field in step]
        )
        if step[2].ndim == 0:
            step = tuple(map_observations(lambda array: array[None], field) for field in step)
        shapes = [map_observations(_row_shape, field) for field in step]
        if shapes != self._shapes or len(step[2]) != len(step[4]):
            self._check(step, shapes)
        self._staged.append(step)
        self.count += len(step[2])
        return len(step[2])

    def offer(self, fetch: Fetch, start: int, stop: int) -> None:
        if self._staged:
            self._offer_staged()
        self._reservoir.offer(fetch, start, stop)
        self.count += stop - start

    def sample(self, until: int) -> Reservoir:
        """The reservoir, brought up to at least the first `until` transitions."""
        self._offer_staged()
        self._reservoir.settle(until)
        return self._reservoir

    def _check(self, step: tuple[Any, ...], shapes: list[Any]) -> None:
        """A bad step is refused now, and not a thousand steps later when it is stored."""
        step_bytes = max(1, Transitions(*step).nbytes)
        if self._shapes:
            raise ValueError(
                f"This step has the shapes {shapes}, but the first had {self._shapes}."
            )
        self._shapes = shapes
        self._step_limit = max(1, min(_MAX_STAGED_STEPS, _MAX_STAGED_BYTES // step_bytes))

    def _offer_staged(self) -> None:
        if self._staged:
            steps, self._staged = self._staged, []
            batch = Transitions(*(_join(field) for field in zip(*steps, strict=True)))
            self._reservoir.offer(batch.__getitem__, 0, len(batch))


def _row_shape(array: np.ndarray) -> tuple[int, ...]:
    return array.shape[1:]


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return map_observations(_copy, value)
    return np.array(value.numpy(force=True) if isinstance(value, torch.Tensor) else value)


def _join(parts: tuple[Any, ...]) -> Any:
    if isinstance(parts[0], dict):
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    return np.concatenate(parts)
