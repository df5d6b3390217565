"""Demonstrations from Minari or from arrays, checked against a model's spaces."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from interference_monitor import Transitions, as_observations, map_observations, whole_number
from interference_monitor.transfer import count_rows, take_rows
from interference_sb3 import layout
from interference_sb3.environments import as_vector_env

CHUNK_ROWS = 1_024
MOST_REWARDED_ROWS = 20_000
"""Each round of learning values passes over all of them."""


def opened(source: Any) -> Any:
    """A file of transitions is read. Any other text is the id of a dataset."""
    path = os.path.expanduser(source) if isinstance(source, str | os.PathLike) else ""
    is_file = isinstance(source, os.PathLike) or path.endswith(".npz") or os.path.isfile(path)
    return Transitions.load(path) if is_file else source


def load_demonstrations(source: Any, policy: Any) -> tuple[Any, np.ndarray]:
    """Observations, as they were given or mapped from disk, and actions."""
    source = opened(source)
    if isinstance(source, Transitions):
        source = source.observations, source.actions
    if isinstance(source, tuple | list) and len(source) == 2:
        observations, actions = source
        observations = as_observations("observations", observations)
        actions = as_observations("actions", actions)
    elif _is_dataset(source):
        observations, actions = _read_dataset(source, policy)
    else:
        raise TypeError(
            "`demonstrations` must be a Minari dataset, its id, `Transitions`, their file, or "
            f"a pair of observations and actions, but is a {type(source).__name__}."
        )
    _check("`demonstrations`", observations, policy)
    actions = layout.fit("`demonstrations`", "actions", actions, policy.action_space)
    if count_rows(observations) != len(actions):
        raise ValueError(
            f"`demonstrations` has {count_rows(observations):,} observations and {len(actions):,} "
            "actions. Pair each action with the observation before it, and drop an episode's last."
        )
    _check_finite("`demonstrations`", "actions", actions, 0)
    return observations, actions


def load_rewarded(source: Any, policy: Any) -> Transitions | None:
    """The first steps of demonstrations, as the model has them. None if they have no rewards."""
    if _is_dataset(source):
        source = _first_transitions(_dataset(source))
    if not isinstance(source, Transitions) or source.steps is not None:
        return None
    rows, what = source[:MOST_REWARDED_ROWS], "`demonstrations`"
    if not rows.rewards.any():
        return None
    rows.check_finite("demonstrations")
    return rows.replace(
        observations=layout.fit(what, "observations", rows.observations, policy.observation_space),
        actions=layout.fit(what, "actions", rows.actions, policy.action_space),
        next_observations=layout.fit(
            what, "observations", _reached(rows), policy.observation_space
        ),
    )


def load_unlabelled(source: Any, policy: Any) -> Any:
    """`Transitions` stay whole, since they may be in any order. All else gives observations."""
    source = opened(source)
    observations = load_observations("`unlabelled`", source, policy)
    if not isinstance(source, Transitions):
        return observations
    return source.replace(next_observations=_check("`unlabelled`", _reached(source), policy))


def _reached(rows: Transitions) -> Any:
    """The next observations. After an episode's end a recording may hold NaN there."""

    def defined(reached: np.ndarray, seen: np.ndarray) -> np.ndarray:
        if reached.dtype.kind != "f" or np.isfinite(reached[rows.terminated]).all():
            return reached
        return np.where(rows.terminated.reshape(-1, *[1] * (seen.ndim - 1)), seen, reached)

    return map_observations(defined, rows.next_observations, rows.observations)


def load_observations(what: str, source: Any, policy: Any) -> Any:
    """Bare observations, or those of anything that `load_demonstrations` takes."""
    source = opened(source)
    if isinstance(source, Transitions):
        source = source.observations
    elif _is_dataset(source):
        source = _read_dataset(source, None)[0]
    elif _is_pair(source, policy.observation_space):
        source = source[0]
    return _check(what, as_observations(what.strip("`"), source), policy)


def _is_pair(source: Any, space: Any) -> bool:
    """Observations and actions, and not two observations."""
    if not (isinstance(source, tuple | list) and len(source) == 2):
        return False
    if isinstance(space, gymnasium.spaces.Dict):
        return not isinstance(source[1], Mapping)
    return bool(np.ndim(source[0]) > len(space.shape))


def chunks(observations: Any) -> Iterator[Any]:
    for start in range(0, count_rows(observations), CHUNK_ROWS):
        yield take_rows(observations, slice(start, start + CHUNK_ROWS))


