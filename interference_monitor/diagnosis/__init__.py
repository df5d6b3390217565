"""What a history says about a run."""

from interference_monitor.diagnosis.findings import Finding
from interference_monitor.diagnosis.summary import Summary, summarise

__all__ = ["Finding", "Summary", "summarise"]
