"""What went wrong in a run, and when. docs/reading.md has the rules in words.

Raw interference spans many orders of magnitude between tasks, so no rule puts a threshold on it.
"""

from typing import NamedTuple

import numpy as np

from interference_monitor.diagnosis.case import Case
from interference_monitor.diagnosis.divergence import divergence_in, is_diverged
from interference_monitor.diagnosis.returns import known, lately, since

RUINOUS_SIZE = 1_000
RUNAWAY_FACTOR = 100
DYING_ABOVE = 0.85
SATURATED_ABOVE = 0.97
HARDLY = 0.02
"""A share of the actions, or of their range."""
NO_SPREAD = 0.003
FRAGILE_ABOVE = 0.08
RARE_OVER_MEDIAN = 30
HUBER_LIMIT = 1.0
# The sizes that are blamed once something has gone wrong.
_SUITABLE = {"input_size": ("inputs", 0.01, 50), "reward_size": ("rewards", 0.002, 100)}


class Symptom(NamedTuple):
    kind: str
    timestep: int
    evidence: str
    may_pass: bool = False
    """Healthy runs go through it too, so it is raised only after a wait."""
    needs_the_end: bool = False
    """A slow starter looks the same, so it is raised only when training ends."""


def symptoms_of(case: Case) -> list[Symptom]:
    """In the order in which one leads to another."""
    outcome = _fall(case) or _no_learning(case)
    inner = _of_the_network(case)
    given = [_bad_data(case), _bad_scale(case, bool(outcome) or any(inner)), _started_over(case)]
    if not any(given + inner):
        inner.append(_ignored_errors(case, has_cost=bool(outcome)))
    return [symptom for symptom in (*given, *inner, outcome) if symptom]


def live_symptoms_of(case: Case) -> list[Symptom]:
    """A quicker `symptoms_of` that leaves out some which need the end of training."""
    given = _bad_data(case), _bad_scale(case, is_sick=False), _started_over(case)
    return [symptom for symptom in (*given, *_of_the_network(case), _fall(case)) if symptom]


def _of_the_network(case: Case) -> list[Symptom | None]:
    return [_divergence(case) or _runaway_entropy(case), _dying_units(case), _stuck_policy(case)]


def _bad_data(case: Case) -> Symptom | None:
    seen = case.info.incidents.get("bad_data")
    if not seen or seen["field"] == "actions":
        return None
    field = seen["field"].removeprefix("next_")
    evidence = f"the environment gave NaN or infinity in its {field}."
    return Symptom("bad_data", seen["timestep"], evidence)


def bad_sizes(case: Case, is_sick: bool = True) -> dict[str, tuple[int, float]]:
    """For "inputs" and "rewards", if their size is bad: from which timestep, and that size."""
    found = {}
    for column, (what, low, high) in _SUITABLE.items():
        timesteps, sizes = known(case.windows, column)
        if (ruinous := sizes >= RUINOUS_SIZE).any():
            found[what] = int(timesteps[ruinous][0]), float(sizes[ruinous][0])
        elif is_sick and len(sizes) and (np.median(sizes) >= high or 0 < sizes.max() <= low):
            found[what] = int(timesteps[0]), float(np.median(sizes))
    return found


def _bad_scale(case: Case, is_sick: bool) -> Symptom | None:
    if not (found := bad_sizes(case, is_sick)):
        return None
    sizes = " and ".join(f"{what} of size {_rough(size)}" for what, (_, size) in found.items())
    evidence = f"the network gets {sizes}, where about 1 suits it."
    is_ruinous = bool(bad_sizes(case, is_sick=False))
    return Symptom("bad_scale", min(found.values())[0], evidence, needs_the_end=not is_ruinous)


def _started_over(case: Case) -> Symptom | None:
    if not (seen := case.info.incidents.get("started_over")):
        return None
    resets = []
    if "before" in seen:
        resets.append(
            f"learn() counted from 0 again, so exploration went from {seen['before']:.0%} back to "
            f"{seen['after']:.0%} random actions"
        )
    if "new_statistics" in seen:
        resets.append(
            "its VecNormalize is a new one, so the network gets other inputs than it knew"
        )
    evidence = f"the model had trained before, but {', and '.join(resets)}."
    return Symptom("started_over", seen["timestep"], evidence)