def random_observations(env: Any, count: int, seed: int = 0) -> Any:
    """What a random policy sees in `count` steps, for `pretrain(..., unlabelled=...)`.

    Each environment's observations come in the order of time.

    :param env: an id, an environment or an SB3 vector environment, wrapped as for training.
    """
    count = whole_number("count", count, 1)
    envs = as_vector_env(env)
    normaliser = unwrap_vec_normalize(envs)
    if normaliser is not None:
        raise ValueError("Give the environment without VecNormalize; `pretrain` normalises.")
    envs.seed(seed)
    envs.action_space.seed(seed)

    def steps() -> Iterator[Any]:
        yield envs.reset()
        for _ in range((count - 1) // envs.num_envs):
            yield envs.step(np.array([envs.action_space.sample() for _ in range(envs.num_envs)]))[0]

    rows, copies = _spooled(steps()), envs.num_envs
    if copies > 1:
        runs = [take_rows(rows, slice(first, None, copies)) for first in range(copies)]
        rows = _spooled(chunk for run in runs for chunk in chunks(run))
    return take_rows(rows, slice(count))


def import_minari() -> Any:
    try:
        import minari  # noqa: PLC0415
    except ImportError as error:
        raise ImportError("Datasets need Minari. Install the `demonstrations` extra.") from error
    return minari


def _is_dataset(source: Any) -> bool:
    return isinstance(source, str) or hasattr(source, "iterate_episodes")


def _dataset(source: Any) -> Any:
    try:
        return import_minari().load_dataset(source) if isinstance(source, str) else source
    except FileNotFoundError:
        raise FileNotFoundError(
            f"Minari has no local dataset {source!r}. `minari list local` shows those that it has. "
            "From a file of your own, pass the arrays."
        ) from None


def _first_transitions(dataset: Any) -> Transitions:
    def episodes() -> Iterator[dict[str, np.ndarray]]:
        count = 0
        for episode in dataset.iterate_episodes():
            seen = as_observations("observations", episode.observations)
            starts, ends = take_rows(seen, slice(-1)), take_rows(seen, slice(1, None))
            rows = Transitions(starts, episode.actions, episode.rewards, ends, episode.terminations)
            yield rows.replace(rewards=rows.rewards.astype(float)).columns()
            if (count := count + len(rows)) >= MOST_REWARDED_ROWS:
                return

    return Transitions.from_columns(_spooled(episodes()))


def _read_dataset(source: Any, policy: Any) -> tuple[Any, Any]:
    dataset = _dataset(source)
    if not dataset.total_steps:
        raise ValueError(f"The dataset {dataset.id} has no steps.")
    theirs, ours = dataset.action_space, policy and policy.action_space
    if isinstance(ours, gymnasium.spaces.Discrete) and theirs != ours:
        raise ValueError(f"The dataset's actions are {theirs}, but the model's are {ours}.")
    actions = []

    def episodes() -> Iterator[Any]:
        for episode in dataset.iterate_episodes():
            actions.append(episode.actions)
            yield take_rows(as_observations("observations", episode.observations), slice(-1))

    return _spooled(episodes()), np.concatenate(actions)


def _spooled(parts: Iterable[Any]) -> Any:
    """The parts joined in a temporary file, which is mapped: images need not fit in memory."""
    files: dict[str | None, tuple[Any, np.ndarray]] = {}
    for part in parts:
        arrays: Mapping[Any, np.ndarray] = part if isinstance(part, dict) else {None: part}
        for key, array in arrays.items():
            if key not in files:
                files[key] = tempfile.TemporaryFile(), array[:0].copy()  # noqa: SIM115
            file, like = files[key]
            file.write(array.astype(like.dtype, copy=False).tobytes())
    joined = {}
    for key, (file, like) in files.items():
        with file:
            file.flush()
            joined[key] = np.memmap(file, like.dtype, "c").reshape(-1, *like.shape[1:])
    return joined.get(None, joined)


def _check(what: str, observations: Any, policy: Any) -> Any:
    if not count_rows(observations):
        raise ValueError(f"{what} has no rows.")
    for index, chunk in enumerate(chunks(observations)):
        rows = layout.fit(what, "observations", chunk, policy.observation_space)
        map_observations(
            lambda part, first=index * CHUNK_ROWS: _check_finite(what, "observations", part, first),
            rows,
        )
    return observations


def _check_finite(what: str, name: str, values: np.ndarray, first_row: int) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        row = first_row + np.argwhere(~np.isfinite(values))[0][0]
        raise ValueError(f"{what}: row {row} of its {name} is not finite.")
