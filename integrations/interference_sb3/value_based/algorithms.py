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
from typing import Any, ClassVar

import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.utils import obs_as_tensor
from torch.utils.hooks import RemovableHandle

from interference_monitor.learning import Bootstrap, Joint, Minibatch, Problem, UpdateRule
from interference_sb3 import policies
from interference_sb3.value_based.networks import QFunction, depends_on_mode, initialise_he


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


class DQN(stable_baselines3.DQN):
    """SB3's DQN, with its constructor and defaults, that is faster and runs staged policies."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        policy.__name__: policy for policy in policies.Policy.__subclasses__()
    }
    acts_with_frozen = False
    bootstraps_online = False
    uses_huber_loss = True

    @property
    def update_rule(self) -> UpdateRule:
        return getattr(self.policy, "update_rule", Joint())

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self._follow_networks()
        problem, rule, signals = self._problem, self.update_rule, self.update_signals
        if self._depends_on_mode:
            self.policy.set_training_mode(True)
        problem.optimizer, problem.max_grad_norm = self.policy.optimizer, self.max_grad_norm
        self._update_learning_rate(problem.optimizer)
        self._minibatch_size = batch_size
        errors = []
        for _ in range(gradient_steps):
            for hook in signals.before.values():
                hook()
            errors.append(rule(problem))
            for hook in signals.after.values():
                hook()
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if errors:
            joined = errors[0] if len(errors) == 1 else torch.cat(errors)
            self.logger.record("train/loss", problem.loss(joined))

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As SB3's. FQI and API answer with the frozen network, which is their policy."""
        if not self.acts_with_frozen:
            return super().predict(observation, state, episode_start, deterministic)
        actions, _ = self.q_net_target.predict(observation)
        if not deterministic and np.random.rand() < self.exploration_rate:
            actions = self._random_actions(actions.size).reshape(actions.shape)
        return actions, state

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """SB3's choice from the same random numbers, without `predict`'s checks of its input."""
        if type(self).predict is not DQN.predict:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        if self.num_timesteps < learning_starts or np.random.rand() < self.exploration_rate:
            actions = self._random_actions(n_envs)
        else:
            self._follow_networks()
            q = self._frozen_q if self.acts_with_frozen else self._online_q
            with torch.no_grad():
                values = q(obs_as_tensor(self._last_obs, self.device))  # type: ignore[arg-type]
            actions = values.cpu().numpy().argmax(axis=1)
        return actions, actions

    def _random_actions(self, count: int) -> np.ndarray:
        return np.array([self.action_space.sample() for _ in range(count)])

    def _sample_minibatches(self, count: int) -> Minibatch:
        assert self.replay_buffer is not None
        data = self.replay_buffer.sample(count * self._minibatch_size, env=self._vec_normalize_env)
        discounts = (1 - data.dones) * (self.gamma if data.discounts is None else data.discounts)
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
        # Some buffers sort a sample, as HER does into real and relabelled rows. Deal them out.
        return batch.rows(torch.arange(len(actions)).view(-1, count).T.flatten())

    def _setup_model(self) -> None:
        super()._setup_model()
        self.update_signals = UpdateSignals()
        self._link_networks()

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        self._link_networks()  # Layers and hooks may have changed since.
        return super()._setup_learn(*args, **kwargs)

    def _follow_networks(self) -> None:
        if not (self._online_q.is_of(self.q_net) and self._frozen_q.is_of(self.q_net_target)):
            self._link_networks()

    def _link_networks(self) -> None:
        self.policy.is_trained_by_its_rule = True  # type: ignore[assignment]
        self._online_q, self._frozen_q = QFunction(self.q_net), QFunction(self.q_net_target)
        self._depends_on_mode = depends_on_mode(self.q_net)
        self._problem = Problem(
            self._online_q.trunk,
            self._online_q.head,
            list(self.q_net.parameters()),
            self.policy.optimizer,
            self._sample_minibatches,
            self.uses_huber_loss,
            plain=self._online_q.plain,
            gradient_hooks=self.update_signals.gradient.values(),
        )

    def _excluded_save_params(self) -> list[str]:
        links = ["update_signals", "_online_q", "_frozen_q", "_problem"]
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


class API(FQI):
    """Approximate policy iteration: Sarsa for the greedy policy of the frozen network."""

    bootstraps_online = True


# Otherwise SB3 calls these names unknown. This way they raise the error that names the fix.
stable_baselines3.DQN.policy_aliases = DQN.policy_aliases | stable_baselines3.DQN.policy_aliases


def _register(hooks: OrderedDict[int, Any], hook: Callable[[], object]) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle
