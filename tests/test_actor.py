"""The actor's signals, the episodes and the first point of a fixed set, against plain ones."""

import copy
from itertools import pairwise

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3

from environments import Noise
from interference_monitor import read_record
from interference_sb3 import InterferenceCallback, internals, steady
from reference import tensors
from runs import assert_same_tables, curve, random_transitions, small


def noise(space):
    env = Noise()
    env.action_space = space
    return env


SPACES = {
    "discrete": gymnasium.spaces.Discrete(3),
    "multi-discrete": gymnasium.spaces.MultiDiscrete([2, 3]),
    "multi-binary": gymnasium.spaces.MultiBinary(2),
    "box": gymnasium.spaces.Box(np.float32([-0.2, 0]), np.float32([0.1, 6])),
}


def greedy(policy, rows):
    return policy.predict(rows.observations, deterministic=True)[0].reshape(len(rows), -1)


def distance(first, second, space):
    if isinstance(space, gymnasium.spaces.Box):
        return np.mean(np.abs(first - second) / (space.high - space.low))
    return np.mean((first != second).any(axis=1))


@pytest.mark.parametrize("kind", SPACES)
def test_an_on_policy_actor(kind):
    """Each window holds one update."""
    space, rows = SPACES[kind], random_transitions(noise(SPACES[kind]), 101)
    model = small(A2C, noise(space), learning_rate=2e-2, n_steps=4)
    callback, actions = InterferenceCallback.paper(eval_set=rows, window=4), []
    actions.append(greedy(model.policy, rows))
    model.policy.optimizer.register_step_post_hook(
        lambda *_: actions.append(greedy(model.policy, rows))
    )
    windows = model.learn(24, callback=callback) and callback.history.since(0).windows
    moves = [distance(*pair, space) for pair in pairwise(actions)]
    assert max(moves) > 0
    np.testing.assert_allclose(windows["policy_churn"], moves, atol=1e-5)
    np.testing.assert_allclose(windows["actor/drift"][1:], moves[1:], atol=1e-5)

    with torch.no_grad():
        states = tensors(rows.observations).float()
        distribution = model.policy.get_distribution(states)
        before_activation = model.policy.mlp_extractor.policy_net[:-1](states)
    singular = torch.linalg.svdvals(before_activation.tanh().double())
    expected = {
        "entropy": distribution.entropy().mean(),
        "preactivation": before_activation.square().mean().sqrt(),
        "effective_rank": torch.special.entr(singular / singular.sum()).sum().exp(),
    }
    if kind == "box":
        mean, std = distribution.distribution.mean.numpy(), distribution.distribution.stddev.numpy()
        ends = (np.clip(mean + side * std, space.low, space.high) for side in (1, -1))
        place = (actions[-1] - space.low) / (space.high - space.low)
        expected["spread"] = distance(*ends, space) / 2
        expected["saturation"] = np.mean(np.abs(place - 0.5) >= 0.49)
        expected["variety"] = distance(actions[-1], np.median(actions[-1], axis=0), space)
    else:
        expected["spread"] = 1 - distribution.log_prob(distribution.mode()).exp().mean()
    if kind == "discrete":
        expected["variety"] = 1 - np.bincount(actions[-1][:, 0]).max() / len(rows)
    for name, value in expected.items():
        assert windows[f"actor/{name}"][-1] == pytest.approx(float(value), rel=1e-3, abs=1e-6), name


@pytest.mark.parametrize("algorithm", [SAC, TD3])
def test_the_churn_of_a_separate_actor_is_that_of_its_own_steps(algorithm):
    env = Noise(continuous=True)
    rows, model = random_transitions(Noise(continuous=True), 50), small(algorithm, env)
    actors = [copy.deepcopy(model.actor)]
    model.actor.optimizer.register_step_post_hook(
        lambda *_: (
            actors.append(copy.deepcopy(actors[0]))
            or actors[-1].load_state_dict(model.actor.state_dict())
        )
    )
    callback = InterferenceCallback.paper(eval_set=rows, window=100)
    windows = model.learn(40, callback=callback) and callback.history.windows
    first, second, third, *_ = (greedy(actor, rows) for actor in actors)
    moves = [distance(*pair, env.action_space) for pair in ((first, second), (second, third))]
    assert windows["policy_churn"][-1] == pytest.approx(np.mean(moves), rel=1e-2)
    assert ("actor/entropy" in windows) == (algorithm is SAC)


def test_a_policy_with_masks_has_no_signals_of_the_actor():
    callback = InterferenceCallback()
    small(MaskablePPO, Noise(), n_epochs=1).learn(32, callback=callback)
    assert "srank" in callback.history.windows
    assert not [name for name in callback.history.windows if name.startswith(("actor", "policy"))]


def test_rates_are_signals():
    callback = InterferenceCallback.paper(window=50)
    small(learning_rate=lambda left: 1e-3 * left).learn(200, callback=callback)
    assert (np.diff(callback.history.windows["learning_rate"]) < 0).all()
    assert callback.history.windows["exploration"][-1] == 0.05


def test_groups_keep_the_mean_and_the_spread_of_all_episodes(tmp_path):
    callback = InterferenceCallback.paper(window=200)
    model = small(PPO, Noise(), n_epochs=1, tensorboard_log=tmp_path, stats_window_size=999)
    model.learn(208, callback=callback).learn(208, callback=callback, reset_num_timesteps=False)
    returns, table = np.array([e["r"] for e in model.ep_info_buffer]), callback.history.episodes
    assert len(table["mean"]) < table["episodes"].sum() == len(returns)
    np.testing.assert_allclose(table["mean"][:10], returns[:10])
    squares = table["episodes"] @ (table["mean"] ** 2 + table["deviation"] ** 2)
    assert squares == pytest.approx(returns @ returns)
    assert_same_tables(read_record(tmp_path / "PPO_1").episodes, table)


def test_a_fixed_set_is_measured_before_the_first_update(tmp_path):
    rows, model = random_transitions(), small(learning_rate=0.1, tensorboard_log=tmp_path)
    with torch.no_grad():
        values = model.q_net(tensors(rows.observations))[np.arange(len(rows)), rows.actions]
        following = model.q_net(tensors(rows.next_observations)).amax(dim=1)
    errors = rows.rewards + 0.99 * following.numpy() * ~rows.terminated - values.numpy()
    callback = InterferenceCallback(eval_set=rows, measure_every=7)
    model.learn(100, callback=callback)
    for windows in (callback.history.windows, read_record(tmp_path / "DQN_1").windows):
        assert (windows["timestep"][0], windows["updates"][0]) == (0, 0)
        assert windows["squared_td_error"][0] == pytest.approx(np.mean(errors**2), rel=1e-4)
        assert np.isnan(windows["tail"][0])
    assert 0 in curve(tmp_path / "DQN_1", "interference/squared_td_error")


@pytest.mark.parametrize("algorithm", [DQN, PPO, SAC, TD3, steady.DQN, steady.PPO, steady.SAC])
def test_trained_weights_are_told_from_new_ones(algorithm):
    def make():
        return small(algorithm, Noise(continuous=not issubclass(algorithm, DQN)), learning_rate=0.1)

    trained, copied = make().learn(48), make()
    assert not internals.is_pretrained(copied)
    copied.policy.load_state_dict(trained.policy.state_dict())
    assert internals.is_pretrained(copied)
