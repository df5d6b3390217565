"""What a history says about a run."""

from interference_monitor.diagnosis.causes import Cause
from interference_monitor.diagnosis.changes import Change
from interference_monitor.diagnosis.findings import LIVE_KINDS, Finding
from interference_monitor.diagnosis.runs import plot
from interference_monitor.diagnosis.summary import Summary, summarise

__all__ = ["LIVE_KINDS", "Cause", "Change", "Finding", "Summary", "plot", "summarise"]
