"""What went wrong in a run, when it began, and what to try.

Raw interference spans many orders of magnitude between tasks, so no rule puts a threshold on it.
"""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from interference_monitor.results.history import latest_branch
from interference_monitor.results.windows import divergence_in

Table: TypeAlias = dict[str, np.ndarray]

COLLAPSED_BELOW = 0.5
"""Of the way from the worst earlier return to the best."""
DYING_ABOVE = 0.85
CONCENTRATED_ABOVE = 0.95
LAST_BLOCK_CONCENTRATED_ABOVE = 0.8
"""Lower, because the last block holds few of the weights and is charged last."""
TOO_NOISY = 0.5

_MIN_POINTS = 6
_RECENT_SHARE = 0.2
_GAIN_OVER_NOISE = 4
_LEAST_FALL = 0.4


@dataclass(frozen=True)
class Finding:
    kind: str
    timestep: int
    """When it began."""
    evidence: str
    advice: str

    @property
    def title(self) -> str:
        return self.kind.replace("_", " ").capitalize()

    def __str__(self) -> str:
        return f"{self.title} from timestep {self.timestep:,}: {self.evidence} {self.advice}"


def find(
    windows: Table,
    updates: Table,
    block_percentages: dict[str, float],
    greedy: Table | None,
    nonfinite_weights_at: int | None = None,
) -> list[Finding]:
    """The findings of one run, gravest first. Greedy returns, if enough, decide on collapse."""
    divergence, windows = (
        _divergence(windows, updates, nonfinite_weights_at),
        latest_branch(windows),
    )
    greedy = greedy and latest_branch(greedy)
    returns = (greedy, "greedy") if greedy and len(greedy["return"]) >= _MIN_POINTS else None
    found = [
        divergence,
        _collapse(*returns or (windows, "training")),
        _dying_units(windows),
        _concentration(windows, block_percentages),
        _low_confidence(windows),
    ]
    return [finding for finding in found if finding]


def relative_errors(windows: Table) -> tuple[np.ndarray, np.ndarray]:
    """The timesteps of the tail curve's positive points, and each one's error over its value."""
    if "tail" not in windows:
        return np.empty(0), np.empty(0)
    known = (windows["tail"] > 0) & np.isfinite(windows["stderr/tail"])
    return windows["timestep"][known], windows["stderr/tail"][known] / windows["tail"][known]


def _divergence(windows: Table, updates: Table, weights_at: int | None) -> Finding | None:
    names: list[str] = [name for name in ("timestep", "q", "q_low", "q_high") if name in windows]
    moments = [
        {name: windows[name][row] for name in names} for row in range(len(windows["timestep"]))
    ]
    broken = updates["timestep"][np.isnan(updates["accuracy_change"])]
    moments += [{"timestep": timestep, "nonfinite": 1} for timestep in broken[:1]]
    moments += [] if weights_at is None else [{"timestep": weights_at, "nonfinite": 1}]
    for moment in sorted(moments, key=lambda moment: moment["timestep"]):
        if evidence := divergence_in(moment):
            advice = "Lower the learning rate, or move the target network more slowly."
            return Finding("divergence", int(moment["timestep"]), evidence, advice)
    return None


def _collapse(table: Table, source: str) -> Finding | None:
    """The last fifth of the run has lost over half of a gain that was more than noise."""
    timesteps, returns = _known(table, "return")
    if len(returns) < _MIN_POINTS:
        return None
    smooth = np.convolve(returns, np.ones(2) / 2, mode="valid")
    peak = int(smooth.argmax())
    if peak == 0 and timesteps[0] <= 2 * (timesteps[1] - timesteps[0]):
        return None  # Nothing was learned: random actions just did better than the first policy.
    best, worst = smooth[peak], min(returns[: peak + 1].min(), smooth.min())
    last, after_peak = _recent(returns), returns[peak + 2 :]
    if len(after_peak) < 2:
        return None
    # Low returns from before the peak are a late rise, and no fall.
    recent = max(np.median(returns[-last:]), np.median(after_peak[-last:]))
    noise = np.median(np.abs(np.diff(returns)))
    limit = worst + COLLAPSED_BELOW * (best - worst)
    least = max(_GAIN_OVER_NOISE * noise, _LEAST_FALL * max(abs(best), abs(recent)))
    has_recovered = returns[-2:].min() >= limit
    if best - recent <= least or recent >= limit or has_recovered:
        return None
    return Finding(
        "collapse",
        int(timesteps[_start_of_last_stretch(returns < limit)]),
        f"the {source} return fell from {best:.4g} at timestep {timesteps[peak + 1]:,} "
        f"to {recent:.4g}.",
        "Lower the learning rate.",
    )


def _dying_units(windows: Table) -> Finding | None:
    found = []
    for column in (name for name in windows if name.startswith("dormant/")):
        timesteps, shares = _known(windows, column)
        now = np.median(shares[-_recent(shares) :]) if len(shares) else 0
        if now >= DYING_ABOVE:
            found.append((now, column, timesteps[_start_of_last_stretch(shares >= DYING_ABOVE)]))
    if not found:
        return None
    now, column, timestep = max(found)
    return Finding(
        "dying_units",
        int(timestep),
        f"{now:.0%} of the units of {column.removeprefix('dormant/')} are dormant.",
        "Lower the learning rate, or use an activation that cannot die, such as ELU.",
    )


def _concentration(windows: Table, percentages: dict[str, float]) -> Finding | None:
    if len(percentages) < 2 or len(windows["timestep"]) < _MIN_POINTS:
        return None
    block = max(percentages, key=percentages.__getitem__)
    total = np.sum([windows[f"block/{name}"] for name in percentages], axis=0)
    is_last = block == list(percentages)[-1]
    limit = LAST_BLOCK_CONCENTRATED_ABOVE if is_last else CONCENTRATED_ABOVE
    dominant = windows[f"block/{block}"] > limit * total
    if percentages[block] < 100 * limit or dominant.sum() < (total > 0).sum() / 2:
        return None
    return Finding(
        "concentration",
        int(windows["timestep"][dominant.argmax()]),
        f"block {block} did {percentages[block]:.0f}% of the harm.",
        "Give that block a lower learning rate.",
    )


def _low_confidence(windows: Table) -> Finding | None:
    timesteps, errors = relative_errors(windows)
    if not len(errors) or np.median(errors) <= TOO_NOISY:
        return None
    return Finding(
        "low_confidence",
        int(timesteps[(errors > TOO_NOISY).argmax()]),
        f"the tail curve is too noisy to read, with a typical error of {np.median(errors):.0%}.",
        "Raise probe_size, or lower measure_every.",
    )


def _known(table: Table, column: str) -> tuple[np.ndarray, np.ndarray]:
    values = table.get(column, np.full(len(table["timestep"]), np.nan))
    return table["timestep"][np.isfinite(values)], values[np.isfinite(values)]


def _recent(values: np.ndarray) -> int:
    return max(2, round(_RECENT_SHARE * len(values)))


def _start_of_last_stretch(holds: np.ndarray) -> int:
    """The index at which the last run of true values begins."""
    return int(np.flatnonzero(holds & ~np.append(False, holds[:-1]))[-1])
