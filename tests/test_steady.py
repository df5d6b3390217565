"""The steady algorithms as stand-ins for SB3's."""

import copy

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize

from environments import Noise
from interference_monitor.learning import Normalised
from interference_sb3 import InterferenceCallback, RehearsalCallback, copy_layers, steady
from interference_sb3.value_based.multi_step import sampling_several_steps
from runs import (
    DenseExtractor,
    NoisyExtractor,
    changed,
    fingerprint,
    random_transitions,
    weights,
)
from steady_models import NAMES, every_class, greedy, model_of, reloaded


@every_class
def test_without_remedies_the_weights_are_sb3s(name):
    stock = weights(model_of(name, library=stable_baselines3).learn(100).policy)
    plain = weights(model_of(name, remedies=[]).learn(100).policy)
    torch.testing.assert_close(plain, stock, rtol=0, atol=1e-5 if name == "DQN" else 0)


@pytest.mark.parametrize("name", ["A2C", "PPO"])
def test_discrete_actions_are_drawn_as_sb3_draws_them(name):
    stock = model_of(name, Noise(), stable_baselines3).learn(100)
    assert not changed(
        weights(stock.policy), model_of(name, Noise(), remedies=[]).learn(100).policy
    )


@pytest.mark.parametrize(
    ("name", "remedy"), [(name, r) for name in NAMES for r in getattr(steady, name).all_remedies]
)
def test_each_remedy_can_be_left_out_and_only_averaging_leaves_training_alone(name, remedy):
    others = [other for other in getattr(steady, name).all_remedies if other != remedy]
    full, partial = (model_of(name, remedies=r).learn(100) for r in (None, others))
    pairs = zip(full.policy.parameters(), partial.policy.parameters(), strict=True)
    assert all(ours.equal(theirs) for ours, theirs in pairs) == (remedy == "averaging")


@pytest.mark.parametrize("remedies", [["hold"], "averaging", False, {"averaging": False}])
def test_unknown_remedies_are_refused(remedies):
    with pytest.raises(ValueError, match=r"must list some of .*'layer_norm'"):
        model_of("SAC", remedies=remedies)


@every_class
def test_only_value_networks_are_normalised(name):
    policy = model_of(name).policy
    found = {path.rsplit(".", 1)[0] for path, m in policy.named_modules() if type(m) is Normalised}
    critics = {f"critic{target}.qf{index}" for target in ("", "_target") for index in (0, 1)}
    expected = {"DQN": {"q_net.q_net", "q_net_target.q_net"}, "SAC": critics, "TD3": critics}
    assert found == expected.get(name, {"mlp_extractor.value_net"})


@every_class
def test_the_heads_step_grows_with_the_rewards(name):
    def first_steps(scale):
        env = Noise(continuous=name != "DQN")
        env = gymnasium.wrappers.TransformReward(env, lambda reward: scale * reward)
        model, moves = model_of(name, env, learning_rate=1e-4), []
        trained = getattr(model, "critic", model.policy)
        network = {"DQN": "q_net", "SAC": "qf1", "TD3": "qf1"}.get(name)
        layers = (
            [m for m in getattr(trained, network).modules() if type(m) is torch.nn.Linear]
            if network
            else [trained.mlp_extractor.value_net[0], trained.value_net]
        )
        start = [layer.weight.detach().clone() for layer in layers]

        def note(*_):
            pairs = zip(layers, start, strict=True)
            moves.append([(a.weight - b).abs().max().item() for a, b in pairs])

        trained.optimizer.register_step_post_hook(note)
        model.learn(32)
        assert len(trained.optimizer.param_groups) == 1
        return np.array(moves[0])

    ratios = first_steps(1_000) / first_steps(10)
    assert ratios[0] == pytest.approx(1, rel=0.2)
    assert ratios[-1] == pytest.approx(100, rel=0.2)


class Actions(Noise):
    def __init__(self, space):
        super().__init__()
        self.action_space = space


def normalised(continuous):
    return VecNormalize(make_vec_env(lambda: Noise(continuous=continuous), 2))


