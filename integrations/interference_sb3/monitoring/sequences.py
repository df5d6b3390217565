"""A recurrent policy's steps, each with the sequence that led to it.

Such an observation is a dict, so that it is kept, sampled and saved like any other:

- `latest` is the observation itself, or `latest/<key>` if it is a dict.
- `earlier` has those before it in its sequence, oldest first, and `length` says how many.
- `state` is the LSTM state that was stored at the sequence's start. Its axes, after the rows,
  are (actor or critic, hidden or cell, layer, unit).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from interference_monitor import Normaliser, Transitions, join_observations, map_observations
from interference_sb3 import internals
from interference_sb3.monitoring.steps import StepReader, Steps

ACTOR, CRITIC = 0, 1
# With this much for a sequence, the default reservoir still holds about 700 transitions.
_MAX_BYTES = 64_000


def is_recurrent(model: Any) -> bool:
    return hasattr(model.policy, "lstm_actor")


def trained_length(model: Any) -> int:
    """The longest sequence that training unrolls."""
    return int(min(model.n_steps, model.batch_size))


def sequence_length(model: Any) -> int:
    """That of training, unless large observations leave no room for it."""
    spaces = getattr(model.observation_space, "spaces", {"": model.observation_space}).values()
    step_bytes = sum(np.zeros(space.shape, space.dtype).nbytes for space in spaces)
    return min(trained_length(model), max(2, _MAX_BYTES // step_bytes))


def part_of(observations: Any, name: str) -> Any:
    """`latest` or `earlier`, as the policy takes observations."""
    if name in observations:
        return observations[name]
    prefix = f"{name}/"
    return {k.removeprefix(prefix): v for k, v in observations.items() if k.startswith(prefix)}


def _joined(latest: Any, earlier: Any, length: np.ndarray, state: np.ndarray) -> dict[str, Any]:
    joined = {"length": length, "state": state}
    for name, part in (("latest", latest), ("earlier", earlier)):
        is_dict = isinstance(part, dict)
        joined |= {f"{name}/{key}": part[key] for key in part} if is_dict else {name: part}
    return joined


def typical_sequence(model: Any, observation: Any) -> dict[str, Any]:
    """One observation, repeated to half the length. A pass on it costs what real ones do."""
    room = sequence_length(model)
    earlier = map_observations(lambda part: part[:, None].repeat(room, axis=1), observation)
    return _joined(observation, earlier, np.array([room // 2]), internals.lstm_states(model)[:1])


@dataclass(frozen=True)
class SequenceNormaliser:
    """Normalises every step of the sequences. Two are equal while the statistics stay the same."""

    of_steps: Normaliser

    def __call__(self, raw: Transitions) -> Transitions:
        both: Any = raw.observations, raw.next_observations
        latest, earlier = (
            self.of_steps(
                raw.replace(
                    observations=part_of(both[0], name), next_observations=part_of(both[1], name)
                )
            )
            for name in ("latest", "earlier")
        )
        now, following = (
            _joined(vars(latest)[field], vars(earlier)[field], seen["length"], seen["state"])
            for field, seen in zip(("observations", "next_observations"), both, strict=True)
        )
        return latest.replace(observations=now, next_observations=following)


class SequenceReader(StepReader):
    """A sequence begins with each episode, and anew when it has reached its full length."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._room = sequence_length(model)
        self._earlier = map_observations(
            lambda part: np.zeros_like(part[:, None]).repeat(self._room, axis=1), self._observations
        )
        self._length = np.zeros(model.n_envs, dtype=np.int64)
        self._state = np.zeros_like(internals.lstm_states(model))
        self._sequences: list[Steps] = []

    def note(self, loop: dict[str, Any]) -> None:
        super().note(loop)
        if step := super().take():
            self._sequences.append(self._with_sequences(step))
            self._length = np.where(loop["dones"], 0, (self._length + 1) % self._room)

    def take(self) -> Steps | None:
        sequences, self._sequences = self._sequences, []
        return tuple(map(join_observations, zip(*sequences, strict=True))) or None

    def _with_sequences(self, step: Steps) -> Steps:
        latest, actions, rewards, following, terminated = step
        if (begins := self._length == 0).any():
            # A diverged network's state must not read as bad data from the environment.
            self._state[begins] = np.nan_to_num(internals.lstm_states(self._model)[begins])

        def append(earlier: np.ndarray, step: np.ndarray) -> None:
            earlier[begins] = 0
            earlier[np.arange(len(step)), self._length] = step

        map_observations(append, self._earlier, latest)
        earlier, state = map_observations(np.copy, self._earlier), self._state.copy()
        now = _joined(latest, earlier, self._length, state)
        after = _joined(following, earlier, self._length + 1, state)
        return now, actions, rewards, after, terminated
