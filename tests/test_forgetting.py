"""Greedy returns and forgetting."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from environments import Noise
from interference_monitor import read_record
from interference_sb3 import FQI, ForgettingCallback
from runs import assert_same_tables, curve, fingerprint, small


def cartpole():
    return gymnasium.make("CartPole-v1")


def plain_returns(model, episodes, gamma=1.0):
    normaliser, returns = model.get_vec_normalize_env(), []
    for seed in range(episodes):
        env, rewards, done = cartpole(), [], False
        observation, _ = env.reset(seed=seed)
        while not done:
            inputs = normaliser.normalize_obs(observation) if normaliser else observation
            observation, reward, *ends, _ = env.step(model.predict(inputs, deterministic=True)[0])
            rewards.append(gamma ** len(rewards) * reward)
            done = any(ends)
        returns.append(sum(rewards))
    return np.mean(returns)


EVAL_ENVS = {
    "single": cartpole,
    "SB3": lambda: make_vec_env("CartPole-v1", 3),
    "SB3 normalised": lambda: VecNormalize(make_vec_env("CartPole-v1", 3)),
    **{
        mode.name: lambda m=mode: SyncVectorEnv([cartpole] * 2, autoreset_mode=m)
        for mode in AutoresetMode
    },
}


@pytest.mark.parametrize("discounted", [False, True])
@pytest.mark.parametrize("kind", EVAL_ENVS)
def test_the_return_equals_plain_rollouts(kind, discounted):
    callback = ForgettingCallback(
        EVAL_ENVS[kind](), eval_freq=160, n_eval_episodes=5, discounted=discounted
    )
    model = small(PPO, VecNormalize(make_vec_env("CartPole-v1"))).learn(320, callback=callback)
    expected = plain_returns(model, 5, model.gamma if discounted else 1.0)
    assert callback.history.evaluations["return"][-1] == pytest.approx(expected)


def test_forgetting_in_history_events_and_record(tmp_path):
    callback = ForgettingCallback.paper("CartPole-v1", n_eval_episodes=4)
    assert callback.forgetting is None
    small(FQI, tensorboard_log=tmp_path, learning_rate=1e-2).learn(600, callback=callback)
    table, folder = callback.history.evaluations, tmp_path / "FQI_1"
    returns = list(table["return"])
    forgetting = [max(returns[:k]) - returns[k] for k in range(1, 12)]
    assert list(table["timestep"]) == list(range(50, 601, 50))
    np.testing.assert_array_equal(table["forgetting"], [np.nan, *forgetting])
    assert callback.forgetting == np.mean(sorted(forgetting)[-2:]) > 0
    assert list(curve(folder, "forgetting/forgetting").values()) == pytest.approx(forgetting)
    assert curve(folder, "forgetting/tail")[600] == pytest.approx(callback.forgetting)
    assert_same_tables(read_record(folder, "forgetting").evaluations, table)


def test_an_evaluation_sees_the_policy_after_that_timesteps_sync():
    settings = {"learning_rate": 1e-2, "gradient_steps": 1}
    callback = ForgettingCallback(cartpole(), eval_freq=None, n_eval_episodes=2)
    small(FQI, **settings).learn(320, callback=callback)
    expected = [plain_returns(small(FQI, **settings).learn(steps), 2) for steps in (150, 200, 250)]
    assert list(callback.history.evaluations["return"][2:5]) == expected
    assert len(set(expected)) > 1


def test_a_resumed_run_remembers_its_best(tmp_path):
    first, second = (ForgettingCallback("CartPole-v1", eval_freq=50) for _ in range(2))
    model = small(tensorboard_log=tmp_path).learn(200, callback=first)
    model.learn(50, callback=second, reset_num_timesteps=False)
    best, now = first.history.evaluations["return"].max(), second.history.evaluations
    assert list(now["timestep"]) == [50, 100, 150, 200, 250]
    assert now["forgetting"][-1] == best - now["return"][-1]

    for record in (tmp_path / "DQN_1").glob("*.jsonl"):
        record.write_text("")
    third = ForgettingCallback("CartPole-v1", eval_freq=50)
    model.learn(50, callback=third, reset_num_timesteps=False)
    assert list(third.history.evaluations["timestep"]) == [300]


class UsesGlobalRng(Noise):
    def step(self, action):
        np.random.rand()
        return super().step(action)


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: small(DQN, UsesGlobalRng()),
        lambda: small(SAC, UsesGlobalRng(continuous=True), use_sde=True),
        lambda: small(PPO, VecNormalize(make_vec_env(UsesGlobalRng, 2))),
        lambda: small(MaskablePPO, UsesGlobalRng()),
        lambda: RecurrentPPO(
            "MlpLstmPolicy", Noise(), n_steps=16, batch_size=16, n_epochs=1, seed=0
        ),
        lambda: small(DQN, Noise("image")),
    ],
)
def test_training_is_unchanged(make_model):
    expected = fingerprint(make_model().learn(64))
    model = make_model()
    kind = "image" if len(model.observation_space.shape) == 3 else "vector"
    eval_env = make_vec_env(lambda: UsesGlobalRng(kind, isinstance(model, SAC)), 2, seed=0)
    callback = ForgettingCallback(eval_env, eval_freq=32, random_first_action=True)
    assert fingerprint(model.learn(64, callback=callback)) == expected
    assert list(callback.history.evaluations["timestep"]) == [32, 64]


def test_an_endless_episode_is_cut():
    endless = gymnasium.make("MountainCar-v0", max_episode_steps=-1)
    callback = ForgettingCallback(endless, eval_freq=10, n_eval_episodes=1, max_episode_steps=30)
    small(env="MountainCar-v0").learn(10, callback=callback)
    assert list(callback.history.evaluations["return"]) == [-30]


def test_environments_that_cannot_work():
    shared = cartpole()
    for model, callback, message in [
        (small(env=shared), ForgettingCallback(shared), "is the training environment"),
        (small(), ForgettingCallback("Acrobot-v1"), "the same way"),
        (small(), ForgettingCallback(EVAL_ENVS["SB3 normalised"]()), "has none"),
        (small(PPO), ForgettingCallback.paper("CartPole-v1"), "Set `eval_freq`"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.learn(10, callback=callback)
    with pytest.raises(TypeError, match="vector environment"):
        ForgettingCallback(cartpole)


def test_a_monitored_environment_gives_the_score_before_reward_wrappers():
    def scaled(env):
        return gymnasium.wrappers.TransformReward(env, lambda reward: 0.1 * reward)

    eval_env = make_vec_env("CartPole-v1", 2, wrapper_class=scaled)
    callback = ForgettingCallback(eval_env, eval_freq=40, n_eval_episodes=3)
    model = small().learn(40, callback=callback)
    assert list(callback.history.evaluations["return"]) == [plain_returns(model, 3)]