def _divergence(case: Case) -> Symptom | None:
    windows, incidents = case.all_windows, case.info.incidents
    rows = np.flatnonzero(is_diverged(windows))
    first = [rows[windows["timestep"][rows].argmin()]] if len(rows) else []
    moments = [{name: column[row] for name, column in windows.items()} for row in first]
    nans = [case.first_nan, incidents.get("nonfinite_weights", {}).get("timestep")]
    if incidents.get("bad_data", {}).get("field") == "actions":  # They come from the policy.
        nans.append(incidents["bad_data"]["timestep"])
    moments += [{"timestep": timestep, "nonfinite": 1} for timestep in nans if timestep is not None]
    moment = min(moments, key=lambda moment: moment["timestep"], default=None)
    if moment is None or not (evidence := divergence_in(moment)):
        return None
    return Symptom("divergence", int(moment["timestep"]), evidence)


def _runaway_entropy(case: Case) -> Symptom | None:
    """Q's range grows with SAC's α, so Q can follow it anywhere and stay inside."""
    timesteps, alphas = known(case.windows, "ent_coef")
    if not len(alphas):
        return None
    rewards = np.fmax(case.largest("reward_size"), 0)
    away = alphas > RUNAWAY_FACTOR * max(rewards, 1)  # SB3 starts it at 1.
    if not (away[-1] and np.isnan(case.setting("ent_coef"))):
        return None
    evidence = f"`ent_coef` has grown to {_rough(alphas[-1])}, beside rewards of {_rough(rewards)}."
    return Symptom("divergence", since(timesteps, away), evidence)


def _dying_units(case: Case) -> Symptom | None:
    layers = {name: lately(case.windows, name) for name in case.windows if "dormant/" in name}
    if not (dying := [name for name, share in layers.items() if share >= DYING_ABOVE]):
        return None
    worst = max(dying, key=layers.__getitem__)
    timesteps, shares = known(case.windows, worst)
    layer = worst.removeprefix("dormant/")
    evidence = f"{layers[worst]:.0%} of the units of the layer {layer} hardly ever fire."
    return Symptom("dying_units", since(timesteps, shares >= DYING_ABOVE), evidence, may_pass=True)


def _stuck_policy(case: Case) -> Symptom | None:
    """A policy that has solved its task may be sure of itself, at its bounds and at rest."""
    if not (signs := _signs_of_being_stuck(case)):
        return None
    is_poor = case.is_flat or (case.fall is not None and not case.fall.is_made_up)
    is_moving = lately(case.windows, "actor/drift") >= HARDLY
    if not (is_poor or ("variety" in signs and not case.why_too_short)):
        return None
    if len(signs) < 1 + is_moving:
        return None
    name, (limit, _) = next(iter(signs.items()))
    timesteps, values = known(case.windows, f"actor/{name}")
    evidence = "; ".join(text for _, text in signs.values()) + "."
    return Symptom(
        "stuck_policy",
        since(timesteps, values >= limit if name == "saturation" else values < limit),
        evidence if is_poor else f"{evidence} That is right only if one action is always the best.",
        may_pass=True,
        needs_the_end=name in ("variety", "drift"),
    )


def _signs_of_being_stuck(case: Case) -> dict[str, tuple[float, str]]:
    """For each of the actor's signals that is past its limit: that limit, and the evidence."""
    saturation, spread, entropy, variety, drift = (
        lately(case.windows, f"actor/{name}")
        for name in ("saturation", "spread", "entropy", "variety", "drift")
    )
    signs = {}
    if saturation >= SATURATED_ABOVE:
        signs["saturation"] = SATURATED_ABOVE, f"{saturation:.0%} of the actions are at a bound"
    elif spread < NO_SPREAD:
        signs["spread"] = NO_SPREAD, f"the policy hardly explores, at an entropy of {entropy:.2g}"
    if case.largest("actor/drift") < HARDLY / 4 and not case.largest("policy_churn") > HARDLY:
        return signs  # It never set out, so it has not got stuck.
    if not case.has_continuous_actions and variety < HARDLY:
        signs["variety"] = HARDLY, f"one action is picked in {1 - variety:.0%} of the states"
    # A policy may use a small part of a wide range. Its noise is then as small.
    elif variety < (limit := float(np.fmin(HARDLY, np.maximum(spread / 4, HARDLY / 100)))):
        signs["variety"] = limit, f"the action varies by {variety:.1%} of its range between states"
    if drift < HARDLY / 100:
        signs["drift"] = HARDLY / 100, "updates no longer change any action"
    return signs


