"""One set-up: how to build its environment and model, and how to follow a summary's advice."""

import copy
import io
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
from gymnasium.spaces import Box
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.findings.tasks import HELD_OUT, TASKS, Env
from interference_sb3 import steady


@dataclass(frozen=True)
class Setup:
    algorithm: str
    task: str
    steps: int
    n_envs: int
    settings: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None
    """The name of the `Cause` that was built in. None for ordinary settings."""
    inputs: float = 1.0
    rewards: float = 1.0
    """Factors on what the task gives."""
    gap: str | None = None
    """The "observation" or "reward" that is NaN once, a third of the way in."""
    normalised: bool = False
    steady: bool = False
    frozen: bool = False
    """The first layer is not trained."""
    earlier: Setup | None = None
    """The run starts from this one's final weights, or, if `loaded`, from its checkpoint."""
    loaded: bool = False

    @property
    def held_out(self) -> bool:
        return self.task in HELD_OUT

    def but(self, fault: str | None = None, **changes: Any) -> Setup:
        own = {name: changes.pop(name) for name in list(changes) if name in vars(self)}
        return replace(self, fault=fault, settings=self.settings | changes, **own)

    def env(self, is_for_training: bool = True) -> Env:
        """Evaluations have the task's own rewards, and no gap."""
        env = TASKS[self.task].make()
        if is_for_training and (self.gap or self.rewards != 1):
            return _Altered(
                env, self.inputs, self.rewards, self.gap, self.steps // self.n_envs // 3
            )
        return env if self.inputs == 1 else _Altered(env, self.inputs)

    def start(self, seed: int, change: str = "") -> tuple[Any, dict[str, Any]]:
        """The model and the arguments of `learn`, with a summary's code pasted in."""
        lines = change.splitlines()
        for_each_env = "\n".join(line for line in lines if line.startswith(("import ", "env = ")))

        def wrapped(env: Env) -> Env:
            return _run(for_each_env, env=env)["env"]

        vec_env = make_vec_env(self.env, self.n_envs, seed=seed, wrapper_class=wrapped)
        arguments: dict[str, dict[str, Any]] = {"model": {}, "learn": {}}
        code = "\n".join(line for line in lines if not line.startswith("env = "))
        maker = self.algorithm + ".load" * self.loaded
        code = code.replace(f"model = {maker}(..., ", "arguments['model'].update(")
        names = _run(
            code.replace("model.learn(..., ", "arguments['learn'].update("),
            arguments=arguments,
            vec_env=VecNormalize(vec_env) if self.normalised else vec_env,
            **{
                self.algorithm: getattr(
                    steady if self.steady else stable_baselines3, self.algorithm
                )
            },
        )
        model = self._model(names[self.algorithm], names["vec_env"], seed, arguments["model"])
        return model, {"total_timesteps": self.steps} | arguments["learn"]

    def _model(self, cls: Any, env: Any, seed: int, changes: dict[str, Any]) -> Any:
        settings = copy.deepcopy(self.settings) | changes  # SB3 edits `policy_kwargs`.
        model = cls("MlpPolicy", env, seed=seed, **settings)
        if self.earlier:
            trained = self.earlier.start(seed)[0].learn(self.earlier.steps)
            if self.loaded:
                trained.save(file := io.BytesIO())
                file.seek(0)
                return cls.load(file, env, **changes)
            model.policy.load_state_dict(trained.policy.state_dict())
        for name, parameter in model.policy.named_parameters() if self.frozen else ():
            parameter.requires_grad_(parameter.requires_grad and ".0." not in name)
        return model


def _run(code: str, **names: Any) -> dict[str, Any]:
    exec(code, names)
    return names


class _Altered(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(
        self, env: Env, inputs: float, rewards: float = 1, gap: str | None = None, at: int = 0
    ) -> None:
        super().__init__(env)
        self.observation_space = Box(-np.inf, np.inf, env.observation_space.shape)
        self._inputs, self._rewards, self._gap, self._steps_to_gap = inputs, rewards, gap, at

    def reset(self, **options: Any) -> Any:
        seen, info = self.env.reset(**options)
        return np.float32(seen * self._inputs), info

    def step(self, action: Any) -> Any:
        seen, reward, *rest = self.env.step(action)
        self._steps_to_gap -= 1
        gap = self._gap if self._steps_to_gap == 0 else None
        seen = np.float32(seen * (np.nan if gap == "observation" else self._inputs))
        return seen, np.nan if gap == "reward" else float(reward) * self._rewards, *rest
