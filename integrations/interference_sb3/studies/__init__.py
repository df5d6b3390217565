"""Trial functions for `interference-monitor study`. The built-in specs lie in `specs/`."""

from interference_sb3.studies.accuracy import compare_with_truth
from interference_sb3.studies.rehearsal import fine_tune
from interference_sb3.studies.steadiness import compare
from interference_sb3.studies.training import train

__all__ = ["compare", "compare_with_truth", "fine_tune", "train"]
