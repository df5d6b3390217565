"""Findings, raised once each while training goes on."""

from interference_monitor.diagnosis.findings import LIVE_KINDS, Finding, find
from interference_monitor.diagnosis.returns import Returns
from interference_monitor.results.history import History

_LOOKS_PER_LENGTH = 50


def is_time_to_look(history: History) -> bool:
    """A look reads every window, so a long run gets one each time that it has grown by 2%."""
    return history.window_count % max(1, history.window_count // _LOOKS_PER_LENGTH) == 0


def new_findings(history: History, greedy: History | None) -> list[Finding]:
    """Those that have not been raised before. `history` notes that they now are."""
    windows, info = history.windows, history.info
    found = find(windows, info, Returns.of(windows, greedy.evaluations if greedy else None))
    new = [f for f in found if f.kind in LIVE_KINDS and f.kind not in info.raised]
    raised = {f.kind: {"timestep": f.timestep, "evidence": f.evidence} for f in new}
    history.describe(raised=info.raised | raised, diverged=info.diverged or "divergence" in raised)
    return new
