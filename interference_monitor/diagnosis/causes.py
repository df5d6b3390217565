"""Why a run went wrong, and what to change. No setting is blamed in a run that shows no symptom.

The limits on settings lie well outside the ranges that RL Zoo uses on any task.
"""

from collections.abc import Collection
from enum import StrEnum
from typing import NamedTuple

from interference_monitor.diagnosis import changes
from interference_monitor.diagnosis.case import Case
from interference_monitor.diagnosis.changes import Change
from interference_monitor.diagnosis.symptoms import bad_sizes

HIGH_RATE, LOW_RATE = 7e-3, 1.5e-5
LOW_GAMMA = 0.8
WIDE_CLIP, MANY_EPOCHS = 0.6, 40
HIGH_ENTROPY_BONUS = 0.2
FEW_SYNCS, SHORT_LAG = 10, 10

# By an argument that tells the family: PPO's, the other on-policy ones', and DQN's.
_USUAL_RATE = {"clip_range": 3e-4, "gae_lambda": 7e-4, "exploration_fraction": 5e-4}


class Cause(StrEnum):
    BAD_DATA = "bad data"
    BAD_SCALE = "bad scale"
    STARTED_OVER = "started over"
    HIGH_RATE = "learning rate too high"
    LOW_RATE = "learning rate too low"
    LOOSE_UPDATES = "updates too free"
    FAST_TARGET = "target moves too fast"
    SLOW_TARGET = "target moves too slowly"
    SHORT_HORIZON = "gamma too low"
    TOO_RANDOM = "entropy bonus too high"
    NO_REWARD = "too little exploration"
    OTHER_TASK = "training on another task"
    IGNORED_ERRORS = "large errors are ignored"
    FORGETTING = "updates undo earlier ones"
    SLOW_START = "slow start"

    def __str__(self) -> str:
        return self.value


class Suspect(NamedTuple):
    cause: Cause
    reason: str
    advice: str
    change: Change


Kinds = Collection[str]


def suspects(case: Case, kinds: Kinds) -> list[Suspect]:
    """For a run with symptoms of these kinds: at least one, the likeliest first."""
    # After NaN nothing else can be judged, and a warning at the start says nothing of the settings.
    has_suffered = "bad_data" not in kinds and set(kinds) - {"bad_scale", "started_over"}
    rules = _OF_THE_DATA + _OF_THE_SETTINGS if has_suffered else _OF_THE_DATA
    found = [suspect for rule in rules if (suspect := rule(case, kinds))]
    return found or [_other_task(case) or _no_reward(case, kinds) or _the_algorithm(case, kinds)]


def _bad_data(case: Case, kinds: Kinds) -> Suspect | None:
    if "bad_data" not in kinds:
        return None
    finite = "np.nan_to_num(x, posinf=0, neginf=0)"
    if case.info.incidents["bad_data"]["field"] == "rewards":
        wrapper = f"TransformReward(env, lambda x: {finite})"
    elif "MultiInput" in case.info.setup.get("policy", ""):
        wrapper = (
            f"TransformObservation(env, lambda d: {{k: {finite} for k, x in d.items()}}, None)"
        )
    else:
        wrapper = f"TransformObservation(env, lambda x: {finite}, None)"
    return Suspect(
        Cause.BAD_DATA,
        "One such number spreads to all weights.",
        "Mend the environment; `VecCheckNan(vec_env, raise_exception=True)` stops at that step. "
        "Until then, replace such numbers.",
        changes.code(
            case, "import gymnasium as gym", changes.NUMPY, lines=(f"env = gym.wrappers.{wrapper}",)
        ),
    )


def _bad_scale(case: Case, kinds: Kinds) -> Suspect | None:
    if "bad_scale" not in kinds:
        return None
    reason = "Initial weights, learning rates and entropy bonuses all assume numbers of about 1."
    parts = bad_sizes(case)
    advice = f"Normalise the {' and '.join(parts)} with VecNormalize."
    if case.was_pretrained and "inputs" in parts:
        advice += " The model must then be trained anew."
    return Suspect(Cause.BAD_SCALE, reason, advice, changes.normalised(case, parts))


def _started_over(case: Case, kinds: Kinds) -> Suspect | None:
    if "started_over" not in kinds:
        return None
    seen = case.info.incidents["started_over"]
    loading = 'vec_env = VecNormalize.load("vecnormalize.pkl", vec_env)'
    return Suspect(
        Cause.STARTED_OVER,
        "A saved model holds neither VecNormalize's statistics nor a replay buffer, and learn() "
        "starts every schedule again unless it is told not to.",
        "Load all that you saved with the model, and go on where it stopped.",
        changes.code(
            case,
            lines=(loading,) * ("new_statistics" in seen),
            learn={"reset_num_timesteps": "False"} if "before" in seen else {},
        ),
    )


def _rate(case: Case, _: Kinds) -> Suspect | None:
    rate = case.learning_rate
    usual = next((usual for key, usual in _USUAL_RATE.items() if key in case.info.setup), 1e-3)
    # Plain gradient descent takes far higher rates than Adam, and a resumed schedule may be ending.
    is_high = rate > HIGH_RATE and "SGD" not in case.info.setup.get("optimizer_class", "")
    if not (is_high or (rate < LOW_RATE and not case.was_pretrained)):
        return None
    return Suspect(
        Cause.HIGH_RATE if is_high else Cause.LOW_RATE,
        f"The learning rate is {rate:.2g}, where about {usual:g} is usual.",
        f"{'Lower' if is_high else 'Raise'} the learning rate.",
        changes.arguments(case, learning_rate=usual),
    )


