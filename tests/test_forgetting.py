"""Greedy returns and forgetting."""

import gc
import pickle
import resource
import shutil
import signal
import weakref

import ale_py
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from environments import Noise
from interference_monitor import read_record
from interference_sb3 import FQI, ForgettingCallback
from interference_sb3.greedy.rollouts import evaluation_env
from runs import Every, assert_same_tables, curve, fingerprint, small


def cartpole():
    return gymnasium.make("CartPole-v1")


LINEAR = {"net_arch": []}


def steer(model, is_good):
    """Make a linear policy balance the pole, or throw it over."""
    rule = torch.tensor([[0, 0, 0, 0], [0, 0, 10.0, 10.0]]) * (1 if is_good else -1)
    for name, parameter in model.policy.named_parameters():
        if "value" not in name:
            parameter.data.copy_(rule if parameter.ndim == 2 else torch.zeros(2))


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


def test_a_copy_rests_once_its_episode_is_counted():
    steps = []

    def counting():
        return gymnasium.wrappers.TransformReward(cartpole(), lambda r: steps.append(r) or r)

    env = make_vec_env(counting, 4)
    copies, callback = list(env.envs), ForgettingCallback(env, n_eval_episodes=6)
    model = small(PPO, policy_kwargs=LINEAR)
    steer(model, is_good=True)
    model.policy.action_net.weight.data[1, 3] = 0  # The pole then falls sooner or later.
    model.learn(0, callback)
    (mean,) = callback.history.evaluations["return"]
    assert mean == pytest.approx(plain_returns(model, 6))
    assert 0 < len(steps) - round(6 * mean) <= 6  # at most one step of each copy that rests
    assert env.envs == copies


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
    model = small(FQI, policy_kwargs=LINEAR, tensorboard_log=tmp_path)
    model.learn(
        600, callback=[Every(1, lambda model: steer(model, model.num_timesteps < 300)), callback]
    )
    table, folder = callback.history.evaluations, tmp_path / "FQI_1"
    returns = list(table["return"])
    forgetting = [max(returns[:k]) - returns[k] for k in range(1, 13)]
    assert callback.forgetting > 20
    assert list(table["timestep"]) == list(range(0, 601, 50))
    np.testing.assert_array_equal(table["forgetting"], [np.nan, *forgetting])
    assert callback.forgetting == pytest.approx(np.mean(sorted(forgetting)[-2:]))
    assert list(curve(folder, "forgetting/forgetting").values()) == pytest.approx(forgetting)
    assert curve(folder, "forgetting/tail")[600] == pytest.approx(callback.forgetting)
    assert_same_tables(read_record(folder, "forgetting").evaluations, table)


def test_an_evaluation_sees_the_policy_after_that_timesteps_sync():
    model = small(FQI, policy_kwargs=LINEAR, learning_starts=1_000)
    steer(model, is_good=False)

    def mend_online_network(_):
        steer(model, is_good=True)
        model.q_net_target.q_net[0].weight.data.neg_()

    callback = ForgettingCallback(cartpole(), eval_freq=None, n_eval_episodes=1)
    model.learn(110, callback=[Every(75, mend_online_network), callback])
    _, before_sync, after_sync = callback.history.evaluations["return"]
    assert before_sync < 20
    assert after_sync == plain_returns(model, 1) > 100


def steered(is_good, folder, env="CartPole-v1"):
    """Its policy never changes. Its value head tells its weights from another's."""
    model = small(A2C, env, LINEAR, learning_rate=0.0, n_steps=5, tensorboard_log=folder, seed=None)
    steer(model, is_good)
    return model


def greedy():
    return ForgettingCallback("CartPole-v1", eval_freq=50, n_eval_episodes=1, max_episode_steps=40)


def resumed(checkpoint, steps=50):
    callback = greedy()
    A2C.load(checkpoint, cartpole(), "cpu").learn(steps, callback, reset_num_timesteps=False)
    return callback.history


def test_a_resumed_run_remembers_its_own_returns_and_no_others(tmp_path):
    for name, is_good in (("poor", False), ("good", True), ("newest", True)):
        steered(is_good, tmp_path).learn(100, greedy()).save(tmp_path / name)
    for name in ("poor", "good", "poor"):  # SB3 sends all of them to the newest run's folder.
        table = resumed(tmp_path / name).evaluations
        assert list(table["timestep"]) == [0, 50, 100, 150]
        assert list(table["forgetting"][1:]) == [0, 0, 0]
        assert (table["return"] == 40).all() == (name == "good")


