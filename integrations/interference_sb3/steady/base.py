"""What all steady algorithms share: the choice of remedies, and the three that all of them use."""

import warnings
from abc import abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar, Self

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file
from torch import nn

from interference_monitor.learning import (
    HeadRate,
    WeightAverage,
    add_layer_norm,
    heads_apart,
    normalised_layers,
    resting_copy,
)


class Steady(BaseAlgorithm):
    """Goes before an SB3 algorithm among a class's bases, and runs its `train()` unchanged.

    `policy` holds the live weights, which explore and are trained. `averaged_policy` holds their
    running average, which answers `predict(..., deterministic=True)`. Both are saved.

    :param remedies: some of the class's `all_remedies`; by default all. With none, training is
        SB3's own.
    """

    all_remedies: ClassVar[tuple[str, ...]] = ("layer_norm", "head_rate", "averaging")
    averaged_share: ClassVar[float] = 0.05
    """The average reaches back about this share of the run so far."""
    head_rate: ClassVar[HeadRate] = HeadRate()
    acting_part: ClassVar[str] = ""
    """The name of the part of the policy that chooses actions; empty for all of it."""

    def __init__(self, *args: Any, remedies: Collection[str] | None = None, **kwargs: Any) -> None:
        self.remedies: Any = remedies
        self.value_size = 0.0
        """The root mean square of the values that the heads must output."""
        self._rounds = 0
        """Calls of `train()` since the run began, or since somebody edited the weights."""
        self._is_learning = self._is_training = False
        self._looked_at: int | None = None
        super().__init__(*args, **kwargs)

    @property
    def averaged_policy(self) -> BasePolicy:
        """The policy to evaluate, export and deploy. Editing `policy` restarts it from there."""
        if "averaging" not in self.remedies:
            return self.policy
        if not self._is_learning or self._looked_at != self._rounds:  # Once for each evaluation.
            self._follow_edits()
            self._looked_at = self._rounds or None
        return self._averaged_policy

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> Any:
        """As SB3's, but a deterministic action is `averaged_policy`'s."""
        if deterministic:
            return self.averaged_policy.predict(observation, state, episode_start, deterministic)
        return super().predict(observation, state, episode_start, deterministic)

    def learn(self, *args: Any, **kwargs: Any) -> Self:
        self._is_learning = True
        try:
            return super().learn(*args, **kwargs)  # type: ignore[safe-super]
        finally:
            self._is_learning = False
            if self._average is not None and not self._average.is_at_rest:
                self._average.rest()

    def train(self, *args: Any, **kwargs: Any) -> None:
        if self._average is not None and self._average.is_at_rest:
            self._follow_edits()
        self._prepare_updates()
        self._is_training = True
        try:
            with heads_apart(self._value_optimizer, self._heads):
                super().train(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._is_training = False
        self._rounds += 1
        if self._average is not None:
            self._average.update(self._rounds)
            if not self._is_learning:
                self._average.rest()

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto"
    ) -> None:
        """As SB3's. Weights that come without an average start a new one."""
        given = load_path_or_dict
        if not isinstance(given, dict):
            _, given, _ = load_from_zip_file(given, device=device, load_data=False)
        given, rounds = dict(given), self._rounds
        self._check_layer_norm(given.get("policy", {}))
        average = given.pop(self._name_of_average, None)
        if self._average is not None:  # Last, so that the new live weights do not overwrite it.
            present = self._acting(self.averaged_policy).state_dict()
            given[self._name_of_average] = present if average is None else average
        super().set_parameters(given, exact_match, device)
        if average is not None:
            self._rounds = rounds
        elif self._average is not None and "policy" in given:
            self._restart_average()
            self._rounds = 0

    @abstractmethod
    def _value_networks(self) -> list[nn.Module]:
        """The layers after the features extractor, of the value networks and their targets."""

    @abstractmethod
    def _value_ends(self) -> list[nn.Module]:
        """For each value network that is trained, a module that ends in its head."""

    @property
    def _value_optimizer(self) -> torch.optim.Optimizer:
        return self.policy.optimizer

    @abstractmethod
    def _prepare_updates(self) -> None:
        """Called at the start of `train()`. It keeps `value_size` current."""

    def _setup_model(self) -> None:
        self.remedies = self._checked_remedies()  # Here, since `load` takes them too.
        super()._setup_model()  # type: ignore[safe-super]
        if "layer_norm" in self.remedies:
            for network in self._value_networks():
                add_layer_norm(network)
        if self.remedies:  # This wins back their time, but rounds differently than SB3.
            for owner in (self, *self.policy.modules()):
                for value in vars(owner).values():
                    _use_fast_kernels(value)
        self._average: WeightAverage | None = None
        if "averaging" in self.remedies:
            self._restart_average()
        self._link_remedies()

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        started = super()._setup_learn(*args, **kwargs)
        self._follow_edits()
        if self.num_timesteps == 0:  # A new run, perhaps on a new task: let the average keep up.
            self._rounds = 0
        self._link_remedies()
        return started

    def _link_remedies(self) -> None:
        """Find the layers that the remedies work on. Users replace some between runs."""
        ends = self._value_ends() if "head_rate" in self.remedies else []
        layers = [[m for m in end.modules() if isinstance(m, nn.Linear)] for end in ends]
        self._heads = [linear[-1] for linear in layers if linear]

    def _update_learning_rate(self, optimizers: Any) -> None:
        # Every `train()` begins with this, also a subclass's that never calls ours.
        if self.remedies and not self._is_training:
            warnings.warn(
                f"{type(self).__name__}.train() does not call the steady class's, so of the "
                "remedies only LayerNorm is at work, and alone it can harm. Call "
                "`super().train()`, or subclass SB3's class.",
                stacklevel=1,
            )
        super()._update_learning_rate(optimizers)
        self.head_rate.apply(self._value_optimizer, self.value_size)

    def _checked_remedies(self) -> tuple[str, ...]:
        known = self.all_remedies
        given = known if self.remedies is None else self.remedies
        is_list = isinstance(given, Collection) and not isinstance(given, str | dict)
        if not is_list or any(name not in known for name in given):
            raise ValueError(f"`remedies` must list some of {list(known)}, but is {given!r}.")
        return tuple(name for name in known if name in given)

    def _check_layer_norm(self, weights: dict[str, Any]) -> None:
        """The same weights are another function with LayerNorm than without."""
        ours, theirs = normalised_layers(self.policy.state_dict()), normalised_layers(weights)
        # SB3's `load` would take a ValueError for a fault of the optimizer's state.
        if any(f"{layer}.weight" in weights for layer in ours - theirs):
            rest = [name for name in self.all_remedies if name != "layer_norm"]
            raise RuntimeError(
                "These weights were trained without LayerNorm, which would change the values "
                f"that they give. To go on from them, pass `remedies={rest}`."
            )
        if theirs - ours:
            raise RuntimeError('These weights need LayerNorm. Keep "layer_norm" in `remedies`.')

    def _acting(self, policy: nn.Module) -> nn.Module:
        return policy.get_submodule(self.acting_part)

    @property
    def _name_of_average(self) -> str:
        return f"averaged_policy.{self.acting_part}".rstrip(".")

    def _follow_edits(self) -> None:
        if self._average is not None and self._average.is_stale(self._acting(self.policy)):
            self._restart_average()
            self._rounds = 0

    def _restart_average(self) -> None:
        live = self._acting(self.policy)
        attributes = [value for part in self.policy.modules() for value in vars(part).values()]
        distributions = [value for value in attributes if isinstance(value, Distribution)]
        try:
            self._averaged_policy: BasePolicy = resting_copy(self.policy, live, distributions)
        except (TypeError, RuntimeError) as error:
            raise ValueError(
                f"Averaging needs a copy of the policy, but copying it failed: {error}. Keep "
                'files, locks and the like outside it, or leave "averaging" out of `remedies`.'
            ) from error
        average = self._acting(self._averaged_policy)
        self._average = WeightAverage(live, average, self.averaged_share)
        self._average.rest()

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        modules, tensors = super()._get_torch_save_params()
        return modules + [self._name_of_average] * ("averaging" in self.remedies), tensors

    def _excluded_save_params(self) -> list[str]:
        links = ["_average", "_averaged_policy", "_heads", "_looked_at"]
        links += ["_is_learning", "_is_training"]
        return [*super()._excluded_save_params(), *links]


def _use_fast_kernels(optimizer: object) -> None:
    """For SB3's usual optimizers, unless the user has chosen a kernel."""
    if type(optimizer) in (torch.optim.Adam, torch.optim.RMSprop):
        for group in optimizer.param_groups:  # type: ignore[attr-defined]
            if group["foreach"] is None and group.get("fused") is None:
                group["fused" if "fused" in group else "foreach"] = True
