"""Which updates are measured. The share comes from sizes, never the clock, so runs repeat."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from interference_monitor.td import Workload

RUN_LENGTH = 4
MAX_ONE_IN = 65_535

# Seeing every update is worth a little more than seeing a sample of them.
_BUDGET_FOR_ALL = 0.05
_BUDGET_FOR_SHARE = 0.04
# With a smaller share a short iteration gets too few runs, which hurts more than fewer rows do.
_SPARSE, _ROWS_IF_SPARSE = 14, 256

# Rough times in microseconds on one CPU core. Only their ratios matter.
_FLOP = 1 / 75_000
_COPIED_BYTE = 1 / 5_000
_OPTIMIZED_BYTE = 1 / 1_000
_TRAINING_STEP = 900
_ENV_STEP = 170
_BOOKKEEPING = 35
_MODULE_CALL = 130
_SCORING_PASSES = 0.5
_FLOPS_PER_TANH = 200
# Reuse is assumed for this many updates, so that one early target sync does not set the share.
_CALM_UPDATES = 16


def count_flops(function: Callable[[], Any]) -> int:
    """Those of matrix products, convolutions and tanh, which rivals them in a narrow network."""

    def tanh(shape: torch.Size, **_: Any) -> int:
        return _FLOPS_PER_TANH * shape.numel()

    extra = {torch.ops.aten.tanh: tanh, torch.ops.aten.tanh_: tanh}
    with FlopCounterMode(display=False, custom_mapping=extra) as counter:
        function()
    return int(counter.get_total_flops())


@dataclass(frozen=True)
class Sizes:
    """FLOPs for one row, and the calls and bytes that a measurement handles."""

    value_flops: float
    staged_flops: float
    target_flops: float
    module_calls: int
    network_bytes: int
    target_bytes: int


class CostModel:
    """Predicts what measuring adds, from sizes and from how often a pass could not be reused."""

    def __init__(self, sizes: Sizes, workload: Workload) -> None:
        self._sizes = sizes
        self._training = (
            workload.optimizers * (_TRAINING_STEP + sizes.network_bytes * _OPTIMIZED_BYTE)
            + (workload.rows + workload.env_steps) * sizes.value_flops * _FLOP
            + workload.env_steps * _ENV_STEP
        )
        self._pairs = _CALM_UPDATES
        self._misses = np.zeros(3)

    def count_misses(self, misses: np.ndarray) -> None:
        """`misses` has a row per pair of successive updates: new start, target, inputs."""
        self._pairs += len(misses)
        self._misses += misses.sum(axis=0)

    def plan(self, rows: Sequence[int], for_share: int) -> tuple[int, int]:
        """The most `rows` that every update can afford, else `for_share`; and one in how many."""
        rates = self._misses / self._pairs
        for count in rows:
            if self._measuring(count, *rates) <= _BUDGET_FOR_ALL * self._training:
                return count, 1
        # The first update of a run can reuse neither the last one's values nor its targets.
        rates[:2] += (1 - rates[:2]) / RUN_LENGTH
        for count in (count for count in rows if count <= for_share):
            one_in = self._measuring(count, *rates) / (_BUDGET_FOR_SHARE * self._training)
            if one_in <= _SPARSE or count <= _ROWS_IF_SPARSE:
                break
        return count, min(math.ceil(one_in), MAX_ONE_IN)

    def _measuring(
        self, rows: int, new_start: float, new_target: float, new_inputs: float
    ) -> float:
        sizes = self._sizes
        flops = (
            sizes.staged_flops
            + (new_start + _SCORING_PASSES) * sizes.value_flops
            + new_target * sizes.target_flops
        )
        calls = sizes.module_calls * (1 + new_start) + new_target + 5 * new_inputs
        return (
            _BOOKKEEPING
            + (2 * sizes.network_bytes + sizes.target_bytes) * _COPIED_BYTE
            + flops * rows * _FLOP
            + calls * _MODULE_CALL
        )


class Schedule:
    """One run of consecutive updates in each period, at a random place.

    A run shares passes between its updates, and a fixed stride would alias with target syncs.
    Runs wrap around the period's end, so every update has the same chance.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self.one_in = self._next_one_in = 1
        self.measures_all = True
        self._left = 0
        self._offset = 0

    def set_share(self, one_in: int) -> None:
        """Takes effect with the next period."""
        self._next_one_in = one_in
        self.measures_all = one_in == self.one_in == 1

    def measures_next(self) -> bool:
        if not self._left:
            self.one_in = self._next_one_in
            self._left = self.one_in * RUN_LENGTH
            self._offset = int(self._rng.integers(self._left)) if self.one_in > 1 else 0
        self._left -= 1
        return (self._offset - self._left) % (self.one_in * RUN_LENGTH) < RUN_LENGTH
