"""The tag of each curve, and its description: what it is, which way is bad, what to compare."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from interference_monitor.results.curves import STDERR


class Point(NamedTuple):
    tag: str
    value: float
    description: str


def described(what: str, bad: str, compare: str) -> str:
    """As Markdown, which TensorBoard shows behind a card's information sign."""
    return f"{what}\n\n**Bad:** {bad}\n\n**Compare with:** {compare}"


_INTERFERENCE = (
    "An update's interference is how much it raised the mean squared TD error on past transitions, "
    "or 0 if it lowered it."
)
_LIKE_RUNS = (
    "this run's earlier level, or runs with a similar Q. It grows with Q² and with the learning "
    "rate, so no fixed threshold applies."
)

_NO_CURVES = ("timestep", "since", "updates", "nonfinite")
# By column of `History.windows`. A key that ends in "/" stands for every block or layer.
_CURVES = {
    "tail": described(
        f"The mean interference of the window's worst tenth of updates. {_INTERFERENCE}",
        "higher, above all a jump while the return falls.",
        _LIKE_RUNS,
    ),
    "mean": described(
        f"The mean interference of the window's updates. {_INTERFERENCE}", "higher.", _LIKE_RUNS
    ),
    "max": described(
        f"The interference of the window's worst measured update. {_INTERFERENCE}",
        "higher.",
        "`tail`. Far above it, one update did most of the harm.",
    ),
    "block/": described(
        "The interference that came from these layers, in the window's worst tenth of updates.",
        "higher.",
        "the other blocks, which share one chart in the Custom Scalars tab. A block with more "
        "weights usually does more.",
    ),
    "squared_td_error": described(
        "The mean squared TD error on past transitions.",
        "growing without end.",
        "its own earlier level. It rises with Q in a healthy run too.",
    ),
    "q": described(
        "The mean value, Q or V, that the network gives to past transitions.",
        "outside the range that the rewards allow.",
        "`q_low` and `q_high`, which share its chart in the Custom Scalars tab.",
    ),
    "nonfinite_updates": described(
        "How many of the window's updates were NaN or infinite. Other curves then have no point.",
        "any point at all.",
        "nothing. A healthy run has no such curve.",
    ),
}
_COMPANIONS = {
    "return": described(
        "The mean return of the training episodes that ended in the window, exploration included.",
        "lower, above all a fall from the best.",
        "its own best. SB3's `rollout/ep_rew_mean` averages 100 episodes, so it shows a fall late.",
    ),
    "policy_churn": described(
        "The share of states whose greedy action one update changes. For continuous actions, how "
        "far it moves them, as a share of their range.",
        "higher, for a fragile policy. At exactly 0 the policy has stopped moving.",
        "any other run, also on another task.",
    ),
    "q_low": described(
        "The lowest value that the rewards so far and γ allow.", "Q far below it.", "`q`."
    ),
    "q_high": described(
        "The highest value that the rewards so far and γ allow.", "Q far above it.", "`q`."
    ),
    "harmful_share": described(
        "The share of updates that raised the squared TD error on past transitions.",
        "near 1 for long. Healthy PPO and A2C get there too, since they train on other targets.",
        "one half, which is usual for DQN once it has settled.",
    ),
    "squared_td_error/terminal": described(
        "The mean squared TD error of the transitions that ended an episode.",
        "far above that of the others. The network then overlooks how episodes end.",
        "`squared_td_error/other`.",
    ),
    "squared_td_error/other": described(
        "The mean squared TD error of the transitions that did not end an episode.",
        "growing without end.",
        "`squared_td_error/terminal`.",
    ),
    "dormant/": described(
        "The share of this layer's units that are nearly silent on past transitions.",
        "near 1.",
        "its value at the start, and the other layers in the Custom Scalars tab.",
    ),
    "srank": described(
        "How many directions hold 99% of the last hidden layer's features.",
        "a fall to a few, together with a fall of the return. A low rank alone is no alarm.",
        "its value at the start, and the layer's width.",
    ),
    "effective_rank": described(
        "A smooth count of the directions that the last hidden layer's features use.",
        "a fall to about 1, together with a fall of the return. A low rank alone is no alarm.",
        "its value at the start.",
    ),
    "input_size": described(
        "The root mean square of the largest input, as the network gets it.",
        "in the hundreds or above. `VecNormalize` cures that.",
        "1.",
    ),
    "reward_size": described(
        "The root mean square of the rewards, as the network gets them.",
        "in the hundreds or above. `VecNormalize` cures that.",
        "1.",
    ),
    "ent_coef": described(
        "The entropy coefficient α.", "growing without end.", "`reward_size`, and its start."
    ),
    "learning_rate": described(
        "The optimizer's learning rate.",
        "neither way by itself.",
        "`policy_churn` and the interference, which both rise with it.",
    ),
    "exploration": described(
        "The share of actions that are chosen at random, ε.",
        "a jump back up in a trained model.",
        "the training return, which it lowers.",
    ),
    "td_error/median": described(
        "The median size of the TD error on past transitions.",
        "growing without end.",
        "`td_error/rare`.",
    ),
    "td_error/rare": described(
        "The size of the largest 1% of the TD errors on past transitions.",
        "very far above the median. The loss then overlooks a few transitions.",
        "`td_error/median`.",
    ),
    "actor/entropy": described(
        "The mean entropy of the policy on past states, in nats.",
        "lower, while the return is still poor. The policy then no longer explores.",
        "its value at the start.",
    ),
    "actor/spread": described(
        "How far sampled actions lie from the greedy one, from 0 to 1.",
        "near 0, while the return is still poor.",
        "its value at the start.",
    ),
    "actor/saturation": described(
        "The share of continuous actions that lie at a bound.",
        "near 1, while the return is poor.",
        "the return, since some tasks are best solved at the bounds.",
    ),
    "actor/variety": described(
        "How much the greedy action differs between states, from 0 to 1.",
        "0, which is one action everywhere.",
        "a run that learns the same task.",
    ),
    "actor/drift": described(
        "How much the greedy actions have changed since the last window, from 0 to 1.",
        "0 while the return is poor. The policy then no longer moves.",
        "`policy_churn`, which is the same for one update.",
    ),
    "actor/effective_rank": described(
        "A smooth count of the directions that the actor's last hidden layer uses.",
        "a fall to about 1, together with a fall of the return.",
        "its value at the start.",
    ),
    "actor/preactivation": described(
        "The root mean square of the inputs to the actor's last activation.",
        "growing many times over. The units then saturate or die.",
        "its value at the start.",
    ),
    "first_order_change": described(
        "The gradient of the mean squared TD error times an update's step.",
        "positive, which means harm.",
        "`mean`. Harm that this does not explain comes from steps that overshoot.",
    ),
    "gradient_cosine": described(
        "The cosine between an update's step and the gradient of the mean squared TD error.",
        "positive. The steps then point towards a larger error.",
        "0, where they are unrelated.",
    ),
}
_STDERR = described(
    "The standard error of the curve of the same name, which is estimated from a sample.",
    "over half of that curve. Then raise `probe_size` or lower `measure_every`.",
    "that curve.",
)
_FINDINGS = described(
    "How many findings have been raised so far. The Text tab says what they are and what to try.",
    "above 0.",
    "the other curves, just before the step at which it rises.",
)
_EVALUATIONS = {
    "return": described(
        "The mean return of the greedy policy, from the same starting states each time.",
        "lower, above all a fall from the best.",
        "its own best, and the training return, which includes exploration.",
    ),
    "forgetting": described(
        "The best earlier greedy return, minus this one.",
        "positive and large.",
        "the greedy return itself.",
    ),
    "tail": described(
        "The mean of the worst tenth of the forgetting so far.",
        "higher.",
        "other runs on the same task, at the same timestep.",
    ),
}
# TensorBoard sorts groups and cards by name, digits first, and opens only the first two groups.
_FIRST_SCREEN = {
    "1_return": "return",
    "2_interference": "tail",
    "3_mean_q": "q",
    "4_policy_churn": "policy_churn",
}