NOISY = {"policy_kwargs": {"features_extractor_class": NoisyExtractor}}
SHARED = {"features_extractor_class": DenseExtractor, "share_features_extractor": True}
SETUPS = [
    *((name, lambda c: Noise("image", c), {}) for name in NAMES),
    *((name, lambda c: Noise("dict", c), {}) for name in NAMES),
    *((name, normalised, NOISY) for name in NAMES),
    *((name, None, {"use_sde": True}) for name in ("A2C", "PPO", "SAC")),
    *((name, None, {"n_steps": 3}) for name in ("DQN", "SAC", "TD3")),
    *(
        (name, lambda c: BitFlippingEnv(3, c, 4), {"replay_buffer_class": HerReplayBuffer})
        for name in ("DQN", "SAC", "TD3")
    ),
    ("PPO", None, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    ("PPO", None, {"policy_kwargs": SHARED | {"share_features_extractor": False}}),
    ("PPO", None, {"policy_kwargs": {"net_arch": []}, "target_kl": 1e-9}),
    ("PPO", lambda _: Noise("discrete"), {"normalize_advantage": False}),
    ("PPO", lambda _: Actions(spaces.MultiDiscrete([2, 3])), {}),
    ("A2C", lambda _: Actions(spaces.MultiBinary(3)), {}),
    ("SAC", None, {"policy_kwargs": SHARED | {"optimizer_class": torch.optim.AdamW}}),
    ("DQN", None, {"policy": "OMLPolicy"}),
]


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")  # SB3 says so wrongly on loading.
@pytest.mark.parametrize(("name", "make_env", "settings"), SETUPS)
def test_it_trains_saves_and_is_monitored_where_sb3s_class_does(name, make_env, settings):
    def train(callback=None):
        env = make_env and make_env(name != "DQN")
        return model_of(name, env, **copy.deepcopy(settings)).learn(32, callback)

    unmonitored = fingerprint(train())
    monitor = InterferenceCallback(measure_every=1)
    model = train(monitor)
    assert fingerprint(model) == unmonitored
    assert len(monitor.history.updates["accuracy_change"])
    assert not [note for note in monitor.history.info.notes if "own train()" in note]
    loaded = reloaded(model, env=model.get_env())
    observations = model.get_env().reset()
    actions = [each.predict(observations, deterministic=True)[0] for each in (model, loaded)]
    np.testing.assert_array_equal(*actions)


def test_an_interrupted_update_leaves_the_model_whole():
    model = model_of("PPO")

    def interrupt(*_):
        raise KeyboardInterrupt

    handle = model.policy.optimizer.register_step_post_hook(interrupt)
    model.policy.optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)
    with pytest.raises(KeyboardInterrupt):
        model.learn(32)
    handle.remove()
    assert (model.max_grad_norm, len(model.policy.optimizer.param_groups)) == (0.5, 1)
    model.max_grad_norm = 1e-3
    assert model.learn(16).policy.value_net.weight.grad.norm() <= 1e-3
    assert not changed(weights(model.policy), reloaded(model).policy)


def test_dqns_update_is_autograds_on_the_documented_loss():
    model = model_of("DQN", max_grad_norm=1e9).learn(120)
    network, target = copy.deepcopy(model.q_net), model.q_net_target
    network.zero_grad()
    model._sized_at = np.inf
    np.random.seed(0)
    with sampling_several_steps(model.replay_buffer, model.gamma):
        data = model.replay_buffer.sample(64)
    with torch.no_grad():
        following = target(data.next_observations).amax(dim=1, keepdim=True)
        targets = data.rewards + data.discounts * (1 - data.dones) * following
    (0.5 * (network(data.observations).gather(1, data.actions) - targets) ** 2).mean().backward()
    np.random.seed(0)
    model.train(1, 64)
    assert model._online_q.by_hand is not None
    for ours, expected in zip(model.q_net.parameters(), network.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, expected.grad, rtol=1e-4, atol=1e-5)


@every_class
def test_the_transfer_tools_take_steady_models_and_their_files(name, tmp_path):
    source = model_of(name).learn(40)
    source.save(tmp_path / "source.zip")
    model = model_of(name, seed=1)
    copy_layers(tmp_path / "source.zip", model)
    np.testing.assert_array_equal(greedy(model), greedy(source.policy))

    states = random_transitions(Noise(continuous=name != "DQN"), 50)
    alone = weights(copy.deepcopy(model).policy)
    assert changed(alone, model.learn(40, RehearsalCallback(states)).policy)


def test_the_example_draws_both_runs(example, tmp_path):
    stock, ours = example("steady", 120)["axes"].lines
    assert len(stock.get_ydata()) == len(ours.get_ydata()) == 41
    assert not np.array_equal(stock.get_ydata(), ours.get_ydata())
    assert (tmp_path / "steady.png").stat().st_size


@pytest.mark.parametrize(
    ("continuous", "name", "value"),
    [
        (False, "action_net.bias", np.nan),
        (True, "action_net.bias", np.nan),
        (True, "log_std", -1e3),
    ],
)
def test_a_broken_actor_ends_the_run_with_sb3s_error(continuous, name, value):
    model = model_of("A2C", Noise(continuous=continuous))
    stock = type(model.policy.action_dist)
    model.policy.get_parameter(name).data[0] = value
    with pytest.raises(ValueError, match="to satisfy the constraint"):
        model.learn(4)
    assert (model.num_timesteps, type(model.policy.action_dist)) == (0, stock)
