"""Companion signals and the worst updates, against plain computations."""

import copy

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.nn.utils import parameters_to_vector

from environments import Noise
from interference_monitor import read_record
from interference_sb3 import InterferenceCallback
from reference import tensors
from runs import random_transitions, small

ROWS = random_transitions()
STATES = tensors(ROWS.observations)


def td_errors(network, target):
    following = target(tensors(ROWS.next_observations)).amax(dim=1).detach()
    values = network(STATES).gather(1, tensors(ROWS.actions)[:, None])[:, 0]
    return tensors(ROWS.rewards) + 0.99 * following * ~tensors(ROWS.terminated) - values


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Each window holds one update, whose networks are kept."""
    folder, updates = tmp_path_factory.mktemp("runs"), []
    model = small(learning_rate=3e-2, tensorboard_log=folder)
    networks = model.q_net_target, model.q_net
    model.policy.optimizer.register_step_pre_hook(
        lambda *_: updates.append(copy.deepcopy([*networks]))
    )
    model.policy.optimizer.register_step_post_hook(
        lambda *_: updates[-1].append(copy.deepcopy(networks[1]))
    )
    callback = InterferenceCallback.paper(eval_set=ROWS, window=2, gradient_alignment=True)
    model.learn(100, callback=callback)
    return callback.history, updates, folder / "DQN_1"


def plain_signals(target, before, after):
    old, new = td_errors(before, target), td_errors(after, target)
    gradient = parameters_to_vector(torch.autograd.grad(old.square().mean(), before.parameters()))
    step = parameters_to_vector(after.parameters()) - parameters_to_vector(before.parameters())
    signals = {
        "squared_td_error/terminal": old[ROWS.terminated].square().mean(),
        "squared_td_error/other": old[~ROWS.terminated].square().mean(),
        "harmful_share": new.square().mean() > old.square().mean(),
        "policy_churn": (before(STATES).argmax(1) != after(STATES).argmax(1)).float().mean(),
        "first_order_change": gradient @ step,
        "gradient_cosine": torch.cosine_similarity(gradient, step, dim=0),
    }
    for layer in (0, 2):
        features = after.q_net[: layer + 2](STATES)
        activity = features.abs().mean(dim=0)
        signals[f"dormant/q_net.{layer}"] = (activity / activity.mean() <= 0.025).float().mean()
    singular = torch.linalg.svdvals(features.double())
    shares = (singular / singular.sum())[singular > 0]
    signals["srank"] = next(k for k in range(1, 17) if shares[:k].sum() >= 0.99)
    signals["effective_rank"] = (-(shares * shares.log()).sum()).exp()
    return {name: torch.as_tensor(value).item() for name, value in signals.items()}


def test_signals_equal_plain_computations(run):
    history, updates, _ = run
    expected = [plain_signals(*networks) for networks in updates]
    for name in expected[0]:
        values = [signals[name] for signals in expected]
        np.testing.assert_allclose(
            history.since(0).windows[name], values, rtol=1e-3, atol=1e-6, err_msg=name
        )
        assert len(set(values)) > 1, name


def test_the_worst_updates_name_their_blocks_and_transitions(run):
    history, updates, folder = run
    table = history.updates
    ranked = np.argsort(-table["interference"])[:5]
    assert [worst["update"] for worst in history.worst_updates] == list(ranked + 1)
    assert read_record(folder).worst_updates == history.worst_updates
    for row, worst in zip(ranked, history.worst_updates, strict=True):
        target, before, after = updates[row]
        changes = td_errors(after, target).square() - td_errors(before, target).square()
        harm, rows = changes.topk(3)
        assert worst["blocks"]["head"] == table["accuracy_change/head"][row]
        assert [t["observation"] for t in worst["transitions"]] == STATES[rows].tolist()
        assert [t["accuracy_change"] for t in worst["transitions"]] == pytest.approx(
            harm.tolist(), rel=1e-3
        )


def test_weighted_rows_give_the_signals_of_all_rows():
    sampled, default = (
        InterferenceCallback(probe_size=384, measure_every=1),
        InterferenceCallback(name="default", measure_every=1),
    )
    exact = InterferenceCallback.paper(reservoir_size=5_000, name="all")
    small(train_freq=8, target_update_interval=400).learn(4_000, callback=[sampled, default, exact])
    for name in ("effective_rank", "squared_td_error/terminal", "squared_td_error/other"):
        true = exact.history.windows[name][-5:]
        np.testing.assert_allclose(sampled.history.windows[name][-5:], true, rtol=0.15)
        assert default.history.windows[name][-5:].mean() == pytest.approx(true.mean(), rel=0.15)


def test_a_convolutions_units_are_its_channels():
    model = small(DQN, Noise("image"), learning_rate=0.0)
    first = model.q_net.features_extractor.cnn[0]
    first.bias.data = torch.where(torch.arange(32) < 8, -99.0, 5.0)
    callback = InterferenceCallback.paper()
    model.learn(60, callback=callback)
    assert set(callback.history.windows["dormant/features_extractor.cnn.0"]) == {0.25}


def bounds(model, steps=100, **options):
    callback = InterferenceCallback.paper(**options)
    windows = model.learn(steps, callback=callback) and callback.history.windows
    return [windows[name][-1] for name in ("q_low", "q_high") if name in windows], callback


def test_bounds_on_q():
    assert bounds(small(gamma=0.9))[0] == pytest.approx([0, 10])
    assert bounds(small(PPO, "Acrobot-v1"))[0] == pytest.approx([-100, 0])
    assert bounds(small(gamma=1.0))[0] == bounds(small(), eval_set=ROWS)[0] == []


def test_bounds_mind_entropy_and_reward_normalisation():
    (_, high), callback = bounds(small(SAC, "Pendulum-v1", ent_coef=50.0))
    assert high == pytest.approx(100 * (callback.transitions.rewards.max() + 50 * np.log(2)))
    env = VecNormalize(make_vec_env("CartPole-v1"), training=False)
    env.ret_rms.var = 0.04
    assert bounds(small(DQN, env))[0] == pytest.approx([0, 500])


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_training_returns_are_those_of_the_episodes(algorithm):
    callback = InterferenceCallback.paper(window=10_000)
    model = small(algorithm).learn(320, callback=callback)
    returns = [episode["r"] for episode in model.ep_info_buffer]
    assert list(callback.history.windows["return"]) == pytest.approx([np.mean(returns)])


def test_companions_can_be_left_out_and_change_no_other_number():
    callbacks = [InterferenceCallback(), InterferenceCallback(companions=False, name="plain")]
    small(SAC, "Pendulum-v1").learn(200, callback=callbacks)
    full, plain = (callback.history.windows for callback in callbacks)
    assert {"srank", "dormant/qf1.2"} <= full.keys() - plain.keys()
    assert {"policy_churn", "actor/entropy"} <= full.keys() - plain.keys()
    np.testing.assert_array_equal(full["tail"], plain["tail"])
