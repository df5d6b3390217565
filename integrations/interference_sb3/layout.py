"""Transitions as an environment gives them, and as a model's networks take them."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space

from interference_monitor import Transitions

_EVAL_SET = "`eval_set`"


def sample_row(model: Any) -> Transitions:
    """One valid transition, made without drawing from the spaces' generators."""
    observations, actions = lowest(model.observation_space), lowest(model.action_space)
    return for_model(Transitions(observations, actions, [0.0], observations, [False]), model)


def for_model(rows: Transitions, model: Any) -> Transitions:
    """Check an `eval_set` against the model's spaces, and lay it out as the model does."""
    # V takes no action, and on-policy scripts often keep theirs unclipped.
    has_q = isinstance(model, OffPolicyAlgorithm)
    actions = fit(_EVAL_SET, "actions", rows.actions, model.action_space) if has_q else rows.actions
    if _scales_actions(model):
        actions = model.policy.scale_action(actions).reshape(len(rows), -1)
    space = model.observation_space
    return rows.replace(
        observations=fit(_EVAL_SET, "observations", rows.observations, space),
        next_observations=fit(_EVAL_SET, "next_observations", rows.next_observations, space),
        actions=actions,
    )


def from_model(rows: Transitions, model: Any) -> Transitions:
    """Undo the model's action scaling and the extra axis of its buffer."""
    actions = rows.actions.reshape(len(rows), *model.action_space.shape)
    if _scales_actions(model):
        actions = model.policy.unscale_action(actions)
    return rows.replace(actions=actions)


def _scales_actions(model: Any) -> bool:
    return isinstance(model, OffPolicyAlgorithm) and isinstance(model.action_space, spaces.Box)


def lowest(space: Any) -> Any:
    """One row that lies in `space`."""
    if isinstance(space, spaces.Dict):
        return {key: lowest(part) for key, part in space.items()}
    zeros = np.zeros((1, *space.shape), dtype=space.dtype)
    return np.clip(zeros, space.low, space.high) if isinstance(space, spaces.Box) else zeros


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
