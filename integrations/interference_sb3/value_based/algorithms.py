"""DQN, fitted Q iteration and approximate policy iteration, with one `train()`.

The target network is the paper's Q_k, and `target_update_interval` its T_eval.

|     | picks the next action | values it | acts with |
| --- | --- | --- | --- |
| DQN | frozen | frozen | online |
| FQI | frozen | frozen | frozen |
| API | frozen | online | frozen |
"""

import inspect
import math
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch.utils.hooks import RemovableHandle

from interference_monitor.learning import (
    Bootstrap,
    Joint,
    Minibatch,
    OnlineAware,
    Trainer,
    UpdateRule,
    ValueRange,
)
from interference_sb3 import policies
from interference_sb3.value_based import replay
from interference_sb3.value_based.multi_step import MultiStep
from interference_sb3.value_based.networks import QFunction, initialise_he

_SETTING_THE_MODE = (DQNPolicy.set_training_mode, policies.Policy.set_training_mode)
_ONLINE_AWARE_META_RATE = 0.5
"""With clipped targets, API can take larger steps than the policy's own default, and needs to."""


class UpdateSignals:
    """Hooks around a whole update, which may hold several optimizer steps or none."""

    def __init__(self) -> None:
        self.before: OrderedDict[int, Callable[[], object]] = OrderedDict()
        self.after: OrderedDict[int, Callable[[], object]] = OrderedDict()
        self.gradient: OrderedDict[int, Callable[[], object]] = OrderedDict()

    def register_gradient_hook(self, hook: Callable[[], object]) -> RemovableHandle:
        """For each step within an update, when its gradients are ready."""
        return _register(self.gradient, hook)

    def register_step_pre_hook(self, hook: Callable[[], object]) -> RemovableHandle:
        return _register(self.before, hook)

    def register_step_post_hook(self, hook: Callable[[], object]) -> RemovableHandle:
        return _register(self.after, hook)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no hooks, like the copy of an optimizer."""
        return UpdateSignals, ()


class DQN(stable_baselines3.DQN):
    """SB3's DQN, with its constructor and defaults, that is faster and runs staged policies."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        policy.__name__: policy for policy in policies.Policy.__subclasses__()
    }
    acts_with_frozen = False
    bootstraps_online = False
    uses_huber_loss = True
    _chose_greedily = False
    """Whether the latest action is known to be the greedy one."""

    @property
    def update_rule(self) -> UpdateRule:
        return getattr(self.policy, "update_rule", Joint())

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self._follow_networks()
        self._set_mode(True)
        optimizer, rule, signals = self.policy.optimizer, self.update_rule, self.update_signals
        self._update_learning_rate(optimizer)
        trainer = Trainer(
            self._online_q,
            optimizer,
            partial(self._sample_minibatches, batch_size),
            self.uses_huber_loss,
            self.max_grad_norm,
            signals.gradient.values(),
        )
        errors = []
        for _ in range(gradient_steps):
            for hook in signals.before.values():
                hook()
            errors.append(rule(trainer))
            for hook in signals.after.values():
                hook()
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if errors:
            joined = errors[0] if len(errors) == 1 else torch.cat(errors)
            self.logger.record("train/loss", trainer.loss(joined))

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As SB3's. FQI and API answer with the frozen network, which is their policy."""
        if deterministic and self._is_vectors(observation) and self._predicts_as_stock():
            if self.policy.training:
                self.policy.set_training_mode(False)
            actions = self._greedy_actions(np.array(observation, ndmin=2))
            return actions.reshape(np.shape(observation)[:-1]), state  # type: ignore[arg-type]
        if not self.acts_with_frozen:
            return super().predict(observation, state, episode_start, deterministic)
        online = self.policy.q_net
        self.policy.q_net = self.q_net_target  # so that a policy's own `_predict` has its say
        try:
            return super().predict(observation, state, episode_start, deterministic)
        finally:
            self.policy.q_net = online

    _greedy_predicts: ClassVar[tuple[Any, ...]] = (predict,)
    """Versions of `predict` whose exploring choice is ε-greedy, as SB3's is."""

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """SB3's choice from the same random numbers, without `predict`'s checks of its input."""
        self._chose_greedily = False
        if self.num_timesteps < learning_starts or not self._predicts_as_stock():
            return super()._sample_action(learning_starts, action_noise, n_envs)
        if np.random.rand() < self.exploration_rate:
            actions = np.array([self.action_space.sample() for _ in range(n_envs)])
            return actions, actions
        actions = self._greedy_actions(self._last_obs)
        self._chose_greedily = True
        return actions, actions

    def _greedy_actions(self, observations: Any) -> np.ndarray:
        network = self.q_net_target if self.acts_with_frozen else self.q_net
        if not self._acting_q.is_of(network):
            self._link_networks()
        self._set_mode(False)
        with torch.no_grad():
            values = self._acting_q(obs_as_tensor(observations, self.device))
        actions: np.ndarray = values.float().cpu().numpy().argmax(axis=1)
        return actions

    def _is_vectors(self, observation: Any) -> bool:
        """Whether it is one vector or several that SB3's checks would pass as they are."""
        space = self.policy.observation_space
        return (
            type(space) is spaces.Box
            and type(observation) is np.ndarray
            and observation.ndim in (1, 2)
            and observation.shape[-1:] == space.shape
        )

    @property
    def _acting_q(self) -> QFunction:
        return self._frozen_q if self.acts_with_frozen else self._online_q

    def _predicts_as_stock(self) -> bool:
        """Whether `predict` comes down to the argmax of a network that we hold."""
        policy = self.policy
        network = self.q_net_target if self.acts_with_frozen else self.q_net
        return (
            _function(self.predict) in self._greedy_predicts
            and _function(policy.predict) is DQNPolicy.predict
            and _function(policy.obs_to_tensor) is DQNPolicy.obs_to_tensor
            and _function(policy._predict) is DQNPolicy._predict
            and _function(network._predict) is QNetwork._predict
            and policy.q_net is self.q_net
        )

    def _set_mode(self, training: bool) -> None:
        setter = self.policy.set_training_mode
        if not self._online_q.ignores_mode or _function(setter) not in _SETTING_THE_MODE:
            setter(training)

    def _sample_minibatches(self, size: int, count: int) -> Minibatch:
        data = replay.sample(self.replay_buffer, count * size, self._vec_normalize_env)
        if data.discounts is None:
            discounts = torch.rsub(data.dones, self.gamma, alpha=self.gamma)  # γ − γ × done
        else:
            discounts = (1 - data.dones) * data.discounts
        with torch.no_grad():
            frozen = self._frozen_q(data.next_observations)
        observations, actions = data.observations, data.actions.long()
        if self.bootstraps_online:
            choice = frozen.argmax(dim=1, keepdim=True)
            bootstrap = Bootstrap(data.next_observations, choice, discounts)
            batch = Minibatch(observations, actions, data.rewards, bootstrap)
        else:
            targets = data.rewards.addcmul(discounts, frozen.amax(dim=1, keepdim=True))
            batch = Minibatch(observations, actions, targets)
        if count == 1 or type(self.replay_buffer) is ReplayBuffer:
            return batch
        # Some buffers sort a sample, as HER does into real and relabelled ones. Deal them out.
        return batch.part(torch.arange(len(actions)).view(-1, count).T.flatten())

    def _setup_model(self) -> None:
        super()._setup_model()
        self.update_signals = UpdateSignals()
        # SB3 saves no class, and a checkpoint of these three would otherwise look the same.
        self.saved_as = ("dqn", "fqi", "api")[self.acts_with_frozen + self.bootstraps_online]
        self._link_networks()

    def _follow_networks(self) -> None:
        if not (self._online_q.is_of(self.q_net) and self._frozen_q.is_of(self.q_net_target)):
            self._link_networks()

    def _link_networks(self) -> None:
        self.policy.is_trained_by_its_rule = True  # type: ignore[assignment]
        self._online_q, self._frozen_q = QFunction(self.q_net), QFunction(self.q_net_target)

    def _excluded_save_params(self) -> list[str]:
        links = ["update_signals", "_online_q", "_frozen_q", "_chose_greedily"]
        return [*super()._excluded_save_params(), *links]


