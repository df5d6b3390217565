"""Transitions as an environment gives them, and as a model's networks take them."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space

from interference_monitor import Transitions, map_observations
from interference_sb3 import internals
from interference_sb3.monitoring import sequences

_EVAL_SET = "`eval_set`"


def example_transition(model: Any) -> Transitions | None:
    """The observation that the policy has just been given, with the first or middle action."""
    if (seen := internals.last_observations(vars(model))) is None:
        return None
    first, space = map_observations(lambda part: part[:1], seen), model.action_space
    first = sequences.typical_sequence(model, first) if sequences.is_recurrent(model) else first
    action = np.zeros((1, *space.shape), np.float32 if isinstance(space, spaces.Box) else int)
    return Transitions(
        first, action.reshape(1, -1) if space.shape else action, [0.0], first, [False]
    )


def for_model(rows: Transitions, model: Any) -> Transitions:
    """Check an `eval_set` against the model's spaces, and lay it out as the model does."""
    if sequences.is_recurrent(model):
        return _checked_sequences(rows, model)
    # V takes no action, and on-policy scripts often keep theirs unclipped.
    has_q = isinstance(model, OffPolicyAlgorithm)
    actions = fit(_EVAL_SET, "actions", rows.actions, model.action_space) if has_q else rows.actions
    if has_q and isinstance(model.action_space, spaces.Box):
        actions = model.policy.scale_action(actions).reshape(len(rows), -1)
    space = model.observation_space
    return rows.replace(
        observations=fit(_EVAL_SET, "observations", rows.observations, space),
        next_observations=fit(_EVAL_SET, "next_observations", rows.next_observations, space),
        actions=actions,
    )


def _checked_sequences(rows: Transitions, model: Any) -> Transitions:
    seen, shape = rows.observations, internals.lstm_states(model).shape[1:]
    if not isinstance(seen, dict) or np.shape(seen.get("state", ()))[1:] != shape:
        raise ValueError(
            f"{_EVAL_SET} needs sequences with their LSTM states. Take it from the "
            "`callback.transitions` of a RecurrentPPO with an LSTM of the same size."
        )
    fit(_EVAL_SET, "observations", sequences.part_of(seen, "latest"), model.observation_space)
    return rows


def with_env_actions(
    transitions: Transitions, space: spaces.Space[Any], is_off_policy: bool
) -> Transitions:
    """Undo an off-policy model's scaling of actions, and the extra axis of its buffer."""
    actions = transitions.actions.reshape(len(transitions), *space.shape or ())
    if is_off_policy and isinstance(space, spaces.Box):
        actions = space.low + 0.5 * (actions + 1) * (space.high - space.low)
    return transitions.replace(actions=actions)


def fit(what: str, name: str, values: Any, space: Any) -> Any:
    """Rows of observations or actions, laid out as `space` has them, or an error about `what`."""

    def refuse(problem: str) -> ValueError:
        is_long = isinstance(space, spaces.Box) and len(str(space)) > 80
        shown = f"Box of the shape {space.shape}" if is_long else space
        return ValueError(f"{what} does not fit the model's {shown}: its {name} {problem}.")

    if isinstance(space, spaces.Dict) or isinstance(values, dict):
        keys = sorted(values) if isinstance(values, dict) else None
        if not isinstance(space, spaces.Dict) or keys != sorted(space.keys()):
            raise refuse(f"have the keys {keys}" if keys else "are no dict")
        return {
            key: fit(what, f"{name}[{key!r}]", values[key], part) for key, part in space.items()
        }
    if len(space.shape) == 3 and values.shape[1:] == (*space.shape[1:], space.shape[0]):
        values = values if values.shape[1:] == space.shape else values.transpose(0, 3, 1, 2)
    if values.shape[1:] in ((), (1,)) and space.shape in ((), (1,)):
        values = values.reshape(len(values), *space.shape)
    if values.shape[1:] != space.shape:
        raise refuse(f"have the shape {values.shape[1:]} in each row")
    if isinstance(space, spaces.Box) and not is_image_space(space):
        if name != "actions":
            return values
        slack = 1e-4 * (space.high.astype(float) - space.low)
        if ((values < space.low - slack) | (values > space.high + slack)).any():
            raise refuse("lie outside it")
        return values.astype(np.float32, copy=False)
    if isinstance(space, spaces.Box) and values.dtype == np.uint8:
        return values
    limit = getattr(space, "nvec", 2 if isinstance(space, spaces.MultiBinary) else None)
    limit = getattr(space, "n", 256) if limit is None else limit
    if (values < 0).any() or (values >= limit).any() or _has_fractions(values):
        raise refuse(f"are not all whole numbers from 0 to {limit - 1}")
    return values.astype(space.dtype, copy=False)


def _has_fractions(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and bool((values % 1).any())
