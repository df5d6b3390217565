"""What really happened to a run, from its greedy evaluations and from how it was built."""

import numpy as np

from benchmarks.findings.recipe import Setup
from benchmarks.findings.tasks import TASKS

# Shares of the way from a task's floor to its good return.
LEARNED, NOTHING = 0.2, 0.1
# Shares of what the run had gained.
FALL, DIP = 0.5, 1 / 3


def gains_of(setup: Setup, returns: list[float]) -> np.ndarray:
    task = TASKS[setup.task]
    return (np.array(returns) - task.floor) / (task.good - task.floor)


def outcome(setup: Setup, returns: list[float]) -> str:
    """One of "fault", "fall", "nothing", "borderline" and "healthy"."""
    if setup.gap or setup.loaded or max(setup.inputs, setup.rewards) >= 1_000:
        return "fault"
    gains = gains_of(setup, returns)
    # One evaluation alone does not count, unless it is a trained policy's first.
    held = np.median(np.lib.stride_tricks.sliding_window_view(gains[1:], 3), axis=1)
    held = np.append(gains[:1], held) if setup.earlier else held
    best = np.maximum.accumulate(held)
    lost = np.where(best >= LEARNED, 1 - held / best.clip(min=LEARNED), 0).max()
    if lost >= FALL:
        return "fall"
    if best[-1] < NOTHING:
        return "nothing"
    is_sound = best[-1] >= LEARNED and lost < DIP and not setup.fault
    return "healthy" if is_sound else "borderline"


def true_causes(setup: Setup, happened: str) -> set[str]:
    """With ordinary settings, only the algorithm or the run's length is left to blame."""
    if setup.fault:
        return {setup.fault}
    if happened == "fall":
        return {"FORGETTING", "IGNORED_ERRORS"}
    return {"SLOW_START", "NO_REWARD", "IGNORED_ERRORS"}


def late_return(returns: list[float]) -> float:
    return float(np.mean(returns[-(len(returns) // 2) :]))
