"""The callback's numbers against the float64 reference."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import QRDQN, TQC, TRPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from environments import Logged, Noise
from interference_monitor import Transitions
from interference_sb3 import InterferenceCallback
from reference import Reference, assert_close, dqn_reference, in_float64, tail, tensors
from runs import DenseExtractor, Every, NoisyExtractor, random_transitions, small

ROWS = random_transitions()


class NestedAdam(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


def all_past(*envs):
    return lambda: Transitions(*zip(*(step for env in envs for step in env.steps), strict=True))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train_freq": 7, "gradient_steps": 3},
        {"train_freq": (1, "episode"), "gradient_steps": -1},
        {"tau": 0.1, "target_update_interval": 1},
        {"buffer_size": 1},
        {"buffer_size": 2, "train_freq": 5},
        {"buffer_size": 12, "train_freq": 30, "gradient_steps": 4},
        {"optimize_memory_usage": True, "buffer_size": 50}
        | {"replay_buffer_kwargs": {"handle_timeout_termination": False}},
        {"policy_kwargs": {"features_extractor_class": NoisyExtractor}},
        {"policy_kwargs": {"optimizer_kwargs": {"fused": True}, "activation_fn": torch.nn.ELU}},
    ],
    ids=str,
)
def test_each_update_is_measured_on_exactly_its_past(settings):
    env = Logged(gymnasium.make("CartPole-v1"))
    model = small(DQN, env, **settings)
    reference, callback = dqn_reference(model, all_past(env)), InterferenceCallback.paper()
    model.learn(300, callback=callback)
    reference.check(callback.history)
    assert list(callback.history.updates["update"]) == list(range(1, len(reference.total) + 1))
    assert not callback.history.updates["stderr"].any()


def test_several_environments_with_time_limits():
    env = make_vec_env(lambda: Noise(), 3, wrapper_class=Logged)
    model = small(DQN, env, buffer_size=90)
    reference, callback = dqn_reference(model, all_past(*env.envs)), InterferenceCallback.paper()
    model.learn(450, callback=callback)
    reference.check(callback.history)


def test_iterations_windows_and_summary():
    model = small(target_update_interval=100)
    reference = dqn_reference(model, lambda: ROWS)
    callback = InterferenceCallback.paper(eval_set=ROWS, window=200)
    model.learn(1_200, callback=callback)
    timesteps, harm = np.arange(22, 1_201, 2), np.maximum(reference.total, 0)

    # The sync at timestep 100 comes before the update of that timestep.
    iterations = [harm[timesteps // 100 == k] for k in range(13)]
    tails = [tail(part) for part in iterations]
    assert_close(callback.history.iterations["interference"], tails)
    assert_close(callback.history.iterations["mean_interference"], [x.mean() for x in iterations])
    assert list(callback.history.iterations["timestep"]) == [*range(98, 1_200, 100), 1_200]

    inside = [(timesteps - 1) // 200 == k for k in range(6)]
    head = np.maximum(reference.changes["head"], 0)
    for name, statistic, values in [
        ("tail", tail, harm),
        ("max", max, harm),
        ("mean", np.mean, harm),
        ("block/head", tail, head),
        ("squared_td_error", np.mean, np.array(reference.squared_errors)),
        ("q", np.mean, np.array(reference.mean_values)),
    ]:
        assert_close(
            callback.history.windows[name][1:], [statistic(values[rows]) for rows in inside]
        )

    summary, trunk = callback.summary(), np.maximum(reference.changes["trunk"], 0)
    assert_close(summary.interference, tail(tails))
    assert_close(summary.block_percentages["head"], 100 * head.sum() / (head + trunk).sum())


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        ("layers", {name: [name] for name in ("q_net.0", "q_net.2", "q_net.4")}),
        (
            {"late": ["q_net.4", "q_net.2"], "early": "q_net.0"},
            {"early": ["q_net.0"], "late": ["q_net.2", "q_net.4"]},
        ),
        ({"middle": ["q_net.2"]}, {"other": ["q_net.0", "q_net.4"], "middle": ["q_net.2"]}),
    ],
)
def test_blocks(blocks, expected):
    model = small()
    reference = dqn_reference(model, lambda: ROWS, expected)
    callback = InterferenceCallback.paper(eval_set=ROWS, blocks=blocks)
    model.learn(200, callback=callback)
    reference.check(callback.history)


@pytest.mark.parametrize("kind", ["image", "discrete", "multi-discrete", "multi-binary", "dict"])
def test_observation_kinds(kind):
    rows = random_transitions(Noise(kind), 30)
    model = small(DQN, Noise(kind), learning_rate=1e-4)

    def channels_first(observations):
        if kind == "dict":
            return observations | {"image": observations["image"].transpose(0, 3, 1, 2)}
        return observations.transpose(0, 3, 1, 2) if kind == "image" else observations

    as_model = rows.replace(
        observations=channels_first(rows.observations),
        next_observations=channels_first(rows.next_observations),
    )
    reference = dqn_reference(model, lambda: as_model)
    callback = InterferenceCallback.paper(eval_set=rows)
    model.learn(50, callback=callback)
    reference.check(callback.history)


def test_rows_are_normalised_as_of_each_update():
    model = small(DQN, VecNormalize(make_vec_env("CartPole-v1", 2)), gradient_steps=2)
    reference = dqn_reference(model, lambda: ROWS)
    callback = InterferenceCallback.paper(eval_set=ROWS)
    model.learn(200, callback=callback)
    reference.check(callback.history)


def test_a_share_of_updates_gets_the_same_values():
    model = small()
    reference = dqn_reference(model, lambda: ROWS)
    callback = InterferenceCallback(eval_set=ROWS, measure_every=5)
    model.learn(820, callback=callback)
    reference.check(callback.history)
    assert callback.summary().measured == pytest.approx(80, rel=0.25)


def test_changes_between_updates_are_not_blamed_on_them():
    def meddle(model):
        model.gamma *= 0.9
        for parameter in (*model.q_net.parameters(), *model.q_net_target.parameters()):
            parameter.data = parameter.data * 0.8

    model = small()
    reference = dqn_reference(model, lambda: ROWS)
    callback = InterferenceCallback.paper(eval_set=ROWS)
    model.learn(200, callback=[callback, Every(37, meddle)])
    reference.check(callback.history)


def test_an_optimizer_that_fires_its_hooks_twice_counts_once():
    histories = []
    for optimizer in (torch.optim.Adam, NestedAdam):
        callback = InterferenceCallback.paper()
        small(policy_kwargs={"optimizer_class": optimizer}).learn(100, callback=callback)
        histories.append(callback.history.updates["accuracy_change"])
    assert len(histories[1]) == 40
    np.testing.assert_array_equal(*histories)


def test_quantiles_are_measured_on_their_mean():
    model = small(QRDQN, policy_kwargs={"n_quantiles": 5})

    def targets():
        following = in_float64(model.quantile_net_target)(tensors(ROWS.next_observations))
        best = following.mean(dim=1).max(dim=1).values
        return tensors(ROWS.rewards) + 0.99 * best * ~tensors(ROWS.terminated)

    def values(network):
        return network(tensors(ROWS.observations)).mean(1).gather(1, tensors(ROWS.actions)[:, None])

    blocks = {"trunk": ["quantile_net.0", "quantile_net.2"], "head": ["quantile_net.4"]}
    reference = Reference(model.policy.optimizer, model.quantile_net, values, targets, blocks)
    callback = InterferenceCallback.paper(eval_set=ROWS)
    model.learn(100, callback=callback)
    reference.check(callback.history)


@pytest.mark.parametrize("algorithm", [TD3, DDPG, SAC, TQC])
def test_critics_are_averaged_on_scaled_actions(algorithm):
    # Terminal rows have no noisy target; test_targets.py covers the rest.
    rows = random_transitions(Noise(continuous=True), 50).replace(terminated=np.ones(50))
    model = small(algorithm, Noise(continuous=True))
    actions = tensors((rows.actions + 2) / 4 - 1)

    def values(network):
        outputs = network(tensors(rows.observations), actions)
        return outputs.mean(dim=2) if algorithm is TQC else torch.cat(outputs, dim=1)

    blocks = {"trunk": ["qf0.0", "qf0.2", "qf1.0", "qf1.2"], "head": ["qf0.4", "qf1.4"]}
    reference = Reference(
        model.critic.optimizer, model.critic, values, lambda: tensors(rows.rewards), blocks
    )
    callback = InterferenceCallback.paper(eval_set=rows)
    model.learn(60, callback=callback)
    reference.check(callback.history)


@pytest.mark.parametrize("algorithm", [PPO, A2C, TRPO])
def test_on_policy_uses_the_value_from_before_the_rollouts_updates(algorithm):
    env = make_vec_env(lambda: Noise(), 2, wrapper_class=Logged)
    model, rows = small(algorithm, env), all_past(*env.envs)
    frozen = in_float64(model.policy)
    freeze = Every(2, lambda model: frozen.load_state_dict(model.policy.state_dict()))

    def targets():
        following = frozen.predict_values(tensors(rows().next_observations))[:, 0]
        return tensors(rows().rewards) + 0.99 * following * ~tensors(rows().terminated)

    def values(policy):
        return policy.predict_values(tensors(rows().observations))

    blocks = {"trunk": ["mlp_extractor.value_net"], "head": ["value_net"]}
    reference = Reference(model.policy.optimizer, model.policy, values, targets, blocks)
    callback = InterferenceCallback.paper()
    model.learn(96, callback=[callback, freeze])
    assert callback.transitions.rewards.dtype == np.float32
    reference.check(callback.history)


@pytest.mark.parametrize("algorithm", [SAC, TD3, TRPO])
def test_a_shared_extractor_is_charged_for_the_actors_steps(algorithm):
    rows = random_transitions(Noise(continuous=True), 50).replace(terminated=np.ones(50))
    shared = {"features_extractor_class": DenseExtractor, "share_features_extractor": True}
    model = small(algorithm, Noise(continuous=True), shared)
    inputs = tensors(rows.observations), tensors((rows.actions + 2) / 4 - 1)

    def squared_error():
        if algorithm is TRPO:
            values = model.policy.predict_values(inputs[0])
        else:
            values = torch.cat(copy.deepcopy(model.critic)(*inputs), dim=1)
        return (values - tensors(rows.rewards)[:, None]).square().mean().item()

    callback = InterferenceCallback.paper(eval_set=rows, blocks={"shared": "features_extractor"})
    before = squared_error()
    model.learn(64, callback=callback)
    updates = callback.history.updates
    assert updates["accuracy_change/shared"].any()
    assert_close(updates["accuracy_change"].sum(), squared_error() - before)


def test_training_in_lower_precision_is_still_measured_in_full():
    model = small(DQN)
    reference = dqn_reference(model, lambda: ROWS)
    callback = InterferenceCallback(eval_set=ROWS, measure_every=1)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            model.learn(100, callback=callback)
            assert torch.is_autocast_enabled("cpu")
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    reference.check(callback.history)
