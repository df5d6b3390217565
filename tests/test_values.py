"""What `pretrain` does for a Q-network beyond the actions: values, the buffer and the optimizer."""

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.atari_wrappers import ClipRewardEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from environments import OBSERVATIONS, Logged, Noise
from interference_monitor import Transitions
from interference_sb3 import pretrain, steady
from runs import changed, fingerprint, random_transitions, small, weights
from test_pretraining import LABELS, ROWS, dataset_of

LENGTH, GAMMA = 4, 0.8
STATES = np.eye(LENGTH + 1, dtype=np.float32)
QUICK = {"progress": False, "epochs": 10, "learning_rate": 1e-2}


class Corridor(gymnasium.Env):
    """Action 1 steps towards a prize of 100 at the end, and action 0 waits."""

    observation_space = gymnasium.spaces.Box(0, 1, (LENGTH + 1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return STATES[0], {}

    def step(self, action):
        self.place += int(action)
        return STATES[self.place], 100.0 * (self.place == LENGTH), self.place == LENGTH, False, {}


def walks(steps=400):
    env, generator = Logged(Corridor()), np.random.default_rng(0)
    env.reset()
    for _ in range(steps):
        if env.step(int(generator.random() < 0.8))[2]:
            env.reset()
    return Transitions(*map(np.array, zip(*env.steps, strict=True)))


def values(model):
    with torch.no_grad():
        if isinstance(model, QRDQN):
            return model.quantile_net(torch.tensor(STATES[:-1])).mean(dim=1).numpy()
        return model.q_net_target(torch.tensor(STATES[:-1])).numpy()


TRUE_VALUES = 100 * GAMMA ** (np.arange(LENGTH)[::-1, None] + [1, 0])


@pytest.mark.parametrize(
    ("algorithm", "source"),
    [(DQN, "recorded"), (DQN, "shuffled"), (DQN, "pair"), (steady.DQN, "pair"), (QRDQN, "pair")],
)
def test_the_outputs_become_the_true_values(algorithm, source):
    rows, model = walks(), small(algorithm, make_vec_env(Corridor, 2), gamma=GAMMA)
    shuffled = rows[np.random.default_rng(0).permutation(len(rows))]
    given = {"recorded": rows, "shuffled": shuffled, "pair": (rows.observations, rows.actions)}
    result = pretrain(model, given[source], **QUICK)
    np.testing.assert_allclose(values(model), TRUE_VALUES, atol=8)
    assert values(model).argmax(axis=1).all()
    assert (result.value_rows, result.practice_steps) == (
        (200, 200) if source == "pair" else (400, 0)
    )
    assert model.replay_buffer.size() * 2 == result.value_rows
    assert model.num_timesteps == 0


def test_the_policy_survives_rewards_that_say_nothing_of_it():
    model = small(env=Noise())
    before = fingerprint(model)
    result = pretrain(model, (ROWS, LABELS), **QUICK)
    assert (model.predict(ROWS, deterministic=True)[0] == LABELS).mean() > 0.8
    assert result.practice_steps == 200
    assert all(fingerprint(model)[key] == before[key] for key in ("torch", "numpy"))


def test_values_are_on_the_scale_of_normalised_rewards():
    env = VecNormalize(make_vec_env(Corridor), norm_obs=False, gamma=GAMMA)
    model = small(DQN, env, gamma=GAMMA)
    pretrain(model, walks(), **QUICK)
    spread = np.sqrt(env.ret_rms.var)
    assert spread == pytest.approx(walks().rewards.std(), rel=0.01)
    np.testing.assert_allclose(values(model) * spread, TRUE_VALUES, atol=8)
    assert model.replay_buffer.rewards.max() == 100


def test_the_first_update_is_gentle():
    def first_step(keeps_optimizer):
        model = small(DQN, Corridor(), gamma=GAMMA)
        pretrain(model, walks(), **QUICK | {"epochs": 2})
        if not keeps_optimizer:
            model.policy.optimizer.state.clear()
        before = weights(model.q_net)
        assert model.learn(22)._n_updates == 1
        return sum((p - before[name]).abs().sum() for name, p in weights(model.q_net).items())

    assert first_step(keeps_optimizer=True) < first_step(keeps_optimizer=False) / 3


@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_the_buffer_gets_the_steps_that_were_practised(kind):
    logged, rows = Logged(Noise(kind)), random_transitions(Noise(kind), 10)
    model = small(DQN, logged)
    pretrain(model, rows, practice_steps=30, epochs=1, batch_size=4, progress=False)
    buffer = model.replay_buffer
    _, actions, rewards, reached, terminated = zip(*logged.steps, strict=True)
    assert buffer.size() == len(logged.steps) == 30
    assert buffer.actions[:30].ravel().tolist() == list(actions)
    np.testing.assert_allclose(buffer.rewards[:30, 0], rewards, rtol=1e-6)
    assert (buffer.dones - buffer.timeouts)[:30, 0].tolist() == list(terminated)
    if kind == "vector":
        np.testing.assert_allclose(buffer.next_observations[:30, 0], reached)


def test_a_target_of_several_steps_never_runs_over_a_jump():
    rows, model = walks(100), small(DQN, Corridor(), n_steps=3, gamma=GAMMA)
    pretrain(model, rows[np.random.default_rng(0).permutation(100)], epochs=1, progress=False)
    batch = model.replay_buffer.sample(500)
    moved = batch.next_observations.argmax(dim=1) - batch.observations.argmax(dim=1)
    steps = (batch.discounts.log() / np.log(GAMMA)).round().ravel()
    assert ((moved >= 0) & (moved <= steps)).all()
    assert steps.max() > 1


def test_a_dataset_brings_its_rewards():
    dataset, model = dataset_of(Noise()), small(env=Noise())
    result = pretrain(model, dataset, epochs=1, progress=False)
    assert (result.value_rows, result.practice_steps) == (dataset.total_steps, 0)
    rewards = np.concatenate([episode.rewards for episode in dataset])
    np.testing.assert_allclose(model.replay_buffer.rewards[: len(rewards), 0], rewards, rtol=1e-6)
    assert "recorded steps" in str(result)


def test_with_nothing_to_learn_values_from_the_head_is_scaled(tmp_path):
    rows = walks(40).replace(rewards=np.zeros(40))
    small(DQN, Corridor()).save(tmp_path / "model")
    unplugged = DQN.load(tmp_path / "model", device="cpu")
    for model, options in ((unplugged, {}), (small(DQN, Corridor()), {"practice_steps": 0})):
        assert pretrain(model, rows, epochs=1, progress=False, **options).value_rows == 0
        assert np.abs(values(model)).max() == pytest.approx(0.2)
        assert model.replay_buffer.size() == 0
    with pytest.raises(ValueError, match="needs its environment"):
        pretrain(unplugged, rows, practice_steps=10)
    with pytest.raises(ValueError, match="is for Q-networks"):
        pretrain(small(PPO, Corridor()), rows, practice_steps=10)


def test_an_error_in_practice_leaves_the_model_as_it_was():
    env, rows = Corridor(), walks(40)
    env.step = lambda _: 1 / 0
    model = small(DQN, VecNormalize(make_vec_env(lambda: env)))
    before = weights(model.policy)
    with pytest.raises(ZeroDivisionError):
        pretrain(model, (rows.observations, rows.actions), epochs=1, progress=False)
    assert not changed(before, model.policy)
    assert (model.env.training, model.env.norm_obs, model.env.obs_rms.mean.any()) == (1, 1, 0)


def test_practice_behind_vec_normalize_follows_the_models_own_policy():
    class Far(Corridor):
        observation_space = gymnasium.spaces.Box(0, 2_000, (LENGTH + 1,))

        def reset(self, **_):
            return super().reset()[0] + np.arange(5, dtype=np.float32) * 400, {}

        def step(self, action):
            seen, *rest = super().step(action)
            return seen + np.arange(5, dtype=np.float32) * 400, *rest

    rows = walks()
    seen = rows.observations + np.arange(5, dtype=np.float32) * 400
    model = small(DQN, VecNormalize(make_vec_env(Far), norm_reward=False), gamma=GAMMA)
    pretrain(model, (seen, (rows.observations[:, 1] == 0).astype(int)), **QUICK)
    buffer = model.replay_buffer
    places = (buffer.observations[: buffer.size(), 0] % 400).argmax(axis=1)
    assert np.mean(buffer.actions[: buffer.size(), 0, 0] == (places != 1)) > 0.8


def test_shuffled_rows_with_dense_rewards_give_returns_of_the_right_size():
    rows = random_transitions(count=600)
    rows = rows.replace(actions=(rows.observations[:, 3] > 0).astype(int))
    variances, results = [], []
    for order in (np.arange(600), np.random.default_rng(0).permutation(600)):
        model = small(DQN, VecNormalize(make_vec_env("CartPole-v1")))
        results.append(pretrain(model, rows[order], **QUICK))
        variances.append(model.get_vec_normalize_env().ret_rms.var)
    assert 1 / 4 < variances[1] / variances[0] < 4
    assert results[1].validation_accuracy > 0.8


def test_behind_clipped_rewards_the_values_come_from_practice():
    model = small(DQN, make_vec_env(Corridor, wrapper_class=ClipRewardEnv), gamma=GAMMA)
    assert pretrain(model, walks(), **QUICK).practice_steps == 200
    np.testing.assert_allclose(values(model), TRUE_VALUES / 100, atol=0.1)
