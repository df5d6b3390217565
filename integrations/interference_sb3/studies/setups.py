"""A study's settings as a model with its callbacks."""

import math
import pkgutil
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import gymnasium
from pydantic import Field
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

from interference_monitor.studies import checked_arguments
from interference_sb3.greedy.callback import ForgettingCallback
from interference_sb3.greedy.rollouts import evaluation_env
from interference_sb3.monitoring.callback import InterferenceCallback
from interference_sb3.steady.base import Steady
from interference_sb3.value_based.algorithms import API, DQN
from interference_sb3.value_based.multi_step import MultiStep

EVALUATIONS = 50
EPISODES = 10
_ALGORITHMS = ("interference_sb3", "stable_baselines3")
_CLASS_OPTIONS = {
    "activation_fn": ("torch.nn",),
    "optimizer_class": ("torch.optim",),
    "features_extractor_class": ("interference_sb3", "stable_baselines3.common.torch_layers"),
}
_GIVEN_BY_THE_ALGORITHM = ("observation_space", "action_space", "lr_schedule")
_COUNTS = ("batch_size", "buffer_size", "n_epochs", "n_steps", "train_freq")
_RANGES = dict.fromkeys(_COUNTS, (1, math.inf)) | dict.fromkeys(("gamma", "tau"), (0, 1))


class Setup:
    def __init__(
        self,
        seed: int,
        *,
        env: str,
        timesteps: Annotated[int, Field(gt=0)],
        algorithm: str = "DQN",
        policy: str = "MlpPolicy",
        paper: bool = False,
        n_envs: Annotated[int, Field(gt=0, le=4_096)] = 1,
        normalize: bool = False,
        env_kwargs: dict[str, Any] | None = None,
        recipe: Literal["default", "paper", "both", "none"] = "default",
        monitor: dict[str, Any] | None = None,
        evaluation: dict[str, Any] | None = None,
        scored_share: Annotated[float, Field(gt=0, le=1)] = 0.5,
        **hyperparameters: Any,
    ) -> None:
        self.timesteps, self.scored_from = timesteps, round(timesteps * (1 - scored_share))
        options: dict[str, Any] = {"device": "cpu"} | hyperparameters
        options["policy_kwargs"] = _with_classes(options.get("policy_kwargs", {}))
        if isinstance(options.get("train_freq"), list):
            options["train_freq"] = tuple(options["train_freq"])
        envs = make_vec_env(lambda: gymnasium.make(env, **env_kwargs or {}), n_envs)
        if normalize:
            envs = VecNormalize(envs, gamma=options.get("gamma", 0.99))
        cls = _class("algorithm", algorithm, _ALGORITHMS)
        if paper and issubclass(cls, API):  # The others have one form, and may share its grid.
            options["paper"] = True
        self.model = cls(policy, envs, seed=seed, **options)
        envs.seed(seed * n_envs)  # SB3's `seed + index` would give two runs the same episodes.

        make = InterferenceCallback if recipe == "default" else InterferenceCallback.paper
        self.monitors = {} if recipe == "none" else {"": make(**monitor or {})}
        """By the prefix of their figures."""
        if recipe == "both":
            self.monitors["default/"] = InterferenceCallback(name="default")

        options = {"eval_freq": max(timesteps // EVALUATIONS, 1), "n_eval_episodes": EPISODES}
        options |= evaluation or {}
        self._eval_env = evaluation_env(env, options["n_eval_episodes"], **env_kwargs or {})
        self.greedy = ForgettingCallback(self._eval_env, **options)

    def learn(self, timesteps: int, logger: Logger, *more: BaseCallback) -> None:
        self.model.set_logger(logger)
        try:
            callbacks = [*self.monitors.values(), self.greedy, *more]
            self.model.learn(timesteps, callbacks, log_interval=100)
        finally:
            resources: Any = *self.monitors.values(), logger, self.model.env, self._eval_env
            for resource in resources:
                resource.close()


def typed_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Held against the signatures of `Setup`, the algorithm, its policy and the callbacks."""
    algorithm = _class("algorithm", given.get("algorithm", "DQN"), _ALGORITHMS)
    if not issubclass(algorithm, BaseAlgorithm):
        raise ValueError(f"`algorithm` must name an SB3 algorithm, but is {algorithm.__name__}.")
    for name in given.keys() & {"net_arch", *_CLASS_OPTIONS}:
        raise ValueError(f"Unknown key `{name}`. Did you mean `policy_kwargs.{name}`?")
    functions = [Setup, DQN if issubclass(algorithm, DQN) else algorithm]  # FQI passes all on.
    if issubclass(algorithm, Steady):  # So does this, to the SB3 class among its bases.
        stock = next(cls for cls in algorithm.__mro__ if not issubclass(cls, Steady | MultiStep))
        functions = [Setup, _steady_options, stock]
    values = checked_arguments(functions, given, reserved=("seed", "tensorboard_log"))
    policy, known = values.get("policy", "MlpPolicy"), algorithm.policy_aliases
    if policy not in known:
        raise ValueError(f"`policy` must be one of {list(known)}, not {policy!r}.")
    if "policy_kwargs" in values:
        values["policy_kwargs"] = _checked_policy_kwargs(known[policy], values["policy_kwargs"])
    for name, cls in (("monitor", InterferenceCallback), ("evaluation", ForgettingCallback)):
        if name in values:
            values[name] = checked_arguments([cls], values[name], f"{name}.", ("eval_env", "name"))
    numbers = values | values.get("evaluation", {})
    within_the_run = dict.fromkeys(("learning_starts", "eval_freq"), (0, values["timesteps"]))
    for name, (low, high) in (_RANGES | within_the_run).items():
        if isinstance(number := numbers.get(name), int | float) and not low <= number <= high:
            raise ValueError(f"`{name}` must be from {low} to {high}, but is {number}.")
    return values


def _steady_options(remedies: list[str] | None = None) -> None:
    """What a steady class adds to SB3's arguments, in the type that TOML gives."""


def _checked_policy_kwargs(policy: Any, given: dict[str, Any]) -> dict[str, Any]:
    rule = getattr(policy, "rule_class", None)
    functions = [rule, DQNPolicy] if rule else [policy]
    names = {name: given[name] for name in _CLASS_OPTIONS if name in given}
    options = _with_classes(given)
    return checked_arguments(functions, options, "policy_kwargs.", _GIVEN_BY_THE_ALGORITHM) | names


def _with_classes(options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _class(name, value, _CLASS_OPTIONS[name]) if name in _CLASS_OPTIONS else value
        for name, value in options.items()
    }


def _class(option: str, name: Any, modules: tuple[str, ...]) -> Any:
    """`name` is "module:Class", or a class of one of `modules`."""
    for path in [str(name)] if ":" in str(name) else [f"{module}:{name}" for module in modules]:
        try:
            found = pkgutil.resolve_name(path)
        except ImportError, AttributeError, ValueError:
            continue
        if isinstance(found, type):
            return found
    raise ValueError(
        f'`{option}` must be "module:Class" or a class of {" or ".join(modules)}, but is {name!r}.'
    )
