"""The default trial: train one SB3 model, and score the late part of its run."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import gymnasium
import numpy as np
from pydantic import Field
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.dqn.policies import DQNPolicy

import interference_sb3
from interference_monitor import History, measures
from interference_monitor.diagnosis import summarise
from interference_monitor.studies import checked_arguments
from interference_sb3.callbacks import InterferenceCallback
from interference_sb3.forgetting import ForgettingCallback
from interference_sb3.learners import learner_for
from interference_sb3.rollouts import evaluation_env

EVALUATIONS = 50
_EPISODES = 10
_ALGORITHMS = ("interference_sb3", "stable_baselines3")
_CLASS_OPTIONS = {
    "activation_fn": ("torch.nn",),
    "optimizer_class": ("torch.optim",),
    "features_extractor_class": ("interference_sb3", "stable_baselines3.common.torch_layers"),
}
_GIVEN_BY_THE_ALGORITHM = ("observation_space", "action_space", "lr_schedule")


def train(
    *,
    seed: int,
    folder: Path,
    env: str,
    timesteps: Annotated[int, Field(gt=0)],
    algorithm: str = "DQN",
    policy: str = "MlpPolicy",
    n_envs: Annotated[int, Field(gt=0, le=4_096)] = 1,
    env_kwargs: dict[str, Any] | None = None,
    recipe: Literal["default", "paper", "both"] = "default",
    monitor: dict[str, Any] | None = None,
    evaluation: dict[str, Any] | None = None,
    scored_share: Annotated[float, Field(gt=0, le=1)] = 0.5,
    **hyperparameters: Any,
) -> dict[str, Any]:
    """See docs/studies.md for the settings and the figures."""
    model = _model(algorithm, policy, env, n_envs, env_kwargs or {}, hyperparameters, seed)
    monitors = _monitors(recipe, monitor or {})
    options = {"eval_freq": max(timesteps // EVALUATIONS, 1), "n_eval_episodes": _EPISODES}
    options |= evaluation or {}
    eval_env = evaluation_env(env, options["n_eval_episodes"], **env_kwargs or {})
    greedy = ForgettingCallback(eval_env, **options)  # type: ignore[arg-type]
    model.set_logger(configure(str(folder), ["tensorboard"]))
    try:
        model.learn(timesteps, callback=[*monitors.values(), greedy], log_interval=100)
    finally:
        for resource in (*monitors.values(), model.logger, model.env, eval_env):
            resource.close()
    start = round(timesteps * (1 - scored_share))
    figures = _performance(greedy.history.since(start))
    for prefix, callback in monitors.items():
        figures |= {prefix + n: x for n, x in _harm(callback.history.since(start)).items()}
    return figures | {"diverged": monitors[""].history.info.diverged}


def check(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in their proper types. Building the model shows what the types cannot."""
    algorithm = _class("algorithm", given.get("algorithm", "DQN"), _ALGORITHMS)
    if not issubclass(algorithm, BaseAlgorithm):
        raise ValueError(f"`algorithm` must name an SB3 algorithm, but is {algorithm.__name__}.")
    is_ours = issubclass(algorithm, interference_sb3.DQN)  # whose constructors pass all on
    functions = [train, interference_sb3.DQN if is_ours else algorithm]
    values = checked_arguments(functions, given, reserved=("seed", "folder", "tensorboard_log"))
    policy = values.get("policy", "MlpPolicy")
    if policy not in algorithm.policy_aliases:
        raise ValueError(
            f"`policy` must be one of {list(algorithm.policy_aliases)}, not {policy!r}."
        )
    if "policy_kwargs" in values:
        values["policy_kwargs"] = _checked_policy_kwargs(
            algorithm.policy_aliases[policy], values["policy_kwargs"]
        )
    for name, cls in (("monitor", InterferenceCallback), ("evaluation", ForgettingCallback)):
        if name in values:
            values[name] = checked_arguments([cls], values[name], f"{name}.", ("eval_env", "name"))
    hyperparameters = {name: x for name, x in values.items() if name not in train.__annotations__}
    env, env_kwargs = values["env"], values.get("env_kwargs", {})
    try:
        name, n_envs = values.get("algorithm", "DQN"), values.get("n_envs", 1)
        model = _model(name, policy, env, n_envs, env_kwargs, hyperparameters, seed=0)
        learner_for(model)
        model.policy.set_training_mode(True)  # refuses a policy that this algorithm cannot train
        _monitors(values.get("recipe", "default"), values.get("monitor", {}))
        ForgettingCallback(model.env, **values.get("evaluation", {}))
        model.env.close()
    except (gymnasium.error.Error, AssertionError, TypeError, ImportError, MemoryError) as error:
        raise ValueError(f"{algorithm.__name__} cannot be set up on {env}: {error}") from error
    return values


train.check = check  # type: ignore[attr-defined]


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
        except (ImportError, AttributeError, ValueError):
            continue
        if isinstance(found, type):
            return found
    raise ValueError(
        f'`{option}` must be "module:Class" or a class of {" or ".join(modules)}, but is {name!r}.'
    )


def _model(
    algorithm: str,
    policy: str,
    env: str,
    n_envs: int,
    env_kwargs: dict[str, Any],
    hyperparameters: dict[str, Any],
    seed: int,
) -> Any:
    options: dict[str, Any] = {"device": "cpu"} | hyperparameters
    options["policy_kwargs"] = _with_classes(options.get("policy_kwargs", {}))
    if isinstance(options.get("train_freq"), list):
        options["train_freq"] = tuple(options["train_freq"])
    envs = make_vec_env(lambda: gymnasium.make(env, **env_kwargs), n_envs)
    return _class("algorithm", algorithm, _ALGORITHMS)(policy, envs, seed=seed, **options)


def _monitors(recipe: str, options: dict[str, Any]) -> dict[str, InterferenceCallback]:
    """By the prefix of their figures."""
    make = InterferenceCallback if recipe == "default" else InterferenceCallback.paper
    beside = {"default/": InterferenceCallback(name="default")} if recipe == "both" else {}
    return {"": make(**options), **beside}


def _performance(history: History) -> dict[str, Any]:
    returns, forgetting = (history.evaluations[name] for name in ("return", "forgetting"))
    forgetting = forgetting[~np.isnan(forgetting)]
    return {
        "return": returns.mean() if len(returns) else None,
        "forgetting": measures.tail_mean(forgetting) if len(forgetting) else None,
    }


def _harm(history: History) -> dict[str, Any]:
    summary, errors = summarise(history), history.windows.get("squared_td_error")
    return {
        "interference": summary.interference,
        "mean_interference": summary.mean_interference,
        "squared_td_error": None if errors is None else errors.mean(),
        **{f"percent/{block}": share for block, share in summary.block_percentages.items()},
    }