def _loose_updates(case: Case, _: Kinds) -> Suspect | None:
    clip, epochs = case.setting("clip_range"), case.setting("n_epochs")
    if not (clip > WIDE_CLIP or epochs > MANY_EPOCHS):
        return None
    setting = f"`clip_range={clip:g}`" if clip > WIDE_CLIP else f"`n_epochs={epochs:g}`"
    return Suspect(
        Cause.LOOSE_UPDATES,
        f"With {setting}, one rollout can move the policy far from the one that collected it.",
        "Keep each update smaller.",
        changes.arguments(case, clip_range=0.2)
        if clip > WIDE_CLIP
        else changes.arguments(case, n_epochs=10),
    )


def _target(case: Case, kinds: Kinds) -> Suspect | None:
    tau, interval, info = case.setting("tau"), case.setting("target_update_interval"), case.info
    is_dqn = interval > 0 and "exploration_fraction" in info.setup
    lag = max(info.longest_iteration, 1) / tau if tau else float("nan")
    steps_per_update = max(1, round(info.timestep / max(info.updates, 1)))
    if is_dqn and tau == 1 and info.timestep < FEW_SYNCS * interval and "divergence" not in kinds:
        return Suspect(
            Cause.SLOW_TARGET,
            "Values look one step further ahead with each copy to the target network, and this run "
            f"made only {info.timestep // interval:.0f}, one every {interval:,.0f} timesteps.",
            "Update the target network more often.",
            changes.arguments(case, target_update_interval=min(250, int(interval) // 4))
            | changes.steady(case),
        )
    if not lag < SHORT_LAG or case.algorithm == "CrossQ":  # which has no target network
        return None
    slower = changes.arguments(case, tau=0.005)
    if is_dqn and tau == 1:
        slower = changes.arguments(case, target_update_interval=max(250, 50 * steps_per_update))
    return Suspect(
        Cause.FAST_TARGET,
        f"The target network catches up within {lag:.0f} update{'s' * (lag >= 1.5)}, so Q chases "
        "itself.",
        "Move the target network more slowly.",
        slower,
    )


def _short_horizon(case: Case, _: Kinds) -> Suspect | None:
    if not (gamma := case.setting("gamma")) < LOW_GAMMA:
        return None
    reason = f"With `gamma={gamma:g}`, rewards count for only about {1 / (1 - gamma):.1f} steps."
    return Suspect(Cause.SHORT_HORIZON, reason, "Raise gamma.", changes.arguments(case, gamma=0.99))


def _too_random(case: Case, _: Kinds) -> Suspect | None:
    """SAC weighs entropy against rewards, and the others against advantages of about 1."""
    bonus, is_sac = case.setting("ent_coef"), "ent_coef" in case.windows
    if not bonus > (case.largest("reward_size") if is_sac else HIGH_ENTROPY_BONUS):
        return None
    return Suspect(
        Cause.TOO_RANDOM,
        f"With `ent_coef={bonus:g}`, acting at random pays more than the rewards do.",
        "Lower the entropy bonus.",
        changes.arguments(case, ent_coef='"auto"' if is_sac else 0.0),
    )


def _other_task(case: Case) -> Suspect | None:
    """The evaluated return of a trained policy fell, while that of training rose."""
    fall = case.fall
    if not (fall and fall.source == "greedy" and case.was_pretrained and case.training.has_risen):
        return None
    if fall.is_made_up:
        return None
    return Suspect(
        Cause.OTHER_TASK,
        "The training return rose meanwhile, so training seems to be on another task.",
        "Rehearse the evaluated task, on the `callback.transitions` from when it was trained.",
        changes.code(
            case,
            "from interference_sb3 import RehearsalCallback",
            learn={"callback": "[callback, RehearsalCallback(old_transitions)]"},
        ),
    )


def _no_reward(case: Case, kinds: Kinds) -> Suspect | None:
    is_constant = "no_learning" in kinds and case.training.points and case.training.is_constant
    if case.fall or case.was_pretrained or not (is_constant or "stuck_policy" in kinds):
        return None
    reason = "The agent does not seem to have found anything better to do."
    if change := changes.bolder(case):
        return Suspect(Cause.NO_REWARD, reason, "Explore more widely.", change)
    return Suspect(Cause.NO_REWARD, reason, "Train for longer.", changes.longer(case))


def _the_algorithm(case: Case, kinds: Kinds) -> Suspect:
    """With no setting to blame."""
    if "divergence" in kinds:
        cause, reason = Cause.FAST_TARGET, "Each target builds on the errors of the one before."
    elif "ignored_errors" in kinds:
        cause = Cause.IGNORED_ERRORS
        reason = (
            "DQN's Huber loss counts any error above 1 as 1, so these values are never put right."
        )
    elif case.was_pretrained:
        cause = Cause.FORGETTING
        reason = "The policy came trained, and updates as large as a new model's have undone it."
    elif "no_learning" not in kinds:
        cause, reason = (
            Cause.FORGETTING,
            "Updates on new states undo what was learned on earlier ones.",
        )
    else:
        cause, reason = Cause.SLOW_START, "No setting stands out, so the run may just be too short."
    if steady := changes.steady(case):
        advice = (
            f"Change the import to our steady {case.algorithm}, which takes the same arguments."
        )
        return Suspect(cause, reason, advice, steady)
    if cause is Cause.SLOW_START:
        return Suspect(cause, reason, "Train for longer.", changes.longer(case))
    rate = case.learning_rate / (10 if case.was_pretrained else 3)
    lower = (
        changes.arguments(case, learning_rate=float(f"{rate:.1g}"))
        if rate > 0
        else changes.arguments(case)
    )
    return Suspect(cause, reason, "Lower the learning rate.", lower)


_OF_THE_DATA = [_bad_data, _bad_scale, _started_over]
_OF_THE_SETTINGS = [_rate, _loose_updates, _target, _short_horizon, _too_random]