class FQI(DQN):
    """Fitted Q iteration. It takes SB3's DQN arguments, and defaults to the paper's settings."""

    acts_with_frozen = True
    uses_huber_loss = False
    paper_defaults: ClassVar[dict[str, Any]] = {
        "learning_rate": 3e-4,
        "buffer_size": 10_000,
        "batch_size": 64,
        "train_freq": 1,
        "gradient_steps": -1,
        "target_update_interval": 200,
        "exploration_initial_eps": 0.1,
        "exploration_final_eps": 0.1,
        "max_grad_norm": math.inf,
    }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(stable_baselines3.DQN).bind(*args, **kwargs).arguments
        super().__init__(**self.paper_defaults | given)

    def learn(self, *args: Any, **kwargs: Any) -> Any:
        """As SB3's, with the run's folder named after the algorithm."""
        given = inspect.signature(super().learn).bind(*args, **kwargs).arguments
        given.setdefault("tb_log_name", type(self).__name__)
        return super().learn(**given)

    def _setup_model(self) -> None:
        given = self.policy_kwargs
        extractor = given.get(
            "features_extractor_class",
            getattr(self.policy_class, "extractor_class", None)
            or policies.default_extractor(self.observation_space),
        )
        if extractor is not NatureCNN:  # which ends in a hidden layer of its own
            self.policy_kwargs = {"net_arch": [128, 128]} | given
        super()._setup_model()
        initialise_he(self.q_net)
        self.q_net_target.load_state_dict(self.q_net.state_dict())