def test_a_fall_across_a_resumption_counts_and_is_handed_on(tmp_path):
    bare = DummyVecEnv([cartpole])  # With no Monitor, only the weights tell whose run it is.
    model = steered(True, tmp_path, bare).learn(100, greedy())
    model.learn(
        50, [Every(1, lambda model: steer(model, False)), greedy()], reset_num_timesteps=False
    )
    model.save(tmp_path / "fallen")
    table = resumed(tmp_path / "fallen").evaluations
    assert list(table["timestep"]) == [0, 50, 100, 150, 200]
    assert table["forgetting"][-1] == 40 - table["return"][-1] > 20


def test_a_checkpoint_from_the_middle_takes_up_only_what_came_before_it(tmp_path):
    model = steered(False, tmp_path)
    model._stats_window_size = 2  # Episodes leave SB3's memory between two evaluations.
    model.learn(250, [CheckpointCallback(145, tmp_path, "middle"), greedy()])
    checkpoint = tmp_path / "middle_145_steps"
    assert list(resumed(checkpoint, 5).evaluations["timestep"]) == [0, 50, 100, 145, 150]

    branch, callback = A2C.load(checkpoint, cartpole(), "cpu"), greedy()
    branch.learn(70, reset_num_timesteps=False)
    branch.learn(35, callback, reset_num_timesteps=False)
    assert not {150, 200} & set(callback.history.evaluations["timestep"])


@pytest.mark.parametrize("damage", ["absent", "garbled"])
def test_without_a_trail_the_record_opens_and_forgetting_counts_anew(damage, tmp_path):
    steered(True, tmp_path).learn(100, greedy()).save(tmp_path / "model")
    (trail,) = (tmp_path / "A2C_1").glob("*.trail")
    trail.unlink() if damage == "absent" else trail.write_bytes(b'[1]\n{"evalu\xff')
    history = resumed(tmp_path / "model")
    assert list(history.evaluations["timestep"]) == [100, 150]
    assert "counts from timestep 100" in history.info.notes[0]
    recorded = read_record(tmp_path / "A2C_1", "forgetting").evaluations
    assert list(recorded["timestep"]) == [0, 50, 100, 100, 150]


@pytest.mark.parametrize("error", [MemoryError, OSError, ValueError])
def test_a_failing_evaluation_is_left_out_and_training_is_unchanged(error):
    class Failing(gymnasium.Wrapper):
        resets = 0

        def reset(self, *, seed=None, options=None):
            self.resets += seed is not None
            return super().reset(seed=seed)

        def step(self, action):
            np.random.rand()
            if self.resets in (3, 4):
                raise error("broken")
            return super().step(action)

    expected = fingerprint(small().learn(80))
    callback = ForgettingCallback(Failing(cartpole()), eval_freq=20, n_eval_episodes=1)
    with pytest.warns(RuntimeWarning, match="timestep 40 failed") as warned:
        assert fingerprint(small().learn(80, callback)) == expected
    assert list(callback.history.evaluations["timestep"]) == [0, 20, 80]
    assert [f"forgetting: {note}" for note in callback.history.info.notes] == [
        str(warning.message) for warning in warned if warning.category is RuntimeWarning
    ]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("mishap", ["full disk", "folder replaced by a file"])
