"""Things about a run that the user should know."""

from dataclasses import dataclass

import numpy as np

from interference_monitor.history import History

TOO_NOISY = 0.5


@dataclass(frozen=True)
class Finding:
    kind: str
    timestep: int
    """When it began."""
    evidence: str
    advice: str

    def __str__(self) -> str:
        title = self.kind.replace("_", " ").capitalize()
        return f"{title} from timestep {self.timestep:,}: {self.evidence} {self.advice}"


def find(history: History) -> list[Finding]:
    return [found for rule in (_divergence, _low_confidence) if (found := rule(history))]


def relative_errors(history: History) -> tuple[np.ndarray, np.ndarray]:
    """The timesteps of the tail curve's positive points, and each one's error over its value."""
    windows = history.windows
    if "tail" not in windows:
        return np.empty(0), np.empty(0)
    known = (windows["tail"] > 0) & np.isfinite(windows["stderr/tail"])
    return windows["timestep"][known], windows["stderr/tail"][known] / windows["tail"][known]


def _divergence(history: History) -> Finding | None:
    updates = history.updates
    broken = np.isnan(updates["accuracy_change"])
    if not broken.any():
        return None
    return Finding(
        "divergence",
        int(updates["timestep"][broken.argmax()]),
        f"values or targets were NaN or infinite in {broken.sum():,} measured updates, "
        "which the figures above leave out.",
        "Lower the learning rate, and check the environment for NaN.",
    )


def _low_confidence(history: History) -> Finding | None:
    timesteps, errors = relative_errors(history)
    if not len(errors) or np.median(errors) <= TOO_NOISY:
        return None
    return Finding(
        "low_confidence",
        int(timesteps[(errors > TOO_NOISY).argmax()]),
        f"the tail curve is too noisy to read, with a typical error of {np.median(errors):.0%}.",
        "Raise `probe_size` or `window`, or lower `measure_every`.",
    )
