"""Every rule on sizes. They follow from the run's sizes and never the clock, so runs repeat."""

import math
from typing import NamedTuple

from interference_monitor.settings import MAX_ONE_IN, Settings
from interference_monitor.td import Workload

# A smaller probe serves where it is precise enough, or lets every update be measured.
PROBE_SIZES = (384, 256, 192, 128)
SHORT_PAST = 1_024
# When a target changes after a long rest, TD errors and updates are for a while a hundred times
# their usual size. Those updates get a larger probe of their own.
LONG_REST, UPDATES_AFTER_REST, PROBE_AFTER_REST = 1_000, 64, 512
# Queued updates share a probe, of which each uses only the transitions from its own past.
MAX_GROWTH = 1.5

_MAX_PROBE_BYTES = 8_000_000
_MAX_QUEUE, _MAX_QUEUE_BYTES, _MAX_QUEUE_VALUES = 512, 84_000_000, 1_000_000
_MAX_CANDIDATES_EACH, _UPDATES_PER_CANDIDATE = 16, 6
# Shares of training's time. Seeing every update is worth a little more than seeing a sample.
_BUDGET_FOR_ALL, _BUDGET_FOR_SHARE = 0.05, 0.04
# With a smaller share a short iteration gets too few runs, which hurts more than a small probe.
_SPARSE, _PROBE_IF_SPARSE = 14, 256


class Costs:
    """Rough times in microseconds, fitted on one CPU core. Only their ratios matter."""

    FLOP = 1 / 75_000
    COPIED_BYTE = 1 / 5_000
    OPTIMIZED_BYTE = 1 / 1_000
    TRAINING_STEP = 900
    ENV_STEP = 170
    BOOKKEEPING = 35
    MODULE_CALL = 130
    # And counts: of passes that score candidates, of calls that make a batch, of a tanh's FLOPs.
    SCORING_PASSES = 0.5
    CALLS_FOR_INPUTS = 5
    TANH_FLOPS = 200


class Sizes(NamedTuple):
    """FLOPs for one transition, and the calls and bytes that measuring an update handles."""

    value_flops: float
    staged_flops: float
    target_flops: float
    module_calls: int
    network_bytes: int
    target_bytes: int
    transition_bytes: int
    workload: Workload


class Misses(NamedTuple):
    """How often an update could not reuse the last one's values, targets and inputs."""

    start: float
    target: float
    inputs: float


class Plan(NamedTuple):
    probe_size: int
    one_in: int


def may_enlarge(settings: Settings, transition_bytes: int) -> bool:
    """Images make do with the smallest probe, which leaves time for more updates."""
    is_ours_to_choose = settings.eval_set is None and not settings.probe_size
    return is_ours_to_choose and transition_bytes * SHORT_PAST <= _MAX_PROBE_BYTES


def probe_sizes(settings: Settings, transition_bytes: int) -> list[int]:
    """Those to choose from, largest first."""
    if fixed := len(settings.fixed_transitions or ()) or settings.probe_size:
        return [fixed]
    sizes = [min(size, settings.reservoir_size or size) for size in PROBE_SIZES]
    return sizes if may_enlarge(settings, transition_bytes) else sizes[-1:]


def queue_length(settings: Settings, transition_bytes: int, snapshot_bytes: int) -> int:
    """How many updates may wait to be measured together."""
    by_values = _MAX_QUEUE_VALUES // probe_sizes(settings, transition_bytes)[0]
    return max(1, min(_MAX_QUEUE, _MAX_QUEUE_BYTES // snapshot_bytes, by_values))


def candidate_count(probe_size: int, updates: int) -> int:
    """How many transitions are worth scoring for a probe that will serve this many updates."""
    each = min(_MAX_CANDIDATES_EACH, updates / _UPDATES_PER_CANDIDATE)
    return round(probe_size * each) if each >= 2 else probe_size


def plan(settings: Settings, sizes: Sizes, misses: Misses, needed: float) -> Plan:
    """The largest probe that every update can afford; failing that, a share of the updates.

    :param needed: the probe size that would be precise enough.
    """
    choices = probe_sizes(settings, sizes.transition_bytes)
    if settings.measure_every != "auto":
        return Plan(choices[0], settings.measure_every)
    training = _training_time(sizes)
    for size in choices:
        if _measuring_time(sizes, size, misses) <= _BUDGET_FOR_ALL * training:
            return Plan(size, 1)
    # The first update of a run can reuse neither the last one's values nor its targets.
    start, target = (rate + (1 - rate) / 4 for rate in misses[:2])
    misses = Misses(start, target, misses.inputs)
    enough = min((size for size in choices if size >= needed), default=choices[0])
    for size in choices[choices.index(enough) :]:
        one_in = _measuring_time(sizes, size, misses) / (_BUDGET_FOR_SHARE * training)
        if one_in <= _SPARSE or size <= _PROBE_IF_SPARSE:
            break
    return Plan(size, min(math.ceil(one_in), MAX_ONE_IN))


def _training_time(sizes: Sizes) -> float:
    workload = sizes.workload
    return (
        workload.optimizers * (Costs.TRAINING_STEP + sizes.network_bytes * Costs.OPTIMIZED_BYTE)
        + (workload.rows + workload.env_steps) * sizes.value_flops * Costs.FLOP
        + workload.env_steps * Costs.ENV_STEP
    )


def _measuring_time(sizes: Sizes, probe_size: int, misses: Misses) -> float:
    flops = (
        sizes.staged_flops
        + (misses.start + Costs.SCORING_PASSES) * sizes.value_flops
        + misses.target * sizes.target_flops
    )
    calls = sizes.module_calls * (1 + misses.start) + misses.target
    return (
        Costs.BOOKKEEPING
        + (2 * sizes.network_bytes + sizes.target_bytes) * Costs.COPIED_BYTE
        + flops * probe_size * Costs.FLOP
        + (calls + Costs.CALLS_FOR_INPUTS * misses.inputs) * Costs.MODULE_CALL
    )