def test_evaluations_go_on_when_nothing_can_be_written(mishap, tmp_path):
    model, callback, folder = steered(False, None), greedy(), tmp_path / "run"
    model.set_logger(configure(str(folder), ["stdout"]))
    model.learn(50, callback)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        if mishap == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        else:
            shutil.rmtree(folder)
            folder.touch()
        model.learn(100, callback, reset_num_timesteps=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list(callback.history.evaluations["timestep"]) == [0, 50, 100, 150]
    assert callback.history.info.notes


def test_a_finished_callback_frees_its_model_at_once_and_can_be_pickled(tmp_path):
    model, callback = small(tensorboard_log=tmp_path), pickle.loads(pickle.dumps(greedy()))
    gc.disable()
    try:
        alive = weakref.ref(model.learn(60, callback))
        callback.on_training_end()  # RL Zoo calls it a second time.
        del model
        assert alive() is None
    finally:
        gc.enable()
    copied = pickle.loads(pickle.dumps(callback))
    assert list(copied.history.evaluations["timestep"]) == [0, 50]
    small().learn(100, copied)
    assert list(copied.history.evaluations["timestep"]) == [0, 50, 100]


def fixed_player(env, action):
    model = small(A2C, env, LINEAR, policy="MlpPolicy", learning_rate=0.0, n_steps=2)
    model.policy.action_net.bias.data[action] = 1e4
    return model


def test_an_atari_id_is_the_game_with_its_own_rewards():
    gymnasium.register_envs(ale_py)
    name, fire = "ALE/SpaceInvaders-v5", 1
    game = gymnasium.make(name)
    game.reset(seed=0)
    rewards = [game.step(fire)[1] for _ in range(150)]
    assert max(rewards) > 1
    callback = ForgettingCallback(name, eval_freq=2, n_eval_episodes=1, max_episode_steps=150)
    fixed_player(game, fire).learn(2, callback)
    assert list(callback.history.evaluations["return"]) == [sum(rewards)] * 2
    with pytest.raises(ValueError, match="also in Atari"):
        fixed_player(make_atari_env(name), fire).learn(2, callback)


def test_each_atari_evaluation_is_a_new_game_with_the_unclipped_score():
    gymnasium.register_envs(ale_py)
    envs = [make_atari_env("SpaceInvadersNoFrameskip-v4", seed=0) for _ in range(3)]
    envs[0].reset()
    rewards = [envs[0].step([1])[1][0] for _ in range(150)]
    score = sum(envs[0].get_attr("rewards")[0])
    assert score > sum(rewards) > 0
    callback = ForgettingCallback(envs[1], eval_freq=2, n_eval_episodes=1, max_episode_steps=150)
    fixed_player(envs[2], 1).learn(4, callback)
    assert list(callback.history.evaluations["return"]) == [score] * 3


def test_a_cut_episode_behind_a_vecmonitor_has_the_score_so_far():
    scaled = VecNormalize(VecMonitor(DummyVecEnv([cartpole])), norm_obs=False)
    callback = ForgettingCallback(scaled, eval_freq=5, n_eval_episodes=1, max_episode_steps=7)
    steered(True, None, VecNormalize(make_vec_env(cartpole), norm_obs=False)).learn(5, callback)
    assert list(callback.history.evaluations["return"]) == [7, 7]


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
    assert list(callback.history.evaluations["timestep"]) == [0, 32, 64]


def test_an_endless_episode_is_cut():
    endless = gymnasium.make("MountainCar-v0", max_episode_steps=-1)
    callback = ForgettingCallback(endless, eval_freq=10, n_eval_episodes=1, max_episode_steps=30)
    small(env="MountainCar-v0").learn(10, callback=callback)
    assert list(callback.history.evaluations["return"]) == [-30, -30]


def test_environments_that_cannot_work():
    shared = cartpole()
    for model, callback, message in [
        (small(env=shared), ForgettingCallback(shared), "is the training environment"),
        (small(), ForgettingCallback("Acrobot-v1"), "the same way"),
        (small(), ForgettingCallback(EVAL_ENVS["SB3 normalised"]()), "has none"),
        (small(MaskablePPO), ForgettingCallback("CartPole-v1"), "`action_masks` method"),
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
    assert callback.history.evaluations["return"][-1] == plain_returns(model, 3)


@pytest.mark.parametrize("limit", [20, 500])
def test_the_batched_acrobot_is_gymnasiums(limit):
    fast = evaluation_env("Acrobot-v1", 6, max_episode_steps=limit)
    plain = gymnasium.make_vec("Acrobot-v1", 6, max_episode_steps=limit)
    observations, running = plain.reset(seed=3)[0], np.ones(6, bool)
    np.testing.assert_array_equal(fast.reset(seed=3)[0], observations)
    goals = 0
    while running.any():
        actions = np.where(observations[:, 5] > 0, 2, 0)
        ours, (observations, *theirs) = fast.step(actions), plain.step(actions)
        for got, expected in zip(ours[:4], [observations, *theirs], strict=False):
            np.testing.assert_allclose(got[running], expected[running], atol=1e-5)
        goals += (running & theirs[1]).sum()
        running &= ~(theirs[1] | theirs[2])
    assert goals == (6 if limit == 500 else 0)