def _ignored_errors(case: Case, has_cost: bool) -> Symptom | None:
    """Many good runs have them, so they count only if the return or the policy suffers."""
    setup, windows = case.info.setup, case.windows
    has_squared_loss = case.algorithm in ("FQI", "API") or "squared_loss" in setup.get(
        "remedies", ""
    )
    if "exploration" not in windows or has_squared_loss:
        return None
    timesteps, rare = known(windows, "td_error/rare")
    usual = known(windows, "td_error/median")[1]
    ignored = rare > np.maximum(RARE_OVER_MEDIAN * usual, 5 * HUBER_LIMIT)
    churn = lately(windows, "policy_churn")
    if not (2 * ignored.sum() > len(ignored) and (has_cost or churn >= FRAGILE_ABOVE)):
        return None
    ends = np.sqrt(lately(windows, "squared_td_error/terminal"))
    size = lately(windows, "td_error/rare")
    median = lately(windows, "td_error/median")
    evidence = (
        f"1% of the transitions have TD errors of about {size:.3g}, and most have {median:.2g}."
    )
    if ends > size / 3:
        evidence += f" Those that end an episode have {ends:.3g}."
    if churn >= FRAGILE_ABOVE:
        evidence += f" One update changes {churn:.0%} of the greedy actions."
    return Symptom("ignored_errors", int(timesteps[ignored.argmax()]), evidence, needs_the_end=True)


def _fall(case: Case) -> Symptom | None:
    if (fall := case.fall) is None:
        return None
    is_counted = fall.source == "training" and case.training.least_episodes > 1
    counts = " (means of {:,} and {:,} episodes)".format(*fall.episodes) if is_counted else ""
    evidence = (
        f"the {fall.source} return fell from {fall.best:.4g} at timestep {fall.best_at:,} to "
        f"{fall.worst:.4g}{counts}, where chance explains about {_rough(2 * fall.error)}."
    )
    windows = case.windows
    if "q_high" in windows:
        is_near = fall.best_at <= windows["timestep"]
        excess = np.where(is_near & (windows["timestep"] <= fall.since), windows["q"], np.nan)
        above = excess > windows["q_high"] + 0.02 * (windows["q_high"] - windows["q_low"])
        if above.any():
            q, high = (windows[name][above][-1] for name in ("q", "q_high"))
            evidence += (
                f" Just before, mean Q was {q:.4g}, above the {high:.3g} that rewards allow."
            )
    if fall.is_made_up:
        return Symptom("setback", fall.since, f"{evidence} It has come back to {fall.last:.4g}.")
    has_moved = abs(fall.last - fall.worst) > (fall.best - fall.worst) / 20
    now = f" It is now {fall.last:.4g}." if has_moved else ""
    return Symptom("collapse", fall.since, evidence + now, may_pass=True)


def _no_learning(case: Case) -> Symptom | None:
    if not case.is_flat:
        return None
    if case.why_too_short:  # So it is one from an earlier `learn()`.
        return Symptom("no_learning", 0, case.info.raised["no_learning"]["evidence"])
    course = case.training if case.training.points >= 3 else case.evaluated
    (first, last), error = course.ends.mean, float(np.hypot(*course.ends.error))
    evidence = (
        f"nearly every episode had the same return, {np.median(course.means):.4g}."
        if course.is_constant
        else f"the {course.source} return was {first:.4g} in the first fifth and {last:.4g} in the "
        f"last, where chance explains about {_rough(2 * error)}."
    )
    return Symptom("no_learning", 0, evidence, needs_the_end=True)


def _rough(number: float) -> str:
    """
    >>> _rough(123.4), _rough(0.01234), _rough(1234567)
    ('120', '0.012', '1.2e+06')
    """
    return f"{float(f'{number:.2g}'):,g}"
