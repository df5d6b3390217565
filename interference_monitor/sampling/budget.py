"""Every rule on sizes. They follow from the run's sizes and never the clock, so runs repeat."""

import math
from typing import NamedTuple

from interference_monitor.sampling.reservoir import DEFAULT_BYTES
from interference_monitor.sampling.statistics import ENOUGH_FOR_A_TAIL
from interference_monitor.settings import Settings
from interference_monitor.td import Workload

PROBE_SIZES = (128, 192, 256, 384, 512, 768, 1_024)
_FIRST_SCORED_PROBE = 384
COMPANION_ROWS = 128
# When a target changes after a long rest, TD errors are for a while a hundred times their usual
# size. The updates of that while get a probe of their own.
LONG_REST, UPDATES_AFTER_REST = 1_000, 64
# Queued updates share a probe, of which each uses only the transitions from its own past.
MAX_GROWTH = 1.5

_BUDGET = 0.038
"""The share of training's time that all of the monitor's work may take."""
_SHORT_RUN_BUDGET = 250_000
"""A run of a second or two may spend nearly this many microseconds, to give its curves a shape."""
_LEAST_FOR_UPDATES = 0.012
"""The share that measured updates get whatever the rest takes. With less, tails read low."""
_ENOUGH_IN_A_RUN, _FEWEST_IN_A_RUN = 120, 48
# Findings wait for a window's end, so one is widened only twofold, or up to this many steps.
_WIDEST = 4_000
_GOOD_QUEUE, _FEW_POINTS = 12, 8
_SMALL_TRANSITION_BYTES, _MAX_PROBE_BYTES = 8_000, 30_000_000
_MAX_QUEUE, _MAX_QUEUE_BYTES, _MAX_QUEUE_VALUES = 512, 84_000_000, 1_000_000
_MAX_CANDIDATES, _MAX_CANDIDATES_EACH, _UPDATES_PER_CANDIDATE = 4_096, 12, 3


class Costs:
    """Rough times in microseconds on one fast CPU core, with what cold caches add."""

    FLOP = 1 / 100_000
    WIDE_FLOP = 1 / 180_000
    COPIED_BYTE = 1 / 2_500
    # Of training.
    OPTIMIZED_BYTE = 1 / 2_000
    TRAINING_STEP = 550
    ENV_STEP = 110
    # Of the monitor: for any update or step, a measured update, a queue and a window.
    HOOKS = 17
    COPIED_STEP = 5
    SAVING = 90
    PROBE_ROW = 0.2
    MODULE_CALL = 100
    QUEUE = 4_000
    WINDOW = 4_000
    # Once in a run.
    START = 80_000
    NEW_BYTE = 1 / 500
    # And counts: of calls that make a batch, of passes for the companions, of a tanh's FLOPs.
    CALLS_FOR_INPUTS = 5
    COMPANION_PASSES = 7
    TANH_FLOPS = 200


class Sizes(NamedTuple):
    """FLOPs for one transition, and the calls and bytes that measuring an update handles."""

    value_flops: float
    staged_flops: float
    target_flops: float
    module_calls: int
    network_bytes: int
    snapshot_bytes: int
    transition_bytes: int
    queue_length: int
    is_wide: bool
    """Whether the network has dense layers that get the faster kernel."""
    workload: Workload

    @property
    def flop_time(self) -> float:
        return Costs.WIDE_FLOP if self.is_wide else Costs.FLOP


class Misses(NamedTuple):
    """How often a measured update could not reuse the last one's values, targets and inputs."""

    start: float
    target: float
    inputs: float


class Pace(NamedTuple):
    """The `width` of a window in steps, and the updates in that and in the whole planned run."""

    width: int
    window: float
    run: float


class Plan(NamedTuple):
    share: float
    """Of the updates, to be measured."""
    widths: int
    """How many go into a window, where the work at its end would take too much of the budget."""


def probe_size(
    settings: Settings, transition_bytes: int, past: int, needed: float | None, is_scored: bool
) -> int:
    """The smallest that is precise enough. A short past is taken whole, unless it is of images.

    :param needed: the size that would be just precise enough, once a probe has shown it.
    """
    if fixed := fixed_size(settings):
        return fixed
    sizes = [size for size in PROBE_SIZES if size * transition_bytes <= _MAX_PROBE_BYTES]
    sizes = sizes or list(PROBE_SIZES[:1])
    if transition_bytes <= _SMALL_TRANSITION_BYTES:
        first = _FIRST_SCORED_PROBE if is_scored else sizes[-1]
        needed = sizes[-1] if past <= sizes[-1] else needed or first
    size = next((size for size in sizes if size >= (needed or 0)), sizes[-1])
    return min(size, settings.reservoir_size or size)