class API(MultiStep, FQI):
    """Approximate policy iteration: Sarsa for the greedy policy of the frozen network.

    Its target comes from the network that it trains, so Q can chase itself upwards. The target's
    Q is therefore clipped to what the rewards allow, and comes after three steps of rewards.

    :param paper: do neither, as in the paper.
    """

    bootstraps_online = True
    _chose_meta_rate = False

    def __init__(self, *args: Any, paper: bool = False, **kwargs: Any) -> None:
        # Only `load` puts off the set-up, and a file that has no `paper` is of the paper's form.
        self.paper = paper or not kwargs.get("_init_setup_model", True)
        self._saved_range = [0.0, 0.0]
        super().__init__(*args, **kwargs)

    @property
    def _wants_multi_step(self) -> bool:
        return not self.paper

    def _sample_minibatches(self, size: int, count: int) -> Minibatch:
        batch = super()._sample_minibatches(size, count)
        if self.value_range is None or batch.bootstrap is None:
            return batch
        # This update still uses the range from before it, which is the one that a monitor saw.
        low, high = self._saved_range
        self._saved_range = self.value_range.widen(batch.returns, batch.bootstrap.discounts)
        return batch._replace(value_range=(low, high))

    def _setup_model(self) -> None:
        self.value_range = None if self.paper else ValueRange(*self._saved_range).to(self.device)
        given = dict(self.policy_kwargs)
        if self._chose_meta_rate:  # It was saved with the user's own, perhaps in another form.
            given.pop("meta_rate", None)
        is_ours = not self.paper and self._policy_rule is OnlineAware and "meta_rate" not in given
        self._chose_meta_rate = is_ours
        self.policy_kwargs = given | ({"meta_rate": _ONLINE_AWARE_META_RATE} if is_ours else {})
        super()._setup_model()

    @property
    def _policy_rule(self) -> Any:
        return getattr(self.policy_class, "rule_class", None)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "value_range"]


def _function(method: Any) -> Any:
    """What a bound method runs, whether its class or the object itself overrides it."""
    return getattr(method, "__func__", None)


def _register(hooks: OrderedDict[int, Any], hook: Callable[[], object]) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle
