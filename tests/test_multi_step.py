"""The three-step targets of the steady DQN, SAC and TD3."""

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from environments import Logged, Noise
from interference_sb3 import AuxiliaryLossCallback, InterferenceCallback, steady
from reference import MLP_BLOCKS, Reference, in_float64, tensors
from runs import small

NAMES = ["DQN", "SAC", "TD3"]
NEVER_RANDOM = {"learning_starts": 0}
GREEDY = NEVER_RANDOM | {"exploration_initial_eps": 0, "exploration_final_eps": 0}


def plain_returns(steps, gamma, random=()):
    """By first observation: return, discount and last observation, from the environment's log."""
    found = {}
    for start in range(len(steps)):
        total, discount = 0.0, 1.0
        for index in range(start, min(start + 3, len(steps))):
            follows = np.array_equal(steps[index - 1][3], steps[index][0])
            if index > start and (index in random or not follows):
                break
            _, _, reward, last, terminated = steps[index]
            total, discount = total + discount * reward, discount * gamma * (not terminated)
        found[steps[start][0].tobytes()] = total, discount, last
    return found


def trained_on(model, size=1_000):
    """A sample of the kind that the model's own `train()` draws."""
    samples, optimizer = [], getattr(model, "critic", model.policy).optimizer

    def draw(*_):
        np.random.seed(0)
        samples.append(model.replay_buffer.sample(size, model.get_vec_normalize_env()))

    with optimizer.register_step_post_hook(draw):
        model.train(1, 16)
    return samples[0]


def assert_samples_match(model, logs, random=()):
    expected = {}
    for log in logs:
        expected |= plain_returns(log.steps, model.gamma, random)
    data = trained_on(model)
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
    settings = (GREEDY if name == "DQN" else NEVER_RANDOM) | settings
    return small(getattr(library, name), env, gamma=0.9, **settings), logs


@pytest.mark.parametrize(("name", "n_envs"), [("DQN", 1), ("DQN", 2), ("SAC", 2), ("TD3", 1)])
def test_no_return_runs_across_the_reset_between_two_runs(name, n_envs):
    model, logs = logged_model(name, n_envs=n_envs, buffer_size=70)
    for _ in range(10):
        model.learn(12)
    assert_samples_match(model, logs)


@pytest.mark.parametrize("name", NAMES)
def test_no_return_takes_in_the_random_actions_of_the_warm_up(name):
    model, logs = logged_model(name, n_envs=2, learning_starts=40)
    assert_samples_match(model.learn(120), logs, random=range(20))


def test_no_return_takes_in_an_exploring_action_of_dqn():
    model, (log,) = logged_model(exploration_initial_eps=0.4, exploration_final_eps=0.4)
    random, draw = [], model.action_space.sample
    model.action_space.sample = lambda: random.append(len(log.steps)) or draw()
    assert_samples_match(model.learn(200), [log], random)
    assert 50 < len(random) < 110


class Ledge(gymnasium.Env):
    """Leaving pays 0.5. Going on pays 1 after the right action, and -20 after the three others."""

    observation_space = gymnasium.spaces.Discrete(2)
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, **_):
        self._is_out = False
        return 0, {}

    def step(self, action):
        if self._is_out:
            return 1, -20.0 if action else 1.0, True, False, {}
        self._is_out = not action
        return 1, 0.5 * bool(action), bool(action), False, {}


def test_exploration_does_not_scare_dqn_off_the_best_path():
    settings = {"learning_starts": 200, "exploration_fraction": 0.5, "exploration_final_eps": 0.3}
    model = small(steady.DQN, Ledge(), batch_size=64, learning_rate=3e-3, **settings).learn(1_500)
    assert model.q_net(torch.tensor([0]))[0, 0].item() == pytest.approx(0.99, abs=0.4)


def test_samples_equal_those_of_sb3s_n_step_buffer():
    env = VecNormalize(make_vec_env(Noise, 2), clip_reward=0.4)
    ours = small(steady.DQN, env, buffer_size=70, gamma=np.float64(0.9), **GREEDY).learn(100)
    stock = small(stable_baselines3.DQN, env, buffer_size=70, gamma=0.9, n_steps=3).replay_buffer
    vars(stock).update(vars(ours.replay_buffer))
    sample = trained_on(ours)
    np.random.seed(0)
    torch.testing.assert_close(sample, stock.sample(1_000, env))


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
    assert_samples_match(model, logs)
    model.gamma = 0.5
    assert_samples_match(model, logs)


@pytest.mark.parametrize(("position", "is_full"), [(60, False), (0, True)])
def test_unrelated_steps_that_a_user_wrote_stay_single(position, is_full):
    model, _ = logged_model(buffer_size=100)
    buffer = model.learn(0).replay_buffer
    noise = np.random.default_rng(0).random((2, *buffer.observations.shape))
    buffer.observations[:], buffer.next_observations[:] = noise
    buffer.rewards[:], buffer.pos, buffer.full = 1, position, is_full
    assert (trained_on(model).rewards == 1).all()


def test_everybody_else_gets_single_steps():
    model, (log,) = logged_model()
    seen = []

    def loss(batch):
        seen.append(batch.data)
        return batch.outputs.sum()

    model.learn(60, AuxiliaryLossCallback(loss))
    assert type(model.replay_buffer) is ReplayBuffer
    steps = {step[0].tobytes(): step for step in log.steps}
    for data in (seen[-1], model.replay_buffer.sample(200)):
        _, _, rewards, following, ends = zip(
            *(steps[first.numpy().tobytes()] for first in data.observations), strict=True
        )
        np.testing.assert_allclose(data.rewards.flatten(), rewards, atol=1e-6)
        np.testing.assert_array_equal(data.next_observations, following)
        assert not (data.dones.flatten().numpy() > ends).any()


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, 3),
        ({"n_steps": 1}, 1),
        ({"n_steps": 1, "remedies": ["multi_step"]}, 1),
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
    model.learn(60).save(tmp_path / "model")
    discounts = trained_on(model).discounts
    assert (0.9 if discounts is None else discounts.min()) == pytest.approx(0.9**steps)
    assert model.target_steps == steady.DQN.load(tmp_path / "model").target_steps == steps


def test_a_subclass_that_skips_the_remedies_is_told():
    class Own(steady.DQN):
        train = stable_baselines3.DQN.train

    with pytest.warns(UserWarning, match=r"Own.train\(\) does not call the steady class's"):
        small(Own).learn(30)


def test_a_stock_model_is_told_of_an_eval_set_with_several_steps():
    monitor = InterferenceCallback()
    logged_model()[0].learn(40, monitor)
    monitor = InterferenceCallback(eval_set=monitor.transitions)
    logged_model(library=stable_baselines3)[0].learn(40, monitor)
    assert any("returns over several steps" in note for note in monitor.history.info.notes)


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
