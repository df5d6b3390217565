"""Builds the environment that a checkpoint was trained on."""

import inspect
import pkgutil
from annotationlib import Format
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecFrameStack,
    VecNormalize,
    unwrap_vec_normalize,
)

from interference_sb3.inspection.files import reading
from interference_sb3.inspection.saved import Saved

_STATISTICS = (
    *("obs_rms", "norm_obs", "norm_obs_keys", "clip_obs", "epsilon"),
    *("ret_rms", "norm_reward", "clip_reward", "gamma"),
)


class Task:
    """From the user's `env`, and from RL Zoo's settings where the checkpoint has them."""

    def __init__(self, saved: Saved, env: Any) -> None:
        self._saved, files = saved, saved.files
        self._zoo = _zoo_settings(files.zoo) if files.zoo else {}
        if env is None and not self._zoo:
            raise ValueError(f"{files.model} does not say its environment. Name it with --env.")
        self._source = self._resolved(self._zoo["env"] if env is None else env)

    @contextmanager
    def environment(self, copies: int, seed: int) -> Iterator[VecEnv]:
        """Checked against the checkpoint. Its `VecNormalize` keeps the saved statistics."""
        with ExitStack() as afterwards:
            env = self._vector_env(copies)
            if not isinstance(self._source, gymnasium.Env | VecEnv):
                afterwards.callback(env.close)
            if wrapper := self._zoo.get("vec_env_wrapper"):
                env = wrapper(env)
            env = self._normalised(env, afterwards)
            if frames := self._zoo.get("frame_stack"):
                env = VecFrameStack(env, frames)
            if normaliser := unwrap_vec_normalize(env):
                afterwards.callback(setattr, normaliser, "training", normaliser.training)
                normaliser.training = False
            self._saved.check_spaces(env)
            env.seed(seed)
            yield env

    def _resolved(self, env: Any) -> Any:
        """An environment, or a function that builds one."""
        if isinstance(env, str):
            try:
                if (function := _function_called(env)) is not None:
                    self._zoo = {}  # A function builds the wrappers too.
                    return _checked_function(function, env)
                module, _, name = env.rpartition(":")
                if module:
                    import_module(module)
                spec = gymnasium.spec(name)
            except (gymnasium.error.Error, ImportError) as error:
                raise ValueError(
                    f"The environment {env!r} was not found: {str(error).rstrip('.')}. Give one "
                    "of your own as module:Id-v0, or as module:function."
                ) from error
            return partial(self._registered, spec)
        if not (isinstance(env, gymnasium.Env | VecEnv) or callable(env)):
            raise TypeError(f"`env` must be an id, a function or an environment, but is {env!r}.")
        self._zoo = {}
        return env

    def _registered(self, spec: Any) -> Any:
        try:
            env = Monitor[Any, Any](gymnasium.make(spec, **self._zoo.get("env_kwargs") or {}))
        except gymnasium.error.Error as error:
            raise ValueError(f"The environment {spec.id} cannot be made: {error}") from error
        wrapper = self._zoo.get("env_wrapper")
        return wrapper(env) if wrapper else env

    def _vector_env(self, copies: int) -> VecEnv:
        """A ready environment, and a function's vector environment, keep their own size."""
        source = self._source
        is_ready = isinstance(source, gymnasium.Env | VecEnv)
        first = source if is_ready else source()
        if isinstance(first, VecEnv):
            return first
        if not isinstance(first, gymnasium.Env):
            raise ValueError(f"{source!r} must return an environment, but returned {first!r}.")
        others: list[Any] = [] if is_ready else [source] * (copies - 1)
        return DummyVecEnv([lambda: first, *others])

    def _normalised(self, env: VecEnv, afterwards: ExitStack) -> VecEnv:
        """A `VecNormalize` of the user's own keeps its place, and takes the file's statistics."""
        saved, path = self._saved, self._saved.files.vecnormalize
        own, had_one = unwrap_vec_normalize(env), saved.had_vecnormalize
        if self._zoo:
            had_one = bool(self._zoo.get("normalize"))
        if had_one is not None and had_one != bool(path or own):
            raise ValueError(
                f"{saved.files.model} was trained with VecNormalize. Give its file with "
                "--vecnormalize."
                if had_one
                else f"{saved.files.model} was trained without VecNormalize. Leave that out."
            )
        if path is None:
            if own and own.ret_rms.count < 1 and saved.timestep:
                raise ValueError(
                    "The environment's VecNormalize has no statistics yet. Give those of "
                    f"{saved.files.model} with --vecnormalize."
                )
            return env
        with reading(path, "this environment's VecNormalize"):
            normaliser = load_from_pkl(path)
            if not isinstance(normaliser, VecNormalize):
                raise TypeError(f"it holds a {type(normaliser).__name__}")
            normaliser.set_venv(own.venv if own else env)
        if own is None:
            return normaliser
        afterwards.callback(vars(own).update, _settings_of(own))
        vars(own).update(_settings_of(normaliser))
        return env


def _settings_of(wrapper: VecNormalize) -> dict[str, Any]:
    return {name: value for name, value in vars(wrapper).items() if name in _STATISTICS}


def _function_called(name: str) -> Callable[[], Any] | None:
    """None if `name` is an id, which may also begin with a module."""
    module, _, attribute = name.partition(":")
    if attribute and (module.endswith(".py") or not all(map(str.isidentifier, module.split(".")))):
        raise ImportError(f"{module} is no module's name, such as my_env for my_env.py")
    if not (module and attribute.isidentifier() and hasattr(import_module(module), attribute)):
        return None
    function: Callable[[], Any] = pkgutil.resolve_name(name)
    return function


def _checked_function(function: Any, name: str) -> Any:
    try:
        inspect.signature(function, annotation_format=Format.FORWARDREF).bind()
    except TypeError as error:
        raise ValueError(f"{name} must be a function that needs no arguments: {error}.") from error
    return function


def _zoo_settings(folder: Path) -> dict[str, Any]:
    """The run's `config.yml` with its wrappers resolved, and the environment from `args.yml`."""
    with reading(folder, "RL Zoo's settings"):
        zoo, yaml = import_module("rl_zoo3.utils"), import_module("yaml")
        import_module("rl_zoo3.import_envs")
        config, arguments = (
            yaml.unsafe_load((folder / name).read_text(encoding="utf-8"))
            for name in ("config.yml", "args.yml")
        )
        for package in arguments.get("gym_packages") or ():
            import_module(package)
        return {
            **config,
            **{
                key: zoo.get_wrapper_class(config, key)
                for key in ("env_wrapper", "vec_env_wrapper")
            },
            "env": arguments["env"],
            "env_kwargs": arguments.get("env_kwargs") or config.get("env_kwargs"),
        }
