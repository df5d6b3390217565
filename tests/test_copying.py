"""`copy_layers`, on plain modules and between real models."""

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import QRDQN, TQC, CrossQ, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from environments import Logged, Noise
from interference_monitor import transfer
from interference_sb3 import FQI, copy_layers
from interference_sb3.transfer.actors import actor_of
from runs import DenseExtractor, NoisyExtractor, changed, fingerprint, small, weights

pytestmark = pytest.mark.filterwarnings("error:The copied layers")
RELU = {"activation_fn": nn.ReLU}


def wider_actions():
    env = Noise()
    env.action_space = gymnasium.spaces.Discrete(5)
    return env


@pytest.mark.parametrize("count", range(4))
def test_the_first_layers_reach_the_online_and_the_target_network(count):
    source, target = small(seed=1), small(seed=2)
    before = weights(target.q_net)
    report = copy_layers(source, target, count)
    expected = [f"q_net.{2 * n}.{part}" for n in range(count) for part in ("weight", "bias")]
    assert changed(before, target.q_net) == changed(before, target.q_net_target) == expected
    assert set(expected).isdisjoint(changed(weights(source.q_net), target.q_net))
    assert (len(report.copied), len(report.skipped)) == (count, 3 - count)


@pytest.mark.parametrize("algorithm", [DQN, QRDQN, FQI, PPO, A2C, SAC, TD3])
def test_a_whole_copy_from_a_checkpoint_is_the_same_policy(algorithm, tmp_path):
    env = "CartPole-v1" if issubclass(algorithm, DQN | QRDQN) else "Pendulum-v1"
    source, target = small(algorithm, env, seed=1).learn(40), small(algorithm, env, seed=2)
    source.save(tmp_path / "source")
    random_state = fingerprint(target)["torch"]
    assert not copy_layers(tmp_path / "source.zip", target).skipped
    assert all("target" in name for name in changed(weights(source.policy), target.policy))
    assert fingerprint(target)["torch"] == random_state


def test_from_dqn_into_both_branches_of_ppo_and_not_into_its_outputs():
    source, target = small(seed=1), small(PPO, policy_kwargs=RELU)
    report = copy_layers(source, target)
    assert list(report.skipped) == ["action_net", "value_net"]
    rows = torch.randn(5, 4)
    for hidden in target.policy.mlp_extractor(rows):
        assert hidden.equal(source.q_net.q_net[:-1](rows))
    assert "value_net" in copy_layers(source, target, 3).skipped
    assert target.policy.action_net.weight.equal(source.q_net.q_net[-1].weight)


def test_convolutions_go_from_a2c_into_dqn():
    source = small(A2C, Noise("image"), {"net_arch": []}, seed=1)
    target = small(DQN, Noise("image"), {"net_arch": []}, buffer_size=50)
    assert len(copy_layers(source, target).copied) == 4
    given = weights(source.policy.features_extractor)
    assert not changed(given, target.q_net_target.features_extractor)


def test_other_actions_skip_the_head_unless_it_is_asked_for():
    source, target = small(env=Noise(), seed=1), small(env=wider_actions())
    before = weights(target.policy)
    with pytest.raises(ValueError, match=r"q_net.4: it is Linear\(5×16, 5\), but .*\(3×16, 3\)"):
        copy_layers(source, target, 3, freeze=True)
    assert not changed(before, target.policy)
    assert all(parameter.requires_grad for parameter in target.q_net.parameters())
    assert list(copy_layers(source, target).skipped) == ["q_net.q_net.4"]


def test_nothing_is_copied_behind_a_misfit():
    source = small(policy_kwargs={"net_arch": [16, 8, 16, 16]})
    report = copy_layers(source, small(policy_kwargs={"net_arch": [16, 16, 16, 16]}))
    assert list(report.copied) == ["q_net.q_net.0"]
    with pytest.raises(ValueError, match="Not even the first layer"):
        copy_layers(source, small(env="Acrobot-v1"))


