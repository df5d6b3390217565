"""Where iterations begin and end."""

import pytest
from sb3_contrib import QRDQN
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env

from interference_sb3 import InterferenceCallback
from runs import small


@pytest.mark.parametrize("algorithm", [DQN, QRDQN])
@pytest.mark.parametrize(
    ("n_envs", "settings"),
    [
        (1, {"target_update_interval": 75}),
        (3, {"target_update_interval": 100, "train_freq": 1}),
        (1, {"target_update_interval": 10, "train_freq": 64, "gradient_steps": 25}),
        (1, {"target_update_interval": 60, "tau": 0.3}),
    ],
)
def test_iterations_follow_real_changes_of_the_target(algorithm, n_envs, settings):
    model = small(algorithm, make_vec_env("CartPole-v1", n_envs), **settings)
    target, lengths = model.q_net_target if algorithm is DQN else model.quantile_net_target, {}

    def count(*_):
        key = next(target.parameters()).detach().numpy().tobytes()
        lengths[key] = lengths.get(key, 0) + 1

    model.policy.optimizer.register_step_pre_hook(count)
    callback = InterferenceCallback.paper()
    model.learn(400, callback=callback)
    assert list(callback.history.iterations["measured"]) == list(lengths.values())
    assert len(lengths) > 3
    assert callback.summary().target_iterations


class OwnSync(DQN):
    def _on_step(self):
        self.q_net_target.load_state_dict(self.q_net.state_dict())


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        (DQN, "CartPole-v1", {"target_update_interval": 1, "tau": 0.05, "train_freq": 1}),
        (DQN, "CartPole-v1", {"target_update_interval": 19, "train_freq": 1}),
        (OwnSync, "CartPole-v1", {"train_freq": 1}),
        (SAC, "Pendulum-v1", {"train_freq": 1}),
        (A2C, "CartPole-v1", {"n_steps": 1}),
    ],
)
def test_fixed_windows_where_the_target_does_not_rest(algorithm, env, settings):
    callback = InterferenceCallback.paper()
    small(algorithm, env, **settings).learn(230 if algorithm is A2C else 250, callback=callback)
    assert list(callback.history.iterations["measured"]) == [200, 30]
    assert not callback.summary().target_iterations


def test_an_on_policy_iteration_is_a_rollouts_updates():
    callback = InterferenceCallback.paper()
    small(PPO).learn(48, callback=callback)
    assert list(callback.history.iterations["timestep"]) == [16, 32, 48]
    assert list(callback.history.iterations["measured"]) == [20, 20, 20]


def test_a_target_that_never_changed_makes_one_iteration():
    callback = InterferenceCallback.paper()
    small(target_update_interval=10_000).learn(600, callback=callback)
    assert list(callback.history.iterations["measured"]) == [290]


def test_a_subclass_with_its_own_on_step_keeps_its_iterations():
    class Logging(DQN):
        def _on_step(self):
            super()._on_step()

    callback = InterferenceCallback.paper()
    small(Logging).learn(148, callback=callback)
    assert list(callback.history.iterations["measured"]) == [14, 25, 25]
