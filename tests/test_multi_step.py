"""The three-step targets of the steady DQN, SAC and TD3."""

import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from environments import Logged, Noise
from interference_sb3 import InterferenceCallback, steady
from reference import MLP_BLOCKS, Reference, in_float64, tensors
from runs import small

NAMES = ["DQN", "SAC", "TD3"]


def plain_returns(steps, gamma):
    """By first observation: return, discount and last observation, from the environment's log."""
    found = {}
    for start in range(len(steps)):
        total, discount = 0.0, 1.0
        for index in range(start, min(start + 3, len(steps))):
            if index > start and not np.array_equal(steps[index - 1][3], steps[index][0]):
                break
            _, _, reward, last, terminated = steps[index]
            total, discount = total + discount * reward, discount * gamma * (not terminated)
        found[steps[start][0].tobytes()] = total, discount, last
    return found


def assert_samples_match(model, logs):
    expected = {k: v for log in logs for k, v in plain_returns(log.steps, model.gamma).items()}
    data = model.replay_buffer.sample(1_000)
    returns, discounts, lasts = zip(
        *(expected[first.numpy().tobytes()] for first in data.observations), strict=True
    )
    np.testing.assert_allclose(data.rewards.flatten(), returns, atol=1e-5)
    np.testing.assert_allclose((data.discounts * (1 - data.dones)).flatten(), discounts, atol=1e-6)
    np.testing.assert_array_equal(data.next_observations, lasts)
    assert {0, 1, 2, 3} == {round(np.emath.logn(model.gamma, d)) if d else 0 for d in discounts}


def logged_model(name="DQN", library=steady, n_envs=1, **settings):
    logs = [Logged(Noise(continuous=name != "DQN")) for _ in range(n_envs)]
    env = make_vec_env(iter(logs).__next__, n_envs)
    return small(getattr(library, name), env, gamma=0.9, **settings), logs


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("n_envs", [1, 2])
def test_no_return_runs_across_the_reset_between_two_runs(name, n_envs):
    model, logs = logged_model(name, n_envs=n_envs, buffer_size=70)
    for _ in range(10):
        model.learn(12)
    assert_samples_match(model, logs)


def test_samples_equal_those_of_sb3s_n_step_buffer():
    env = VecNormalize(make_vec_env(Noise, 2), clip_reward=0.4)
    samples = []
    for library, settings in ((steady, {}), (stable_baselines3, {"n_steps": 3})):
        model = small(library.DQN, env, buffer_size=70, learning_starts=500, **settings).learn(100)
        samples.append(model.replay_buffer)
    for index, buffer in enumerate(samples):
        np.random.seed(0)
        samples[index] = buffer.sample(500, env)
    torch.testing.assert_close(*samples)


def test_a_mark_goes_when_its_slot_is_overwritten():
    options = {"handle_timeout_termination": False}
    model, _ = logged_model(buffer_size=40, replay_buffer_kwargs=options)
    for _ in range(20):
        model.learn(2)
    assert model.replay_buffer.timeouts.sum() > 10
    assert not model.learn(50).replay_buffer.timeouts.any()


def test_a_stock_buffer_and_a_new_gamma_are_followed(tmp_path):
    stock, logs = logged_model(library=stable_baselines3, buffer_size=70)
    for _ in range(10):
        stock.learn(12)
    stock.save_replay_buffer(tmp_path / "buffer")
    model, _ = logged_model()
    model.learn(30).load_replay_buffer(tmp_path / "buffer")
    model.train(1, 16)
    assert_samples_match(model, logs)
    model.gamma = 0.5
    model.train(1, 16)
    assert_samples_match(model, logs)


def test_a_saved_buffer_is_sb3s_own(tmp_path):
    model, _ = logged_model()
    model.learn(60).save_replay_buffer(tmp_path / "buffer")
    assert b"interference" not in (tmp_path / "buffer.pkl").read_bytes()
    stock, _ = logged_model(library=stable_baselines3)
    stock.load_replay_buffer(tmp_path / "buffer")
    assert type(stock.replay_buffer) is ReplayBuffer
    np.testing.assert_array_equal(stock.replay_buffer.rewards, model.replay_buffer.rewards)
    assert stock.learn(40).replay_buffer.size() == 100


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, 3),
        ({"n_steps": 1}, 1),
        ({"n_steps": 5}, 5),
        ({"remedies": ["averaging"]}, 1),
        ({"replay_buffer_class": type("Own", (ReplayBuffer,), {})}, 1),
        (
            {
                "optimize_memory_usage": True,
                "replay_buffer_kwargs": {"handle_timeout_termination": False},
            },
            1,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:`n_steps=5` is ignored")  # SB3 says so wrongly on loading.
def test_the_users_own_choice_stands_and_is_saved(settings, steps, tmp_path):
    model, _ = logged_model(**settings)
    model.learn(30).save(tmp_path / "model")
    for each in (model, steady.DQN.load(tmp_path / "model")):
        assert getattr(each.replay_buffer, "n_steps", 1) == steps


def test_the_monitor_measures_the_three_step_target():
    model, (log,) = logged_model()
    model.learn(6).learn(6)
    target = in_float64(model.q_net_target)

    def complete():
        return log.steps[:-2]

    def values(network):
        observations, actions, *_ = map(np.array, zip(*complete(), strict=True))
        return network(tensors(observations)).gather(1, tensors(actions).reshape(-1, 1))

    def targets():
        target.load_state_dict(model.q_net_target.state_dict())
        known = plain_returns(log.steps, model.gamma)
        rows = [known[step[0].tobytes()] for step in complete()]
        returns, discounts, lasts = map(tensors, zip(*rows, strict=True))
        return returns + discounts * target(lasts).amax(dim=1)

    reference = Reference(model.policy.optimizer, model.q_net, values, targets, MLP_BLOCKS)
    monitor = InterferenceCallback.paper()
    model.learn(80, monitor)
    reference.check(monitor.history)