def test_named_layers():
    source, target = small(PPO, seed=1), small(PPO)
    before = weights(target.policy)
    assert len(copy_layers(source, target, ["policy_net", "action_net"]).copied) == 3
    assert all("value" not in name for name in changed(before, target.policy))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (["q_net.9"], "no layer 'q_net.9'. It has q_net.q_net.0"),
        (4, "from 0 to 3"),
        (True, "whole"),
    ],
)
def test_a_wrong_choice_is_explained(layers, message):
    with pytest.raises(ValueError, match=message):
        copy_layers(small(), small(), layers)


@pytest.mark.parametrize(
    ("algorithm", "policy"),
    [(DQN, None), (PPO, None), (FQI, None), (FQI, "OMLPolicy"), (FQI, "OnlineAwarePolicy")],
)
def test_frozen_layers_and_their_statistics_stay(algorithm, policy):
    options = {"features_extractor_class": NoisyExtractor}
    source, target = (
        small(algorithm, policy_kwargs=options, policy=policy, seed=n) for n in (1, 2)
    )
    copy_layers(source.learn(40), target.learn(40), 2, freeze=True)
    before = weights(target.policy)
    moved = changed(before, target.learn(60).policy)
    assert moved
    assert not [name for name in moved if "features_extractor" in name and "batches" not in name]
    with pytest.raises(ValueError, match="nothing to train"):
        copy_layers(source, target, freeze=True)


def test_old_moments_of_copied_layers_are_dropped():
    target = small().learn(40)
    copy_layers(small(seed=1), target, 1)
    has_state = [p in target.policy.optimizer.state for p in target.q_net.parameters()]
    assert has_state == [False, False, True, True, True, True]


def test_layers_count_in_the_order_of_use():
    class Backwards(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 8)
            self.second, self.first = nn.Linear(8, 8), nn.Linear(4, 8)

        def forward(self, rows):
            return self.second(self.first(rows))

    source, target = (small(policy_kwargs={"features_extractor_class": Backwards}) for _ in "st")
    assert list(copy_layers(source, target, 1).copied) == ["q_net.features_extractor.second"]
    source.learn(1)  # Only a real observation can show the order.
    assert list(copy_layers(source, target, 1).copied) == ["q_net.features_extractor.first"]


@pytest.mark.parametrize("algorithm", [DQN, PPO, SAC])
@pytest.mark.parametrize("steps", [0, 16])
def test_the_network_sees_only_observations_that_the_environment_gave(algorithm, steps):
    env, seen = Logged(Noise(continuous=algorithm is SAC)), []

    class Watched(DenseExtractor):
        def forward(self, rows):
            seen.extend(rows.tolist())
            return super().forward(rows)

    options = {"features_extractor_class": Watched}
    source, target = (small(algorithm, env, options, seed=n) for n in (1, 2))
    if steps:
        source.learn(steps)
    seen.clear()
    assert not copy_layers(source, target).skipped
    real = [step[3] for step in env.steps] + ([env._observation] if steps else [])
    assert bool(seen) == bool(steps)
    assert all(np.isclose(row, real).all(axis=1).any() for row in seen)


@pytest.mark.parametrize(
    ("algorithm", "kind", "options"),
    [
        (QRDQN, "dict", {}),
        (FQI, "image", {}),
        (PPO, "dict", {}),
        (PPO, "image", {"share_features_extractor": False}),
        (SAC, "vector", {"features_extractor_class": NoisyExtractor}),
        (
            SAC,
            "vector",
            {"features_extractor_class": DenseExtractor, "share_features_extractor": True},
        ),
        (TD3, "vector", {}),
        (TQC, "vector", {}),
        (CrossQ, "vector", {}),
    ],
)
def test_with_no_observation_sb3s_own_layers_count_in_the_same_order(algorithm, kind, options):
    is_continuous = algorithm not in (QRDQN, FQI)
    noise = {"use_sde": True} if algorithm in (PPO, TQC) else {}
    model = small(algorithm, Noise(kind, is_continuous), options, **noise)
    actor = actor_of(model)
    registered, traced = (
        {name: [(layer.name, layer.form) for layer in on] for name, on in branches.items()}
        for branches in (actor.branches(None), actor.branches(model.env.reset()))
    )
    assert registered == traced


