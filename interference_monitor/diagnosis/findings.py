"""What went wrong in a run, when it began, and what to try.

Raw interference spans many orders of magnitude between tasks, so no rule puts a threshold on it.
"""

from dataclasses import dataclass, replace

import numpy as np

from interference_monitor.diagnosis.returns import MIN_POINTS, Returns, known, last_fifth, since
from interference_monitor.results.history import RunInfo, Table, latest_branch
from interference_monitor.results.windows import divergence_in

CAUSES = ("bad_data", "bad_scale")
"""Other findings follow from these, and their own advice would not help."""
LIVE_KINDS = (*CAUSES, "started_over", "divergence", "dying_units", "collapse")
"""Those that are raised during training."""

DYING_ABOVE = 0.85
RUINOUS_SIZE = 1_000
RUNAWAY_FACTOR = 100
_HAVE_STEADY_FORM = ("A2C", "DQN", "PPO")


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
    windows: Table, info: RunInfo, returns: Returns | None, first_nan: int | None = None
) -> list[Finding]:
    """The findings of one run, causes first.

    :param first_nan: the timestep of the first measured update that was not finite, if known.
    """
    divergence, windows = _divergence(windows, info, first_nan), latest_branch(windows)
    found = [
        _bad_data(info),
        _bad_scale(windows, info),
        _started_over(info),
        divergence or _runaway_entropy(windows),
        _dying_units(windows),
        _collapse(returns, info) or _earlier_collapse(returns, info),
    ]
    findings = [finding for finding in found if finding]
    if findings and findings[0].kind in CAUSES:
        follows = f"This probably follows from the {findings[0].title.lower()}."
        return [
            replace(f, advice=follows) if f.kind not in (*CAUSES, "started_over") else f
            for f in findings
        ]
    return findings


def _bad_data(info: RunInfo) -> Finding | None:
    if not (seen := info.incidents.get("bad_data")):
        return None
    return Finding(
        "bad_data",
        seen["timestep"],
        f"the environment gave NaN or infinity in its {seen['field'].removeprefix('next_')}.",
        "Mend the environment. `VecCheckNan(env, raise_exception=True)` stops at that step.",
    )


def _bad_scale(windows: Table, info: RunInfo) -> Finding | None:
    found = []
    for column, what in (("input_size", "inputs"), ("reward_size", "rewards")):
        timesteps, sizes = known(windows, column)
        if (ruinous := sizes >= RUINOUS_SIZE).any():
            found.append((timesteps[ruinous.argmax()], f"{what} of size {sizes[ruinous][0]:.2g}"))
    if not found:
        return None
    is_wrapped = info.setup.get("normalised") == "True"
    return Finding(
        "bad_scale",
        int(min(found)[0]),
        f"the network gets {' and '.join(text for _, text in found)}, where about 1 suits it.",
        "Give VecNormalize `norm_obs=True, norm_reward=True`."
        if is_wrapped
        else "Train on `VecNormalize(make_vec_env(...))`.",
    )


def _started_over(info: RunInfo) -> Finding | None:
    if not (seen := info.incidents.get("started_over")):
        return None
    return Finding(
        "started_over",
        seen["timestep"],
        f"the model had trained before, but learn() counted from 0 again, so exploration went from "
        f"{seen['before']:.0%} back to {seen['after']:.0%} random actions.",
        "To go on where it stopped, call `learn(..., reset_num_timesteps=False)`.",
    )


def _divergence(windows: Table, info: RunInfo, first_nan: int | None) -> Finding | None:
    names: list[str] = [
        name for name in ("timestep", "nonfinite", "q", "q_low", "q_high") if name in windows
    ]
    moments = [
        {name: windows[name][row] for name in names} for row in range(len(windows[names[0]]))
    ]
    for timestep in (first_nan, info.incidents.get("nonfinite_weights", {}).get("timestep")):
        moments += [] if timestep is None else [{"timestep": timestep, "nonfinite": 1}]
    for moment in sorted(moments, key=lambda moment: moment["timestep"]):
        if evidence := divergence_in(moment):
            advice = "Move the target network more slowly, or else lower the learning rate."
            return Finding("divergence", int(moment["timestep"]), evidence, advice)
    return None


def _runaway_entropy(windows: Table) -> Finding | None:
    """Q's range grows with SAC's α, so Q can follow it anywhere and stay inside."""
    timesteps, alphas = known(windows, "ent_coef")
    rewards = known(windows, "reward_size")[1].max(initial=0)
    # SB3 starts it at 1. A fixed one never counts.
    away = alphas > RUNAWAY_FACTOR * max(rewards, 1)
    if not (len(alphas) and away[-1] and alphas[-1] > alphas[0]):
        return None
    return Finding(
        "divergence",
        int(since(timesteps, away)),
        f"the entropy coefficient has grown to {alphas[-1]:.2g}, beside rewards of {rewards:.2g}.",
        "Set a fixed one, such as `ent_coef=0.1`.",
    )


def _dying_units(windows: Table) -> Finding | None:
    found = []
    for column in (name for name in windows if name.startswith("dormant/")):
        timesteps, shares = known(windows, column)
        if len(shares) >= MIN_POINTS and (now := np.median(last_fifth(shares))) >= DYING_ABOVE:
            found.append((now, column, since(timesteps, shares >= DYING_ABOVE)))
    if not found:
        return None
    now, column, timestep = max(found)
    return Finding(
        "dying_units",
        int(timestep),
        f"{now:.0%} of the units of {column.removeprefix('dormant/')} are dormant.",
        "Lower the learning rate.",
    )


def _against_falls(info: RunInfo) -> str:
    algorithm = info.setup.get("algorithm")
    if algorithm in _HAVE_STEADY_FORM and "remedies" not in info.setup:
        return f"Change the import to `from interference_sb3.steady import {algorithm}`."
    return "Lower the learning rate."


def _collapse(returns: Returns | None, info: RunInfo) -> Finding | None:
    if returns is None or (fall := returns.lasting_fall()) is None:
        return None
    evidence = (
        f"the {returns.source} return fell from {fall.best:.4g} at timestep {fall.best_at:,} "
        f"to {fall.recent:.4g}."
    )
    return Finding("collapse", fall.since, evidence, _against_falls(info))


def _earlier_collapse(returns: Returns | None, info: RunInfo) -> Finding | None:
    """One that was raised during training stands until the return has made up half of the fall."""
    if returns is None or not (raised := info.raised.get("collapse")):
        return None
    is_after = returns.timesteps >= raised["timestep"]
    if is_after.all() or not is_after.any():  # Training has counted from 0 again.
        return None
    halfway = (returns.values[~is_after].max() + returns.values[is_after].min()) / 2
    if returns.last < halfway:
        return Finding("collapse", raised["timestep"], raised["evidence"], _against_falls(info))
    evidence = f"{raised['evidence']} It has come back to {returns.last:.4g}."
    advice = "Keep the best checkpoint with `EvalCallback`, since the last may be a poor one."
    return Finding("setback", raised["timestep"], evidence, advice)
