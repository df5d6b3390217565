"""The part of each SB3 policy that chooses actions, as the core's `Actor`."""

import copy
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.utils import obs_as_tensor
from torch.nn import functional

from interference_monitor import Replica, map_observations, private_rngs
from interference_monitor.learning import match_layer_norm
from interference_monitor.transfer import (
    Actor,
    Layer,
    distillation_loss,
    evaluating,
    layers_among,
    layers_of,
)
from interference_sb3 import internals, layout

ModelOrPath = BaseAlgorithm | str | os.PathLike[str]
Q_GAP = 0.03
"""Advice reads Q-values as logits in units of this share of their size. In fixed units it would
ask for gaps that small values cannot have, and TD updates would take long to undo them."""
_FEW_OBSERVATIONS = 100
_WITH_TARGETS = ("q_net", "quantile_net", "actor", "critic")


class PolicyActor(Actor):
    """Its network is the whole policy, so that layers have the names that users know."""

    output_kind: str

    def __init__(self, policy: Any, fields: dict[str, Any]) -> None:
        """`fields` are the model's attributes, live or saved."""
        super().__init__(policy)
        self.policy = policy
        self.normaliser, self.is_raw = internals.normalisation(fields)
        """Whether the policy takes observations without normalisation. None if that is unknown."""
        self.last_seen = internals.last_observations(fields)
        self.is_discrete = isinstance(policy.action_space, spaces.Discrete)

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The one that trains `outputs`."""
        optimizer: torch.optim.Optimizer = self.policy.optimizer
        return optimizer

    @property
    def statistics(self) -> dict[Any, Any]:
        """The normaliser's, by the key of the observation, or None if that is no dict."""
        statistics = self.normaliser.obs_rms if self.normaliser else {}
        return statistics if isinstance(statistics, dict) else {None: statistics}

    @property
    def has_new_normaliser(self) -> bool:
        """One that will learn its statistics, and has seen no more than a few resets."""
        is_learning = self.normaliser is not None and self.normaliser.training
        return is_learning and all(
            part.count < _FEW_OBSERVATIONS for part in self.statistics.values()
        )

    def critics(self, inputs: Any) -> dict[str, Callable[[], Any]]:
        """The forward pass of each further output, by a name that says what it means."""
        return {}

    def registered(self) -> dict[str, list[torch.nn.Module]]:
        """The modules that lead to each output, as far as SB3's layout of a policy tells."""
        raise NotImplementedError

    def branches(self, seen: Any) -> dict[str, list[Layer]]:
        """The layers that lead to each output, the acting one first.

        :param seen: real observations, which show the order of use. A made-up one may crash the
            network, so with None the layers count as they were registered.
        """
        policy = self.policy
        if seen is None:
            branches = {kind: layers_among(policy, on) for kind, on in self.registered().items()}
        else:
            inputs = obs_as_tensor(seen, self.device)
            with evaluating(policy):
                passes: dict[str, Any] = {self.output_kind: partial(self.outputs, inputs)}
                passes |= self.critics(inputs)
                branches = {kind: layers_of(policy, run) for kind, run in passes.items()}
        # The spread of continuous actions counts as part of the head.
        spread = [tensor for name, tensor in policy.named_parameters() if "log_std" in name]
        branches[self.output_kind][-1].tensors += spread
        return branches

    def sync_targets(self) -> None:
        for name in _WITH_TARGETS:
            if hasattr(self.policy, f"{name}_target"):
                weights = getattr(self.policy, name).state_dict()
                getattr(self.policy, f"{name}_target").load_state_dict(weights)

    def acting_modules(self) -> dict[str, torch.nn.Module]:
        return dict(self.policy.named_modules())

    def frozen_copy(self) -> PolicyActor:
        """With the weights and the statistics of this moment, in evaluation mode."""
        frozen = copy.copy(self)
        frozen.network = frozen.policy = Replica(self.policy).module
        frozen.normaliser = copy.deepcopy(self.normaliser)  # which leaves the environment behind
        frozen._head = None
        return frozen

    def trainable_copy(self) -> PolicyActor:
        """What is frozen here is frozen there too."""
        twin = self.frozen_copy()
        for theirs, ours in zip(twin.policy.parameters(), self.policy.parameters(), strict=True):
            theirs.requires_grad_(ours.requires_grad)
        return twin

    def check_normaliser(self, assume_raw: bool = True) -> None:
        """Refuse if observations cannot be brought to the scale that the policy knows."""
        if self.normaliser is None and not (assume_raw if self.is_raw is None else self.is_raw):
            raise ValueError(
                "This model may have been trained behind a VecNormalize, and its file holds none. "
                "Load it with its environment: `load(path, env=VecNormalize.load(...))`."
            )
        space = self.policy.observation_space
        if any(
            part.mean.shape != (space if key is None else space[key]).shape
            for key, part in self.statistics.items()
        ):
            raise ValueError(
                "Observations cannot be normalised, because another wrapper changes them after "
                "VecNormalize. Make VecNormalize the outermost wrapper."
            )

    def inputs(self, observations: Any) -> Any:
        rows = layout.fit("The data", "observations", observations, self.policy.observation_space)
        if self.normaliser is not None:
            rows = self.normaliser.normalize_obs(rows)
        return obs_as_tensor(map_observations(np.ascontiguousarray, rows), self.device)

    def labels(self, actions: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(actions, device=self.device)

    def as_seen(self, inputs: Any) -> Any:
        return preprocess_obs(inputs, self.policy.observation_space, self.policy.normalize_images)

    def advice_loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The imitation loss, for use beside the algorithm's own."""
        return self.imitation_loss(outputs, labels)

    def distillation_loss(self, outputs: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        """`teacher` holds logits for discrete actions, and else actions."""
        if self.is_discrete:
            return distillation_loss(outputs, teacher)
        return self.imitation_loss(outputs, self.labels(teacher.numpy(force=True)))

    def greedy_actions(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs.argmax(dim=1)


class QActor(PolicyActor):
    output_kind = "Q-values"

    def __init__(self, policy: Any, fields: dict[str, Any], frozen: bool = False) -> None:
        super().__init__(policy, fields)
        name = "q_net" if hasattr(policy, "q_net") else "quantile_net"
        self._online, self._name = name, f"{name}_target" if frozen else name

    def acting_modules(self) -> dict[str, torch.nn.Module]:
        return dict(getattr(self.policy, self._name).named_modules(prefix=self._online))

    def registered(self) -> dict[str, list[torch.nn.Module]]:
        return {self.output_kind: list(getattr(self.policy, self._name).modules())}

    def outputs(self, inputs: Any) -> torch.Tensor:
        values: torch.Tensor = getattr(self.policy, self._name)(inputs)
        return values.mean(dim=1) if values.ndim == 3 else values  # over QRDQN's quantiles

    def advice_loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        gap = q_gap(outputs)
        return gap * self.imitation_loss(outputs / gap, labels)

    def distillation_loss(self, outputs: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        gap = q_gap(outputs)
        return gap * distillation_loss(outputs / gap, teacher)


class StochasticActor(PolicyActor):
    """A2C's and PPO's. `outputs` are logits, or the means of continuous actions."""

    output_kind = "policy"

    def outputs(self, inputs: Any) -> torch.Tensor:
        policy = self.policy
        features = BasePolicy.extract_features(policy, inputs, policy.pi_features_extractor)
        outputs: torch.Tensor = policy.action_net(policy.mlp_extractor.forward_actor(features))
        return outputs

    def critics(self, inputs: Any) -> dict[str, Callable[[], Any]]:
        return {"value": lambda: self.policy.predict_values(inputs)}

    def registered(self) -> dict[str, list[torch.nn.Module]]:
        policy, hidden = self.policy, self.policy.mlp_extractor
        return {
            self.output_kind: [
                *policy.pi_features_extractor.modules(),
                *_modules_outside("value_net", hidden),
                *policy.action_net.modules(),
            ],
            "value": [
                *policy.vf_features_extractor.modules(),
                *_modules_outside("policy_net", hidden),
                *policy.value_net.modules(),
            ],
        }

    def labels(self, actions: np.ndarray) -> torch.Tensor:
        return super().labels(self.policy.scale_action(actions) if self._squashes else actions)

    def imitation_loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Continuous actions are regressed, which leaves the policy's noise to explore with."""
        space = self.policy.action_space
        if self.is_discrete:
            return super().imitation_loss(outputs, labels)
        if isinstance(space, spaces.MultiDiscrete):
            pairs = zip(outputs.split(space.nvec.tolist(), dim=1), labels.T, strict=True)
            return torch.stack([Actor.imitation_loss(self, *pair) for pair in pairs]).sum()
        if isinstance(space, spaces.MultiBinary):
            return functional.binary_cross_entropy_with_logits(outputs, labels.float())
        means = outputs.tanh() if self._squashes else outputs
        return functional.mse_loss(means, labels.flatten(1).float())

    def hits(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor | None:
        if isinstance(self.policy.action_space, spaces.Box):
            return None
        return self.greedy_actions(outputs) == labels

    def greedy_actions(self, outputs: torch.Tensor) -> torch.Tensor:
        space = self.policy.action_space
        if self.is_discrete:
            return super().greedy_actions(outputs)
        if isinstance(space, spaces.MultiDiscrete):
            parts = outputs.split(space.nvec.tolist(), dim=1)
            return torch.stack([part.argmax(dim=1) for part in parts], dim=1)
        if isinstance(space, spaces.MultiBinary):
            return (outputs > 0).float()
        actions = (outputs.tanh() if self._squashes else outputs).numpy(force=True)
        actions = actions.reshape(-1, *space.shape)
        if self._squashes:
            actions = self.policy.unscale_action(actions)
        return torch.as_tensor(actions.clip(space.low, space.high))

    @property
    def _squashes(self) -> bool:
        return bool(self.policy.squash_output)


class SquashedActor(PolicyActor):
    """SAC's and TD3's. `outputs` are greedy actions, scaled to lie from -1 to 1."""

    output_kind = "scaled actions"

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = self.policy.actor.optimizer
        return optimizer

    def outputs(self, inputs: Any) -> torch.Tensor:
        actor = self.policy.actor
        if not hasattr(actor, "get_action_dist_params"):
            return actor(inputs)  # type: ignore[no-any-return]
        means: torch.Tensor = actor.get_action_dist_params(inputs)[0]
        return means.tanh()

    def critics(self, inputs: Any) -> dict[str, Callable[[], Any]]:
        critic, actions = self.policy.critic, self.outputs(inputs).detach()

        def values(network: torch.nn.Module) -> Any:
            features = critic.extract_features(inputs, critic.features_extractor)
            return network(torch.cat([features, actions], dim=1))

        return {f"Q{n}": lambda q=q: values(q) for n, q in enumerate(critic.q_networks)}  # type: ignore[misc]

    def registered(self) -> dict[str, list[torch.nn.Module]]:
        critic = self.policy.critic
        return {self.output_kind: _modules_outside("log_std", self.policy.actor)} | {
            f"Q{n}": [*critic.features_extractor.modules(), *network.modules()]
            for n, network in enumerate(critic.q_networks)
        }

    def labels(self, actions: np.ndarray) -> torch.Tensor:
        return super().labels(self.policy.scale_action(actions)).flatten(1).float()

    def imitation_loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.mse_loss(outputs, labels)

    def hits(self, outputs: torch.Tensor, labels: torch.Tensor) -> None:
        return None

    def greedy_actions(self, outputs: torch.Tensor) -> torch.Tensor:
        scaled = outputs.numpy(force=True).reshape(-1, *self.policy.action_space.shape)
        return torch.as_tensor(self.policy.unscale_action(scaled))


def q_gap(values: torch.Tensor) -> float:
    """The difference of Q-values that counts as one unit of a logit."""
    return max(Q_GAP * values.detach().abs().mean().item(), 1e-6)


def _modules_outside(name: str, parent: torch.nn.Module) -> list[torch.nn.Module]:
    """All below `parent`, except for its child of that name."""
    children = (child for key, child in parent.named_children() if key != name)
    return [module for child in children for module in child.modules()]


def actor_of(model: ModelOrPath, acting: bool = False) -> PolicyActor:
    """Of a model, or of a file from `model.save`.

    :param acting: take the network that a live FQI or API acts with, not the one that it trains.
    """
    if isinstance(model, str | os.PathLike):
        policy, fields = _load_policy(model)
    elif isinstance(model, BaseAlgorithm):
        policy, fields = model.policy, vars(model)
    else:
        raise TypeError(f"Expected an SB3 model or its file, but got a {type(model).__name__}.")
    if isinstance(policy, torch.nn.Module) and next(policy.parameters(), None) is not None:
        if hasattr(policy, "q_net") or hasattr(policy, "quantile_net"):
            frozen = acting and getattr(model, "acts_with_frozen", False)
            return QActor(policy, fields, frozen=frozen)
        if hasattr(policy, "mlp_extractor") and not hasattr(policy, "lstm_actor"):
            return StochasticActor(policy, fields)
        if hasattr(policy, "actor") and hasattr(policy, "critic"):
            return SquashedActor(policy, fields)
    raise ValueError(
        f"{type(policy).__name__} is not supported. Use a PyTorch model without recurrence, such "
        "as DQN, A2C, PPO, SAC or TD3."
    )


def _load_policy(path: str | os.PathLike[str]) -> tuple[Any, dict[str, Any]]:
    """With SB3's loader, but without the algorithm and its buffer."""
    fields, weights, _ = load_from_zip_file(os.path.expanduser(path), device="cpu")
    if not fields or "policy" not in weights:
        raise ValueError(f"{path} was not written by an SB3 model's `save`.")
    options = fields["policy_kwargs"] | ({"use_sde": True} if fields.get("use_sde") else {})
    with private_rngs(torch.device("cpu"), 0):  # The user's classes draw their first weights.
        policy = fields["policy_class"](
            fields["observation_space"], fields["action_space"], lambda _: 0.0, **options
        )
    match_layer_norm(policy, weights["policy"])  # as a steady model's has
    policy.load_state_dict(weights["policy"])
    return policy, fields
