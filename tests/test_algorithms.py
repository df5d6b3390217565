"""Our DQN, FQI and API as SB3 users meet them."""

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize

from environments import Noise
from interference_sb3 import (
    API,
    DQN,
    FQI,
    InterferenceCallback,
    TileCodingExtractor,
)
from reference import MLP_BLOCKS, Reference, dqn_reference, in_float64, tensors
from runs import DenseExtractor, fingerprint, random_transitions, small

FAMILY = [DQN, FQI, API]
STAGED = ["ORLPolicy", "SRNNPolicy", "OMLPolicy", "OnlineAwarePolicy"]
ROWS = random_transitions()


class Chain(gymnasium.Env):
    """Four states. Right pays 1 at the end; left pays 0.2 at the start."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)
    OPTIMAL_Q = ((0.2, 0.729), (0.6561, 0.81), (0.729, 0.9), (0.81, 1.0))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state = int(self.np_random.integers(4))
        return self._state, {}

    def step(self, action):
        self._state += 2 * int(action) - 1
        reward = {-1: 0.2, 4: 1.0}.get(self._state, 0.0)
        return min(max(self._state, 0), 3), reward, reward > 0, False, {}


@pytest.mark.parametrize("algorithm", [FQI, API])
def test_the_optimal_q_of_a_tabular_task(algorithm):
    """A table, uniform exploration and a rate that falls to 0 converge from any seed."""
    model = algorithm(
        "MlpPolicy",
        Chain(),
        learning_rate=lambda left: 0.03 * left,
        gamma=0.9,
        target_update_interval=100,
        exploration_initial_eps=1,
        exploration_final_eps=1,
        policy_kwargs={"net_arch": []},
        seed=0,
    )
    q = model.learn(1_500).q_net(torch.arange(4)).detach()
    np.testing.assert_allclose(q, Chain.OPTIMAL_Q, atol=0.01)


def test_defaults():
    stock, ours = stable_baselines3.DQN("MlpPolicy", "CartPole-v1"), DQN("MlpPolicy", "CartPole-v1")
    settings = [name for name, value in vars(stock).items() if isinstance(value, int | float)]
    assert all(getattr(ours, name) == getattr(stock, name) for name in settings)
    model = API("OMLPolicy", "CartPole-v1", 1e-3, seed=0)
    assert (model.learning_rate, model.batch_size, model.target_update_interval) == (1e-3, 64, 200)
    hidden = model.q_net.q_net[2]
    assert hidden.weight.shape == (128, 128)
    assert hidden.weight.std().item() == pytest.approx((2 / 128) ** 0.5, rel=0.03)
    assert not hidden.bias.any()
    assert FQI("MlpPolicy", make_vec_env("CartPole-v1", 4)).learn(140)._n_updates == 40


@pytest.mark.parametrize("algorithm", FAMILY)
def test_which_network_acts(algorithm):
    model = small(algorithm, learning_starts=0, gradient_steps=0, target_update_interval=999)
    model.exploration_schedule = lambda _: 0.0
    for network, favourite in ((model.q_net, 0), (model.q_net_target, 1)):
        network.q_net[-1].bias.data[favourite] = 1e3
    expected = int(algorithm is not DQN)
    assert (model.learn(30).replay_buffer.actions[:30] == expected).all()
    assert model.predict(ROWS.observations[0])[0].shape == ()
    assert (model.predict(ROWS.observations)[0] == expected).all()
    model.exploration_rate = 1.0
    assert set(model.predict(ROWS.observations)[0]) == {0, 1}


@pytest.mark.parametrize("observations", ["vector", "image", "dict"])
@pytest.mark.parametrize("policy", [None, *STAGED])
@pytest.mark.parametrize("algorithm", FAMILY)
def test_every_policy_trains_unchanged_by_the_monitor(algorithm, policy, observations):
    states, callback = [], InterferenceCallback.paper()
    for callbacks in ([], [callback]):
        model = small(algorithm, Noise(observations), policy=policy, batch_size=4, gradient_steps=1)
        states.append(fingerprint(model.learn(28, callback=callbacks)))
    assert states[0] == states[1]
    updates = callback.history.updates
    assert list(updates["update"]) == [1, 2, 3, 4]
    assert all((np.abs(updates[f"accuracy_change/{block}"]) > 0).all() for block in MLP_BLOCKS)


@pytest.mark.parametrize("policy", ["MlpPolicy", *STAGED])
def test_the_monitor_brackets_a_whole_update(policy):
    model = small(FQI, policy=policy)
    reference = dqn_reference(model, lambda: ROWS, optimizer=model.update_signals)
    callback = InterferenceCallback.paper(eval_set=ROWS)
    model.learn(70, callback=callback)
    reference.check(callback.history)


@pytest.mark.parametrize("paper", [False, True])
def test_apis_own_td_error(paper):
    """With this gamma, Q starts above what the rewards allow in about half of the rows."""
    model, ranges = small(API, policy="ORLPolicy", gamma=0.5, paper=paper), []
    model.q_net.q_net[-1].bias.data += 2
    model.update_signals.register_step_pre_hook(
        lambda: ranges.append([-np.inf, np.inf] if paper else model.value_range.ends.tolist())
    )

    def value_minus_bootstrap(network):
        following = tensors(ROWS.next_observations)
        choice = in_float64(model.q_net_target)(following).argmax(dim=1, keepdim=True)
        bootstrap = 0.5 * network(following).gather(1, choice).clamp(*ranges[-1])
        bootstrap *= ~tensors(ROWS.terminated)[:, None]
        return (
            network(tensors(ROWS.observations)).gather(1, tensors(ROWS.actions)[:, None])
            - bootstrap
        )

    rewards = tensors(ROWS.rewards)
    reference = Reference(
        model.update_signals, model.q_net, value_minus_bootstrap, lambda: rewards, MLP_BLOCKS
    )
    callback = InterferenceCallback.paper(eval_set=ROWS)
    model.learn(120, callback=callback)
    reference.check(callback.history)


@pytest.mark.parametrize("policy", ["MlpPolicy", *STAGED])
@pytest.mark.parametrize("algorithm", FAMILY)
def test_a_loaded_model_trains_on_exactly_as_the_saved_one(algorithm, policy, tmp_path):
    options = {"inner_steps": 2} if policy in STAGED[2:] else {}
    env = VecNormalize(make_vec_env("CartPole-v1", 2))
    model = small(algorithm, env, options, policy, n_steps=2).learn(60)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = algorithm.load(tmp_path / "model", env, policy_kwargs=model.policy_kwargs)
    loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.set_logger(model.logger)
    for each in (model, loaded):
        np.random.seed(1)
        each.train(gradient_steps=3, batch_size=8)
    torch.testing.assert_close(
        loaded.policy.state_dict(), model.policy.state_dict(), atol=0, rtol=0
    )
    assert loaded.learn(20, reset_num_timesteps=False).num_timesteps == 80

    model.policy.save(tmp_path / "policy")
    assert type(model.policy).load(tmp_path / "policy").update_rule == model.update_rule


def test_her():
    env = BitFlippingEnv(4, max_steps=4)
    model = small(
        API, env, policy="OMLPolicy", replay_buffer_class=stable_baselines3.HerReplayBuffer
    )
    assert np.isfinite(model.learn(30).logger.name_to_value["train/loss"])
    # Relabelling makes successes common, so alike minibatches all have some.
    successes = (model._sample_minibatches(200, 10).returns == 0).view(10, -1).float().mean(dim=1)
    assert successes.min() > successes.max() / 2


@pytest.mark.parametrize("policy", STAGED)
@pytest.mark.parametrize("frozen", [slice(0, -1), slice(-1, None)], ids=["trunk", "head"])
def test_frozen_layers_stay(policy, frozen):
    model = small(FQI, policy=policy)
    model.q_net.q_net[frozen].requires_grad_(False)
    before = [parameter.clone() for parameter in model.q_net.parameters()]
    for old, new in zip(before, model.learn(30).q_net.parameters(), strict=True):
        assert torch.equal(old, new) != new.requires_grad


@pytest.mark.parametrize("name", STAGED)
def test_stock_dqn_names_the_fix(name):
    with pytest.raises(TypeError, match="from interference_sb3 import DQN"):
        small(stable_baselines3.DQN, policy=DQN.policy_aliases[name]).learn(30)


def test_sb3s_own_policy_names_are_left_alone():
    names = stable_baselines3.DQN.policy_aliases
    assert list(names) == ["MlpPolicy", "CnnPolicy", "MultiInputPolicy"]
    assert all(policy.__module__ == "stable_baselines3.dqn.policies" for policy in names.values())


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        ("OMLPolicy", {"inner_steps": 0}, "inner_steps"),
        ("OMLPolicy", {"inner_rate": -1}, "inner_rate"),
        ("OnlineAwarePolicy", {"meta_rate": 2}, "between 0 and 1"),
        ("SRNNPolicy", {"sparsity": 0}, "sparsity"),
        ("SRNNPolicy", {"activation_fn": torch.nn.Tanh}, "ReLU and sigmoid"),
        ("ORLPolicy", {"inner_steps": 3}, "inner_steps"),
    ],
)
def test_wrong_options(policy, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        small(FQI, policy=policy, policy_kwargs=options)


def test_tile_coding():
    extractor = TileCodingExtractor(spaces.Box(0, 4, (1,)), tilings=2)
    codes = extractor(torch.tensor([[-9.0], [0.4], [0.6], [3.9], [4.0], [99.0]]))
    active = [row.nonzero()[:, 0].tolist() for row in codes]
    assert active == [[0, 5], [0, 5], [0, 6], [3, 9], [4, 9], [4, 9]]
    assert TileCodingExtractor(gymnasium.make("Acrobot-v1").observation_space).features_dim == 240


def test_tile_coding_needs_bounds_and_works_under_the_monitor():
    tiles = {"features_extractor_class": TileCodingExtractor}
    with pytest.raises(ValueError, match=r"dimensions \[1, 3\].*features_extractor_kwargs"):
        small(FQI, policy_kwargs=tiles)
    high = np.array([4.8, 6, 0.21, 2])
    model = small(
        FQI, policy_kwargs=tiles | {"features_extractor_kwargs": {"low": -high, "high": high}}
    )
    assert model.q_net.features_dim == 160
    callback = InterferenceCallback.paper()
    model.learn(40, callback=callback)
    assert callback.history.updates["accuracy_change/trunk"].all()


def test_he_initialisation_spares_a_custom_extractor():
    class Pretrained(DenseExtractor):
        def __init__(self, space):
            super().__init__(space)
            self.layers[0].weight.data.fill_(0.5)

    model = small(FQI, policy_kwargs={"features_extractor_class": Pretrained})
    assert (model.q_net.features_extractor.layers[0].weight == 0.5).all()