def queue_length(settings: Settings, snapshot_bytes: int) -> int:
    """How many updates may wait to be measured together."""
    by_values = _MAX_QUEUE_VALUES // (fixed_size(settings) or PROBE_SIZES[-1])
    return max(1, min(_MAX_QUEUE, _MAX_QUEUE_BYTES // snapshot_bytes, by_values))


def are_scored(updates: int) -> bool:
    """Whether a probe for this many updates is worth a second round."""
    return updates >= 2 * _UPDATES_PER_CANDIDATE


def candidate_count(probe_size: int, updates: int) -> int:
    """How many transitions are worth scoring for a probe that will serve this many updates."""
    each = min(_MAX_CANDIDATES_EACH, updates / _UPDATES_PER_CANDIDATE, _MAX_CANDIDATES / probe_size)
    return probe_size * max(1, int(each))


def allowance(settings: Settings, pace: Pace) -> float:
    """A run's first updates are all measured, for as long as that takes no more microseconds."""
    if settings.measure_every != "auto":
        return 0
    return _SHORT_RUN_BUDGET / (1 if pace.run == math.inf else 10)  # An open end may be near.


def plan(settings: Settings, sizes: Sizes, each: float, pace: Pace) -> Plan:
    """What the budget allows, if measuring an update takes `each`."""
    if settings.measure_every != "auto":
        return Plan(1 / settings.measure_every, 1)
    training, window = _training_time(sizes), _window_time(settings, sizes)
    watching = Costs.HOOKS + Costs.COPIED_STEP * sizes.workload.copied_steps
    start = Costs.START + Costs.NEW_BYTE * _new_bytes(settings, sizes, pace)
    usual, least = _BUDGET * training, _LEAST_FOR_UPDATES * training
    left = max(usual, _SHORT_RUN_BUDGET / pace.run - usual) - watching - start / pace.run
    spare = max(left, least)
    # Updates that are measured together share the scoring, so a short queue wastes time too.
    widths = math.ceil((window + max(window, _GOOD_QUEUE * each)) / (spare * pace.window))
    widths = 1 if settings.window else min(widths, max(2, _WIDEST // pace.width))
    if _FEW_POINTS * window < _SHORT_RUN_BUDGET / 2:  # A short run still needs some points.
        widths = round(min(widths, max(1, pace.run / pace.window / _FEW_POINTS)))
    left -= window / (widths * pace.window)
    for_updates = max(left, spare / 2, least, _for_a_thin_run(each, pace, left + least))
    return Plan(min(1, for_updates / each), widths)


def _for_a_thin_run(each: float, pace: Pace, most: float) -> float:
    """The time per update that gets a run enough measured ones, if `most` or a moment pays that."""
    enough = min(_ENOUGH_IN_A_RUN * each / pace.run, most)
    if ENOUGH_FOR_A_TAIL * each > _SHORT_RUN_BUDGET:
        return enough
    return max(enough, min(_FEWEST_IN_A_RUN * each, _SHORT_RUN_BUDGET) / pace.run)


def measuring_time(sizes: Sizes, rows: int, misses: Misses, is_scored: bool) -> float:
    """Of one update, on a probe of this many `rows`."""
    flops = sizes.staged_flops + misses.start * sizes.value_flops
    flops += misses.target * sizes.target_flops
    if is_scored and are_scored(sizes.queue_length):
        scored = min(1 / _UPDATES_PER_CANDIDATE, _MAX_CANDIDATES / rows / ENOUGH_FOR_A_TAIL)
        flops += scored * 2 * (sizes.value_flops + sizes.target_flops)
    calls = sizes.module_calls * (1 + misses.start) + misses.target
    return (
        Costs.SAVING
        + Costs.QUEUE / sizes.queue_length
        + sizes.snapshot_bytes * Costs.COPIED_BYTE
        + rows * (flops * sizes.flop_time + Costs.PROBE_ROW)
        + (calls + Costs.CALLS_FOR_INPUTS * misses.inputs) * Costs.MODULE_CALL
    )


def fixed_size(settings: Settings) -> int | None:
    return len(settings.fixed_transitions or ()) or settings.probe_size


def _training_time(sizes: Sizes) -> float:
    workload = sizes.workload
    return (
        workload.optimizers * (Costs.TRAINING_STEP + sizes.network_bytes * Costs.OPTIMIZED_BYTE)
        + (workload.rows + workload.env_steps) * sizes.value_flops * Costs.FLOP
        + workload.env_steps * Costs.ENV_STEP
    )


def _new_bytes(settings: Settings, sizes: Sizes, pace: Pace) -> float:
    """Memory that the monitor is the first to touch. Images fill the reservoir within seconds."""
    kept = min(pace.run * sizes.workload.env_steps * sizes.transition_bytes, DEFAULT_BYTES)
    queued = min(sizes.queue_length, 2 * ENOUGH_FOR_A_TAIL) * sizes.snapshot_bytes
    return queued + (0 if settings.eval_set else kept)


def _window_time(settings: Settings, sizes: Sizes) -> float:
    rows = fixed_size(settings) or COMPANION_ROWS
    a_pass = rows * sizes.value_flops * sizes.flop_time + Costs.MODULE_CALL
    return Costs.QUEUE + Costs.WINDOW + settings.companions * Costs.COMPANION_PASSES * a_pass