def first_screen(name: str, card: str) -> str:
    return f"0_{name}/{card}"


def tag_of(name: str, column: str) -> str:
    """The tag of a column of `History.windows`.

    >>> [tag_of("run", column) for column in ("block/head", "stderr/tail", "srank")]
    ['run/block/head', 'run_stderr/tail', 'run_companions/srank']
    """
    if column.startswith(STDERR):
        return f"{name}_{column}"
    return f"{name}/{column}" if _look_up(_CURVES, column) else f"{name}_companions/{column}"


def window_points(name: str, columns: Mapping[str, float], findings: int) -> list[Point]:
    """Those of a row of `History.windows`: the main curves, then each column under its own tag."""
    curves = {c: v for c, v in columns.items() if c not in _NO_CURVES}
    if columns.get("nonfinite"):
        curves["nonfinite_updates"] = columns["nonfinite"]
    tagged = [(first_screen(name, card), column) for card, column in _FIRST_SCREEN.items()]
    tagged += [(tag_of(name, column), column) for column in curves]
    points = (Point(tag, curves.get(column, math.nan), _about(column)) for tag, column in tagged)
    return [*_numbers(points), findings_point(name, findings)]


def findings_point(name: str, count: int) -> Point:
    return Point(first_screen(name, "5_findings"), count, _FINDINGS)


def evaluation_points(name: str, row: Mapping[str, float]) -> list[Point]:
    """Those of a row of `History.evaluations`."""
    return list(_numbers(Point(f"{name}/{c}", row[c], text) for c, text in _EVALUATIONS.items()))


def _numbers(points: Iterable[Point]) -> Iterator[Point]:
    return (point for point in points if not math.isnan(point.value))


def _about(column: str) -> str:
    if column.startswith(STDERR):
        return _STDERR
    return _look_up(_CURVES, column) or _look_up(_COMPANIONS, column)


def _look_up(texts: Mapping[str, str], column: str) -> str:
    return texts.get(column) or texts.get(column.partition("/")[0] + "/", "")
