"""Pre-training of an SB3 model on demonstrations."""

import copy
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from interference_monitor import transfer
from interference_sb3 import layout
from interference_sb3.transfer.actors import PolicyActor, QActor, actor_of
from interference_sb3.transfer.demonstrations import chunks, load_demonstrations, load_observations


def pretrain(
    model: BaseAlgorithm,
    demonstrations: Any,
    *,
    unlabelled: Any = None,
    q_scale: float = 0.2,
    **options: Any,
) -> transfer.Pretrained:
    """Teach `model` the demonstrated actions, ahead of `learn`.

    :param demonstrations: a Minari dataset, its id, or `(observations, actions)`, as the
        environment gave and took them, before `VecNormalize`.
    :param unlabelled: observations without actions, such as `random_observations`, or a dataset.
    :param q_scale: a Q-network's last layer is scaled so that this is its largest output.
    :param options: those of `interference_monitor.transfer.pretrain`, such as `epochs`.
    """
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(f"`model` must be an SB3 model, but is a {type(model).__name__}.")
    actor = actor_of(model)
    actor.check_normaliser()
    observations, actions = load_demonstrations(demonstrations, actor.policy)
    if unlabelled is not None:
        unlabelled = load_observations("`unlabelled`", unlabelled, actor.policy)
    if isinstance(actor, QActor):
        options["largest_output"] = q_scale
    options.setdefault("seed", model.seed or 0)
    normaliser = actor.normaliser
    statistics = copy.deepcopy(normaliser.obs_rms) if normaliser else None
    try:
        _start_statistics(actor, [rows for rows in (observations, unlabelled) if rows is not None])
        result = transfer.pretrain(actor, observations, actions, unlabelled=unlabelled, **options)
    except BaseException:
        if normaliser and statistics:
            normaliser.obs_rms = statistics
        raise
    actor.sync_targets()
    return result


def _start_statistics(actor: PolicyActor, data: list[Any]) -> None:
    """A new `VecNormalize` would rescale the inputs at the first steps of RL, and undo the work."""
    if actor.has_new_normaliser:
        for chunk in (chunk for observations in data for chunk in chunks(observations)):
            rows = layout.fit("The data", "observations", chunk, actor.policy.observation_space)
            for key, part in actor.statistics.items():
                part.update(rows if key is None else rows[key])
