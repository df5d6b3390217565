"""The transitions that reach the reservoir are the ones that happened."""

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper, VecMonitor, VecNormalize

from environments import Logged, Noise
from interference_monitor import Batch, Transitions
from interference_sb3 import InterferenceCallback
from interference_sb3.monitoring.buffers import BufferReader, ReadingPosition
from interference_sb3.monitoring.learners import learner_for
from runs import Every, small


@pytest.mark.parametrize("algorithm", [DQN, SAC, PPO])
@pytest.mark.parametrize("wrap", ["plain", "normalised", "monitored"])
def test_kept_transitions_are_what_the_environment_gave(algorithm, wrap):
    inner = make_vec_env(lambda: Noise(continuous=algorithm is not DQN), 2, wrapper_class=Logged)
    env = inner if wrap == "plain" else VecNormalize(inner, clip_obs=1e6)
    with pytest.warns(UserWarning, match="Monitor"):
        monitored = VecMonitor(env)
    callback = InterferenceCallback()
    small(algorithm, monitored if wrap == "monitored" else env).learn(96, callback=callback)
    steps = [step for pair in zip(*(env.steps for env in inner.envs), strict=True) for step in pair]
    expected, kept = Transitions(*zip(*steps, strict=True)), callback.transitions
    assert expected.terminated.any()
    for name, column in expected.columns().items():
        np.testing.assert_allclose(kept.columns()[name], column, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("n_steps", [1, 4])
def test_buffer_rows_equal_the_hosts_samples(n_steps):
    env = VecNormalize(make_vec_env(Noise), clip_reward=0.4)
    model = small(DQN, env, n_steps=n_steps, buffer_size=70, gamma=0.9).learn(100)
    reader, learner = BufferReader(model, ReadingPosition()), learner_for(model)
    numbers = np.arange(*reader.new_numbers(has_stored=False))
    assert list(numbers) == list(range(30, 100 - n_steps + 1))
    batch = Batch.of(learner.normaliser()(reader.fetch(numbers)), learner.gamma, torch.zeros(1))
    host = model.replay_buffer._get_samples(numbers % 70, env)
    discounts = (1 - host.dones) * (0.9 if host.discounts is None else host.discounts)
    torch.testing.assert_close(batch.observations, host.observations)
    torch.testing.assert_close(batch.next_observations, host.next_observations)
    torch.testing.assert_close(batch.returns, host.rewards[:, 0])
    torch.testing.assert_close(batch.discounts, discounts[:, 0].float())


def test_a_buffer_that_is_emptied_adds_no_rows_twice():
    callback = InterferenceCallback()
    model = small().learn(100, callback=callback)
    model.replay_buffer.reset()
    model.learn(60, callback=callback, reset_num_timesteps=False)
    assert len(np.unique(callback.transitions.observations, axis=0)) == 160
    assert len(callback.transitions) == 160


def test_a_buffer_loaded_mid_run_becomes_the_past(tmp_path):
    small(seed=5).learn(300).save_replay_buffer(tmp_path / "buffer")
    callback = InterferenceCallback()
    load = Every(100, lambda model: model.load_replay_buffer(tmp_path / "buffer"))
    small().learn(150, callback=[callback, load])
    assert len(callback.transitions) == 350


class Penalised(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, np.full_like(rewards, -5), dones, infos


@pytest.mark.parametrize("norm_reward", [False, True])
def test_a_reward_wrapper_outside_vec_normalize(norm_reward):
    env = Penalised(VecNormalize(make_vec_env(Noise), norm_obs=False, norm_reward=norm_reward))
    callback = InterferenceCallback()
    model = small(PPO, env).learn(32, callback=callback)
    assert set(learner_for(model).normaliser()(callback.transitions).rewards) == {-5}


def test_the_summary_says_when_returns_span_several_steps():
    callback = InterferenceCallback()
    small(n_steps=3).learn(40, callback=callback)
    assert "up to 3 steps" in str(callback.summary())


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_no_episode_is_lost_where_many_end_at_once(algorithm):
    env = make_vec_env("CartPole-v1", 8, env_kwargs={"max_episode_steps": 2})
    callback = InterferenceCallback(window=2_000)
    settings = {"train_freq": 64} if algorithm is DQN else {"n_steps": 64, "batch_size": 512}
    small(algorithm, env, **settings).learn(1_024, callback=callback)
    assert callback.history.episodes["episodes"].sum() == 512