def test_freezing_stops_the_statistics_of_batch_renorm():
    source, target = (small(CrossQ, "Pendulum-v1", seed=n).learn(30) for n in (1, 2))
    frozen = copy_layers(source, target, 3, freeze=True).copied
    before = weights(target.policy)
    moved = [name for name in changed(before, target.learn(40).policy) if "steps" not in name]
    assert any(f"{layer}.ra_mean" in before for layer in frozen)
    assert any(name.endswith("ra_mean") for name in moved)
    assert not [name for name in moved if name.rpartition(".")[0] in frozen]


def test_what_the_weights_cannot_carry_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="learned with ReLU, and the target has Tanh"):
        copy_layers(small(), small(PPO), 2)
    sources = [small(cls, VecNormalize(make_vec_env("CartPole-v1"))) for cls in (DQN, PPO)]
    sources[1].learn(16).save(tmp_path / "ppo")
    for source, algorithm in ((sources[0], DQN), (tmp_path / "ppo", PPO)):
        with pytest.warns(UserWarning, match="behind a VecNormalize"):
            copy_layers(source, small(algorithm))


def test_unfit_sources_are_refused():
    diverged = small()
    diverged.q_net.q_net[2].weight.data[0, 0] = np.nan
    with pytest.raises(ValueError, match=r"q_net\.2 holds NaN"):
        copy_layers(diverged, small())
    with pytest.raises(ValueError, match="without recurrence"):
        copy_layers(RecurrentPPO("MlpLstmPolicy", "CartPole-v1"), small())
    with pytest.raises(FileNotFoundError):
        copy_layers("absent.zip", small())


def test_plain_modules_with_statistics_and_strides():
    def network(stride):
        norm = nn.BatchNorm2d(2, affine=False)
        return nn.Sequential(nn.Conv2d(1, 2, 3, stride), norm, nn.Conv2d(2, 2, 1))

    source, target = network(1), network(1)
    source(torch.randn(4, 1, 5, 5))
    transfer.copy_layers(source, target, 1)
    assert changed(weights(source), target) == ["2.weight", "2.bias"]
    with pytest.raises(ValueError, match=r"stride \(2, 2\)"):
        transfer.copy_layers(source, network(2), 1)


def test_a_full_name_means_that_layer_alone_and_the_spread_goes_with_the_head():
    source, target = (small(PPO, "Pendulum-v1", seed=n).learn(16) for n in (1, 2))
    before = weights(target.policy)
    copy_layers(source, target, ["value_net", "action_net"])
    assert {name.partition(".")[0] for name in changed(before, target.policy)} == {
        "log_std",
        "action_net",
        "value_net",
    }


def test_a_new_vecnormalize_takes_the_sources_statistics():
    source, target = (small(PPO, VecNormalize(make_vec_env(Noise)), seed=n) for n in (1, 2))
    assert "VecNormalize" in copy_layers(source.learn(128), target).copied
    assert (target.env.obs_rms.var == source.env.obs_rms.var).all()
    with pytest.warns(UserWarning, match="statistics of the two"):
        copy_layers(source, target.learn(16))


def test_a_critic_is_not_put_on_the_actors_features():
    options = {"features_extractor_class": NoisyExtractor}
    source = small(PPO, policy_kwargs=options | {"share_features_extractor": False})
    report = copy_layers(source, small(PPO, policy_kwargs=options))
    assert [("value_net" in name) for name in report.skipped] == [True] * 3
