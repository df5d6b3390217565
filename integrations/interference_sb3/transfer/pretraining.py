"""Pre-training of an SB3 model on demonstrations."""

import copy
from dataclasses import replace
from typing import Any

from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.base_class import BaseAlgorithm

from interference_monitor import Transitions, transfer, whole_number
from interference_sb3 import layout
from interference_sb3.transfer.actors import PolicyActor, QActor, actor_of
from interference_sb3.transfer.demonstrations import (
    chunks,
    load_demonstrations,
    load_rewarded,
    load_unlabelled,
    opened,
)
from interference_sb3.transfer.experience import practise, store, with_learned_rewards

MOST_PRACTICE = 5_000
Q_SCALE = 0.2


def pretrain(
    model: BaseAlgorithm,
    demonstrations: Any,
    *,
    unlabelled: Any = None,
    practice_steps: int | None = None,
    q_scale: float | None = None,
    **options: Any,
) -> transfer.Pretrained:
    """Teach `model` the demonstrated actions, ahead of `learn`.

    A Q-network then learns what they are worth, and its replay buffer gets the steps used for that.

    :param demonstrations: a Minari dataset, its id, `Transitions`, their file, or `(observations,
        actions)`, as the environment gave and took them, before `VecNormalize`.
    :param unlabelled: observations without actions, in the order of time, such as
        `random_observations`, or a dataset or `Transitions`.
    :param practice_steps: a Q-network plays this long in its environment, and learns its values
        from that. By default it does so only if the demonstrations have no rewards, for half as
        many steps as they have, and at most 5,000.
    :param q_scale: learn no values, and only scale a Q-network's last layer so that this is its
        largest output. With nothing to learn values from, that is done with 0.2.
    :param options: those of `interference_monitor.transfer.pretrain`, such as `epochs`.
    """
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(f"`model` must be an SB3 model, but is a {type(model).__name__}.")
    actor, demonstrations = actor_of(model), opened(demonstrations)
    actor.check_normaliser()
    observations, actions = load_demonstrations(demonstrations, actor.policy)
    if unlabelled is not None:
        unlabelled = load_unlabelled(unlabelled, actor.policy)
    options.setdefault("seed", model.seed or 0)
    source = None
    if isinstance(actor, QActor) and q_scale is None:
        source = _ValueSource(model, demonstrations, len(actions), practice_steps, options["seed"])
    elif practice_steps:
        raise ValueError("`practice_steps` is for Q-networks, and does not go with `q_scale`.")
    if source:
        options["experience"] = transfer.Experience(source.rows, source.gamma, actor.optimizer)
    elif isinstance(actor, QActor):
        options["largest_output"] = Q_SCALE if q_scale is None else q_scale
    wrapper = model.get_vec_normalize_env()
    statistics = {k: copy.deepcopy(v) for k, v in vars(wrapper or object).items() if "_rms" in k}
    try:
        more = getattr(unlabelled, "observations", unlabelled)
        start_statistics(actor, [rows for rows in (observations, more) if rows is not None])
        result = transfer.pretrain(actor, observations, actions, unlabelled=unlabelled, **options)
    except BaseException:
        for name, value in statistics.items():
            setattr(wrapper, name, value)
        raise
    actor.sync_targets()
    if not source:
        return result
    store(source.raw_rows, model.replay_buffer)  # type: ignore[attr-defined]
    return replace(result, practice_steps=source.practice_steps and len(source.raw_rows))


class _ValueSource:
    """The demonstrations' own rewards, or else practice. False if there is neither."""

    def __init__(
        self, model: Any, demonstrations: Any, count: int, practice_steps: int | None, seed: int
    ) -> None:
        self._model, self._seed, self.gamma = model, seed, model.gamma
        is_usable = not (practice_steps or _has_atari_wrappers(model.get_env()))
        self.raw_rows: Any = load_rewarded(demonstrations, model.policy) if is_usable else None
        if practice_steps is None:
            is_needed = self.raw_rows is None and model.get_env() is not None
            practice_steps = min(-(-count // 2), MOST_PRACTICE) if is_needed else 0
        self.practice_steps = whole_number("practice_steps", practice_steps, 0)
        if practice_steps and model.get_env() is None:
            raise ValueError("To practise, the model needs its environment: `load(path, env)`.")

    def __bool__(self) -> bool:
        return self.raw_rows is not None or self.practice_steps > 0

    def rows(self) -> Transitions:
        model = self._model
        if self.practice_steps:
            # Playing switches the wrapper's normalising off, so the player needs its own.
            player = actor_of(model).frozen_copy()
            self.raw_rows = practise(player, model, self.practice_steps, self._seed)
        self.raw_rows.check_finite("the steps to learn values from")
        return with_learned_rewards(self.raw_rows, model)


def _has_atari_wrappers(env: Any) -> bool:
    """Training then has clipped rewards, or ends with each life, and a recording does not."""
    kinds = ClipRewardEnv, EpisodicLifeEnv
    return env is not None and any(any(env.env_is_wrapped(kind)) for kind in kinds)


def start_statistics(actor: PolicyActor, data: list[Any]) -> None:
    """A new `VecNormalize` would rescale the inputs at the first steps of RL, and undo the work."""
    if actor.has_new_normaliser:
        for chunk in (chunk for observations in data for chunk in chunks(observations)):
            rows = layout.fit("The data", "observations", chunk, actor.policy.observation_space)
            for key, part in actor.statistics.items():
                part.update(rows if key is None else rows[key])
