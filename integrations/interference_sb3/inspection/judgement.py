"""Puts what checkpoints show into the form of a run's history, for the summary's own rules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from interference_monitor import History, grouped
from interference_monitor.diagnosis import Cause, Finding, summarise
from interference_sb3.inspection.files import reading
from interference_sb3.inspection.results import CheckpointFinding, CheckpointSummary
from interference_sb3.inspection.saved import Saved
from interference_sb3.internals import was_resumed

_LAST_EPISODES = 10
_CAN_END_IN_NAN = (Cause.BAD_DATA, Cause.BAD_SCALE, Cause.HIGH_RATE)


@dataclass(frozen=True)
class Evidence:
    """Of one checkpoint."""

    saved: Saved
    at_random: np.ndarray
    greedy: np.ndarray | None
    """Returns. None if the weights are not finite, and so cannot act."""
    bad_data: str | None
    """What the environment gave as NaN or infinity in those episodes."""
    trial: History
    notes: Sequence[str]

    @property
    def timestep(self) -> int:
        return self.saved.timestep

    @property
    def moments(self) -> tuple[float, float]:
        """The rules trust only what holds for two points, so a checkpoint is entered as two."""
        return self.timestep, self.timestep + 0.5

    def continues(self, earlier: Evidence) -> bool:
        """With the same settings, and from one `learn()` or resumed in the same folder."""
        ours, theirs = self.saved, earlier.saved
        is_neighbour = ours.files.model.resolve().parent == theirs.files.model.resolve().parent
        return self.trial.info.setup == earlier.trial.info.setup and (
            ours.fields.get("start_time") == theirs.fields.get("start_time")
            or (is_neighbour and self.timestep > earlier.timestep and was_resumed(ours.fields))
        )


def judge(now: Evidence, earlier: Sequence[Evidence]) -> CheckpointSummary:
    """`earlier` has checkpoints of the same run, in the order of time."""
    run = [*{e.timestep: e for e in earlier if e.timestep < now.timestep}.values(), now]
    summary = summarise(_history(run), _evaluations(run))
    own = summarise(now.trial)
    findings = [_reworded(finding, now) for finding in summary.findings]
    summary = replace(
        summary,
        q=own.q,
        policy_churn=own.policy_churn,
        relative_error=None,
        findings=findings,
        too_short=_doubt(now, summary.too_short),
    )
    return CheckpointSummary(
        **vars(summary),
        random_return=float(now.at_random.mean()),
        training_returns=[value for _, value in now.saved.episodes],
        greedy_return=None if now.greedy is None else float(now.greedy.mean()),
        trial_updates=now.trial.info.updates,
        buffer=now.saved.files.buffer,
        is_alone=len(run) == 1,
    )


def _history(run: Sequence[Evidence]) -> History:
    """Random actions stand for the start of training, and a trial for the moment of its file."""
    now, trial = run[-1], run[-1].trial
    incidents = {
        kind: facts | {"timestep": evidence.timestep}
        for evidence in reversed(run)
        for kind, facts in (evidence.trial.info.incidents | _saved_incidents(evidence)).items()
    }
    info = replace(trial.info, timestep=now.timestep, incidents=incidents, raised={})
    updates = now.saved.gradient_steps or trial.info.updates
    history = History(replace(info, updates=updates, notes=list(now.notes), was_pretrained=False))
    packed = trial.packed_updates()
    packed["timestep"] = now.timestep
    history.add_updates(packed)
    history.add_episodes(
        grouped([(0, value) for value in now.at_random], earlier=len(now.at_random))
    )
    seen_until = 0
    for evidence in run:
        new = [episode for episode in evidence.saved.episodes if episode[0] > seen_until]
        history.add_episodes(grouped(new, earlier=0))
        seen_until = evidence.timestep
        if evidence.trial.window_count:
            columns = {name: values[-1] for name, values in evidence.trial.windows.items()}
            columns.pop("return", None)
            for timestep in evidence.moments:
                history.add_window(columns | {"timestep": timestep}, None)
    return history


def _evaluations(run: Sequence[Evidence]) -> History:
    now = run[-1]
    played: list[tuple[Sequence[float], np.ndarray]] = [((0, 0.1, 0.2), now.at_random)]
    played += [((timestep,), returns) for timestep, returns in _zoos_evaluations(now.saved)]
    played += [(e.moments, e.greedy) for e in run if e.greedy is not None]
    rows: dict[float, dict[str, float]] = {}
    for moments, returns in played:
        each = len(returns) / len(moments)  # The points of one evaluation share its episodes.
        error = returns.std(ddof=1) / each**0.5 if len(returns) > 1 else np.nan
        rows |= {moment: {"return": returns.mean(), "stderr/return": error} for moment in moments}
    history = History()
    for timestep in sorted(rows):
        history.add_evaluation({"timestep": timestep} | rows[timestep])
    return history


def _zoos_evaluations(saved: Saved) -> Iterator[tuple[int, np.ndarray]]:
    path = saved.files.model.with_name("evaluations.npz")
    if saved.files.zoo and path.is_file():
        with reading(path, "RL Zoo's evaluations"), np.load(path) as archive:
            rows = list(zip(archive["timesteps"].tolist(), archive["results"], strict=True))
        yield from (row for row in rows if row[0] < saved.timestep)


def _saved_incidents(evidence: Evidence) -> dict[str, dict[str, object]]:
    incidents: dict[str, dict[str, object]] = {}
    if evidence.greedy is None:
        incidents["nonfinite_weights"] = {}
    is_own_fault = evidence.greedy is None and evidence.saved.can_act_on_nan
    if field := evidence.bad_data or (not is_own_fault and evidence.saved.nonfinite_field):
        incidents["bad_data"] = {"field": field}
    return incidents


def _reworded(finding: Finding, now: Evidence) -> Finding:
    """Where the rules' words assume that the whole run was seen."""
    finding = CheckpointFinding(**vars(finding))
    if finding.kind == "no_learning" and now.greedy is not None:
        evidence = (
            f"the greedy policy gets {now.greedy.mean():.4g}, and random actions get "
            f"{now.at_random.mean():.4g}. It never learned, or has lost all that it had."
        )
        return replace(finding, evidence=evidence)
    if now.greedy is None and finding.blames not in _CAN_END_IN_NAN:
        return replace(
            finding,
            blames=Cause.BAD_DATA,
            cause="The file does not show where the NaN came from. With settings like these, it "
            "is most likely to be the environment.",
            advice="Train on `VecCheckNan(vec_env, raise_exception=True)`, which stops there.",
            change=None,
        )
    return finding


def _doubt(now: Evidence, of_the_rules: str | None) -> str | None:
    """A model that plays far worse than it last trained may have the wrong environment."""
    trained = np.array([value for _, value in now.saved.episodes[-_LAST_EPISODES:]])
    if now.greedy is None or len(trained) < 2:
        return of_the_rules
    error = max(part.std() / len(part) ** 0.5 for part in (trained, now.greedy, now.at_random))
    gain, loss = trained.mean() - now.at_random.mean(), trained.mean() - now.greedy.mean()
    if min(gain, loss) <= 4 * error or loss < 0.75 * gain:
        return of_the_rules
    is_unknown = now.saved.had_vecnormalize is None and not now.saved.files.vecnormalize
    return (
        f"it gets {now.greedy.mean():.4g} here, but {trained.mean():.4g} in its last training "
        "episodes. Its last updates may have harmed it, or it relies on its random actions, or "
        f"this is not the environment of training{', with its VecNormalize' * is_unknown}."
    )
