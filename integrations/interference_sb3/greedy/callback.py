"""The callback that tracks the greedy policy's return, and its falls from the best."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from stable_baselines3.common.callbacks import BaseCallback

from interference_monitor import ForgettingLog, History, check_name, private_rngs, whole_number
from interference_monitor.transfer import evaluating
from interference_sb3 import internals
from interference_sb3.greedy.marks import EpisodeMarks, folders_of_runs, marks_of, weights_mark
from interference_sb3.greedy.rollouts import GreedyRollouts
from interference_sb3.logger import LoggerOutputs

PAPER_EPISODES = 40

_histories: weakref.WeakKeyDictionary[Any, dict[str, History]] = weakref.WeakKeyDictionary()


def history_of(model: Any) -> History | None:
    """The evaluations of `model` under the default name, which the summary judges collapse by."""
    return _histories.get(model, {}).get("forgetting")


class ForgettingCallback(BaseCallback):
    """Evaluates the greedy policy at the start and at regular timesteps, and changes nothing.

    Every evaluation starts from the same states, so that luck does not read as forgetting.

    :param eval_env: an id, an environment, or an SB3 or Gymnasium vector environment, which is
        fastest. It must not be the one used for training.
    :param eval_freq: timesteps between evaluations, or None for each change of DQN's target.
    :param discounted: discount returns by the model's gamma.
    :param random_first_action: start each episode with one random action.
    :param max_episode_steps: end an episode here at the latest.
    """

    def __init__(
        self,
        eval_env: Any,
        *,
        eval_freq: int | None = 2_000,
        n_eval_episodes: int = 10,
        discounted: bool = False,
        random_first_action: bool = False,
        max_episode_steps: int = 27_000,
        name: str = "forgetting",
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_name(name)
        self._frequency = None if eval_freq is None else whole_number("eval_freq", eval_freq, 1)
        self._max_steps = whole_number("max_episode_steps", max_episode_steps, 1)
        self._seed = whole_number("seed", seed, 0)
        episodes = whole_number("n_eval_episodes", n_eval_episodes, 1, 100_000)
        self._rollouts = GreedyRollouts(eval_env, episodes)
        self._discounted, self._random_first, self._name = discounted, random_first_action, name
        self._log = ForgettingLog(name)
        self._has_failed = False

    @classmethod
    def paper(cls, eval_env: Any, **overrides: Any) -> Self:
        """Each iteration: the discounted return of 40 episodes after a random first action."""
        recipe: dict[str, Any] = {"eval_freq": None, "n_eval_episodes": PAPER_EPISODES}
        recipe |= {"discounted": True, "random_first_action": True}
        return cls(eval_env, **recipe | overrides)

    @property
    def history(self) -> History:
        """Its `evaluations` has `timestep`, `return`, `stderr/return`, `forgetting` and `tail`."""
        return self._log.history

    @property
    def forgetting(self) -> float | None:
        """The mean of the worst 10% of iteration forgetting; None before two evaluations."""
        return self._log.tail_mean

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "model"}

    def _on_training_start(self) -> None:
        model: Any = self.model
        if self.parent is not None:
            raise ValueError("Pass ForgettingCallback to `learn` itself, and set its `eval_freq`.")
        self._rollouts.check(model, self._random_first)
        if self._frequency is None and not hasattr(model, "exploration_rate"):
            raise ValueError(f"{type(model).__name__} has no iterations. Set `eval_freq`.")
        self._period = self._frequency or internals.sync_calls(model) * model.n_envs
        self._due = (model.num_timesteps // self._period + 1) * self._period
        self._episodes = EpisodeMarks(model)
        is_new = _histories.get(model, {}).get(self._name) is not self.history
        if is_new:
            self._log, self._has_failed = ForgettingLog(self._name), False
        _histories.setdefault(model, {})[self._name] = self.history
        with self._training_goes_on("Starting the record"):
            self.history.describe(setup=internals.describe_setup(model))
            folder, writer = internals.log_destination(model)
            if is_new and model.num_timesteps:
                self._resume(folder)
            self._log.start(folder, writer, LoggerOutputs(model.logger, writer))
        if model.num_timesteps not in self.history.evaluations["timestep"][-1:]:
            self._evaluate(model.num_timesteps)

    def _on_step(self) -> bool:
        if mark := self._episodes.due(self.model):
            self._log.mark(mark)
        # One step late, when the updates and the target sync of the due timestep are done.
        self._evaluate_if_due(self.num_timesteps - self.model.n_envs)
        return True

    def _on_training_end(self) -> None:
        self._evaluate_if_due(self.model.num_timesteps)
        with self._training_goes_on("Ending the record"):
            self._log.mark(weights_mark(self.model))
        self._log.stop()
        internals.let_go_of_model(self)

    def _resume(self, folder: str | None) -> None:
        if folder:
            self._log.resume(folders_of_runs(folder), marks_of(self.model))
        if not len(self.history.evaluations["return"]):
            self.history.note(
                "No earlier evaluations are known to be this run's, so forgetting counts from "
                f"timestep {self.model.num_timesteps:,}."
            )

    def _evaluate_if_due(self, timestep: int) -> None:
        if timestep < self._due:
            return
        timestep -= timestep % self._period
        self._due = timestep + self._period
        self._evaluate(timestep)

    def _evaluate(self, timestep: int) -> None:
        model: Any = self.model
        gamma = model.gamma if self._discounted else 1.0
        with self._training_goes_on(f"The evaluation at timestep {timestep:,}"):
            # The user's environment may draw from the global generators.
            with evaluating(model.policy), private_rngs(model.device, self._seed):
                returns = self._rollouts.returns(
                    model, self._seed, gamma, self._random_first, self._max_steps
                )
            self._episodes.renew()
            self._log.add(timestep, returns)

    @contextmanager
    def _training_goes_on(self, what: str) -> Iterator[None]:
        """Only the first failure is announced."""
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                note = f"{what} failed ({error!r}). Evaluations that fail are left out."
                self._log.announce_failure(f"{note} Training goes on.")
            self._has_failed = True
