"""`inspect_checkpoints`: read, play, try updates, and judge."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import Box
from tqdm import tqdm

from interference_monitor import Transitions, action_distance, private_rngs, whole_number
from interference_sb3 import internals
from interference_sb3.greedy.rollouts import takes_masks
from interference_sb3.inspection import trial
from interference_sb3.inspection.files import PathLike, find_files
from interference_sb3.inspection.judgement import Evidence, judge
from interference_sb3.inspection.monitors import without_monitor_files
from interference_sb3.inspection.results import Checkpoint, Inspection
from interference_sb3.inspection.saved import Saved
from interference_sb3.inspection.tasks import Task
from interference_sb3.monitoring.learners import learner_for
from interference_sb3.monitoring.sequences import is_recurrent

_COMPARED_STATES = 500


def inspect_checkpoints(
    paths: PathLike | Sequence[PathLike],
    env: Any = None,
    *,
    buffer: PathLike | None = None,
    vecnormalize: PathLike | None = None,
    algorithm: type | str | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Inspection:
    """Judge saved models as `InterferenceCallback` judges a run. No file is changed.

    SB3's files are pickles, which can run any code. Open only those that you trust.

    :param paths: saved models, or folders of them such as RL Zoo's.
    :param env: an id, `"module:Id-v0"`, a function that builds the environment with its wrappers,
        `"module:function"`, or an environment. RL Zoo's folders need none.
    :param buffer: the saved replay buffer. Without one, transitions are gathered anew.
    :param vecnormalize: the saved `VecNormalize`, if training had one.
    :param algorithm: a class of your own, or its `"module:name"`. SB3's, sb3-contrib's and ours
        are found from the file.
    :param seed: of the episodes and the trial updates.
    :param progress: show it on the standard error stream.
    """
    seed = whole_number("seed", seed, 0, 2**31)
    is_several = isinstance(paths, Sequence) and not isinstance(paths, str)
    given: Any = paths if is_several else [paths]
    with private_rngs(torch.device("cpu"), seed), without_monitor_files():
        saved = [Saved(files, algorithm) for files in find_files(given, buffer, vecnormalize)]
        saved.sort(key=lambda one: (one.timestep, one.updates))
        tasks = [Task(one, env) for one in saved]
        for one, task in zip(saved, tasks, strict=True):  # Refuse bad input before the long part.
            with task.environment(one.n_envs if one.files.buffer else 1, seed) as built:
                one.check_buffer(one.load(built, buffer_size=1))
        runs: list[_Run] = []
        for number, (one, task) in enumerate(zip(saved, tasks, strict=True), 1):
            name = f"{one.files.model.name} ({number} of {len(saved)})"
            with tqdm(desc=name, unit=" steps", leave=False, disable=not progress) as bar:
                evidence, behaviour = _examine(one, task, seed, bar)
            run = next((run for run in runs if evidence.continues(run.evidence[-1])), None)
            if run is None:
                runs.append(run := _Run())
            run.add(evidence, behaviour)
    return Inspection([run.checkpoints for run in runs])


class _Run:
    """Only its latest model stays in memory."""

    def __init__(self) -> None:
        self.evidence: list[Evidence] = []
        self.checkpoints: list[Checkpoint] = []
        self._latest: _Behaviour | None = None

    def add(self, evidence: Evidence, behaviour: _Behaviour) -> None:
        saved, summary = evidence.saved, judge(evidence, self.evidence)
        moved = behaviour.distance_from(self._latest) if self._latest else None
        place = saved.files.model, saved.algorithm, saved.timestep
        self.checkpoints.append(Checkpoint(*place, moved, summary))
        self.evidence.append(evidence)
        self._latest = behaviour


@dataclass(frozen=True)
class _Behaviour:
    """A model with its saved weights, and transitions that it met."""

    model: Any
    transitions: Transitions | None

    def distance_from(self, earlier: _Behaviour) -> float | None:
        """On the earlier one's states. None where actions also depend on a memory or on masks."""
        model, rows = self.model, earlier.transitions
        if not (rows and self.transitions) or is_recurrent(model) or takes_masks(model):
            return None
        return float(action_distance(earlier._actions(rows), self._actions(rows)).mean())

    def _actions(self, rows: Transitions) -> torch.Tensor:
        model, normaliser = self.model, learner_for(self.model).normaliser()
        seen = (normaliser(rows) if normaliser else rows).observations
        actions = model.predict(seen, deterministic=True)[0]
        if isinstance(model.action_space, Box):
            actions = model.policy.scale_action(actions)
        return torch.as_tensor(actions).reshape(len(rows), -1)


def _examine(saved: Saved, task: Task, seed: int, bar: Any) -> tuple[Evidence, _Behaviour]:
    bar.set_postfix_str("playing episodes")
    with task.environment(trial.COPIES, seed) as env:
        player = saved.load(env, buffer_size=1)
        is_finite = trial.has_finite_weights(player)
        checked = trial.NotingBadData(env)
        greedy = trial.play(player, checked, seed) if is_finite else None
        at_random = trial.play(player, checked, seed, at_random=True)
    bar.set_postfix_str("taking trial updates")
    with task.environment(saved.n_envs, seed) as env:
        model = saved.load(env, trial.BUFFER_SIZE)
        setup, notes = internals.describe_setup(model), list(_notes(saved, model))
        saved.load_buffer(model)
        monitor = trial.take_trial_updates(model, seed, bar.update)
    history = monitor.history
    history.describe(setup=setup)
    notes += [note for note in history.info.notes if not note.startswith("Resumed")]
    rows = monitor.transitions if is_finite and history.window_count else None
    sample = rows and rows[:: math.ceil(len(rows) / _COMPARED_STATES)]
    evidence = Evidence(saved, at_random, greedy, checked.field, history, notes)
    return evidence, _Behaviour(player, sample)


def _notes(saved: Saved, model: Any) -> Iterator[str]:
    """Where the trial differs from the last moments of training."""
    if model.n_envs != saved.n_envs:
        yield f"Training had {saved.n_envs} environments, and the trial {model.n_envs}."
    rate = model.lr_schedule(trial.LEAST_PROGRESS_LEFT)
    if saved.progress_left < trial.LEAST_PROGRESS_LEFT and rate != model.lr_schedule(0.0):
        yield f"The learning rate had nearly run out, so the trial took a late one, {rate:.2g}."
    if path := saved.files.vecnormalize:
        steps = model.get_vec_normalize_env().ret_rms.count
        is_other_time = steps > 1 and not 0.8 * saved.timestep <= steps <= 1.25 * saved.timestep
        if is_other_time:
            yield f"The statistics in {path} are from timestep {steps:,.0f}, so they may not fit."
