"""A change to an SB3 script, as code to paste."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from interference_monitor.diagnosis.case import Case

NUMPY = "import numpy as np"
_HAVE_STEADY_FORM = ("A2C", "DQN", "PPO", "SAC", "TD3")


@dataclass(frozen=True)
class Change:
    """`str` gives the code. In it, `...` stands for the arguments that stay as they are."""

    maker: str
    """What makes the model, such as `PPO` or `PPO.load`."""
    imports: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    """They come before the model is made. `env` is one environment, and `vec_env` all of them."""
    arguments: dict[str, str] = field(default_factory=dict)
    """Of the model's constructor, each as code."""
    learn: dict[str, str] = field(default_factory=dict)
    """Arguments of `learn`."""

    def __or__(self, other: Change) -> Change:
        """Both. Where they differ on an argument, this one holds."""
        return Change(
            self.maker,
            tuple(dict.fromkeys(self.imports + other.imports)),
            tuple(dict.fromkeys(self.lines + other.lines)),
            self.arguments | other.arguments | self.arguments,
            self.learn | other.learn | self.learn,
        )

    def __bool__(self) -> bool:
        return bool(str(self))

    def __str__(self) -> str:
        calls = {f"model = {self.maker}": self.arguments, "model.learn": self.learn}
        edits = [
            f"{call}(..., {', '.join(f'{name}={code}' for name, code in arguments.items())})"
            for call, arguments in calls.items()
            if arguments
        ]
        return "\n".join([*self.imports, *self.lines, *edits])


def code(case: Case, *imports: str, **parts: Any) -> Change:
    is_loaded = case.info.was_loaded and case.was_pretrained
    return Change(f"{case.algorithm}{'.load' * is_loaded}", imports, **parts)


def arguments(case: Case, **values: object) -> Change:
    codes = {name: f"{v:.3g}" if isinstance(v, float) else str(v) for name, v in values.items()}
    return code(case, arguments=codes)


def longer(case: Case) -> Change:
    return code(case, learn={"total_timesteps": f"{3 * case.info.timestep:_}"})


def steady(case: Case) -> Change:
    """Empty where there is no such class, or it would have to take over a stock model's weights."""
    is_stock = case.algorithm in _HAVE_STEADY_FORM and "remedies" not in case.info.setup
    if not is_stock or case.was_pretrained:
        return code(case)
    return code(case, f"from interference_sb3.steady import {case.algorithm}")


def normalised(case: Case, parts: Collection[str] = ("inputs", "rewards")) -> Change:
    """A VecNormalize that is there is replaced, since switching it on gives it no statistics."""
    keys, is_wrapped = case.info.setup.get("normalisable"), _is_normalised(case)
    switches = {"norm_obs": "inputs" in parts and keys != "[]", "norm_reward": "rewards" in parts}
    options = ["vec_env.venv" if is_wrapped else "vec_env"]
    options += [
        f"{n}={f'vec_env.{n}' if is_wrapped else False}" for n, on in switches.items() if not on
    ]
    if keys not in (None, "[]") and (switches["norm_obs"] or is_wrapped):
        options.append(f"norm_obs_keys={keys}")
    if switches["norm_reward"] and abs((gamma := case.setting("gamma")) - 0.99) > 1e-9:
        options.append(f"gamma={gamma:g}")
    source = "from stable_baselines3.common.vec_env import VecNormalize"
    return code(case, source, lines=(f"vec_env = VecNormalize({', '.join(options)})",))


def bolder(case: Case) -> Change:
    """More exploration than the model has. Empty if it has all that we would advise."""
    setup, change = case.info.setup, code(case)
    if "exploration_fraction" in setup:
        if case.setting("exploration_fraction") < 0.5:
            change = arguments(case, exploration_fraction=0.5)
        return change | steady(case)
    if "policy_delay" in setup and "ent_coef" not in setup:
        noise = "OrnsteinUhlenbeckActionNoise"
        if noise in setup.get("action_noise", ""):
            return change
        return code(
            case,
            NUMPY,
            f"from stable_baselines3.common.noise import {noise}",
            lines=("zeros = np.zeros(vec_env.action_space.shape)",),
            arguments={"action_noise": f"{noise}(zeros, zeros + 0.5)"},
        )
    if case.has_continuous_actions and setup.get("use_sde") != "True":
        change = arguments(case, use_sde=True)
    elif case.setting("ent_coef") < 0.01 and "tau" not in setup and case.algorithm != "TRPO":
        change = arguments(case, ent_coef=0.01)
    if "tau" in setup:
        return change
    return change | (code(case) if _is_normalised(case) else normalised(case)) | steady(case)


def _is_normalised(case: Case) -> bool:
    return case.info.setup.get("normalised") == "True"
