"""Findings, raised once each while training goes on."""

from interference_monitor.diagnosis.case import Case
from interference_monitor.diagnosis.findings import Finding, story_of
from interference_monitor.diagnosis.symptoms import Symptom, live_symptoms_of, symptoms_of
from interference_monitor.results.history import History

WAIT_SHARE = 0.2
WAIT_WINDOWS = 3
_LOOKS_PER_LENGTH = 20


def is_time_to_look(history: History) -> bool:
    """A long run gets a look each time that it has grown by 5%."""
    return history.window_count % max(1, history.window_count // _LOOKS_PER_LENGTH) == 0


def new_findings(history: History, greedy: History | None, has_ended: bool) -> list[Finding]:
    """Those that have not been raised before. `history` notes that they now are."""
    case, info = Case(history, greedy), history.info

    def is_due(symptom: Symptom) -> bool:
        return symptom.kind not in info.raised and (has_ended or _is_ripe(symptom, case))

    if not (has_ended or any(map(is_due, live_symptoms_of(case)))):
        return []
    symptoms = symptoms_of(case)
    is_new = list(map(is_due, symptoms))
    if not any(is_new):
        return []
    new = [finding for finding, keep in zip(story_of(case, symptoms), is_new, strict=True) if keep]
    raised = {f.kind: {"timestep": f.timestep, "evidence": f.evidence} for f in new}
    if case.fall and new[-1].kind in ("collapse", "setback"):
        raised[new[-1].kind]["fall"] = case.fall._asdict()
    history.describe(raised=info.raised | raised, diverged=info.diverged or "divergence" in raised)
    return new


def _is_ripe(symptom: Symptom, case: Case) -> bool:
    """What may pass must have lasted for a fifth of the run so far, and for three windows."""
    if symptom.needs_the_end or not symptom.may_pass:
        return not symptom.needs_the_end
    steps = case.windows["timestep"]
    later = steps[steps >= symptom.timestep]
    has_lasted = len(later) and later[-1] - symptom.timestep >= WAIT_SHARE * (steps[-1] - steps[0])
    return bool(has_lasted and len(later) >= WAIT_WINDOWS)
