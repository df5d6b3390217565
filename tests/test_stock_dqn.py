"""Our DQN against SB3's: whatever a user does to one must have the same effect on the other."""

import copy
import pickle
from contextlib import ExitStack

import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn
from torch.nn.modules import module as modules
from torch.nn.utils import parametrize, prune
from torch.optim.optimizer import register_optimizer_step_post_hook

from interference_sb3 import API, DQN, FQI, ORLPolicy
from interference_sb3.policies import MlpPolicy
from interference_sb3.value_based import replay
from runs import Every, NoisyExtractor, changed, small, weights

BOTH = stable_baselines3.DQN, DQN
POLICIES = ["MlpPolicy", "ORLPolicy", "SRNNPolicy", "OMLPolicy", "OnlineAwarePolicy"]
GREEDY = {"learning_starts": 0, "exploration_initial_eps": 0, "exploration_final_eps": 0}


def assert_same_run(ours, stock):
    np.testing.assert_array_equal(ours.replay_buffer.actions, stock.replay_buffer.actions)
    torch.testing.assert_close(
        [*ours.policy.state_dict().values()],
        [*stock.policy.state_dict().values()],
        atol=2e-4,
        rtol=0,
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"n_steps": 3, "gradient_steps": 2, "tau": 0.5},
        {"max_grad_norm": 0.05, "learning_rate": lambda left: 2e-3 * left},
        {"policy_kwargs": {"features_extractor_class": NoisyExtractor, "net_arch": []}}
        | {"learning_rate": 1e-6},
        {"policy_kwargs": {"activation_fn": nn.Tanh}},
    ],
    ids=["plain", "n-step", "clipped", "batch norm", "tanh"],
)
def test_our_dqn_gives_the_stock_weights(settings):
    stock, ours = (
        small(algorithm, make_vec_env("CartPole-v1", 2), **settings).learn(300)
        for algorithm in BOTH
    )
    assert_same_run(ours, stock)
    losses = [model.logger.name_to_value["train/loss"] for model in (ours, stock)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def layer(model, index=2):
    return model.q_net.q_net[index]


def negate_in_place(parameter):
    parameter.grad.neg_()


def negate_linear(module, _, output):
    return -output if isinstance(module, nn.Linear) else None


def shrink(optimizer, *_):
    optimizer.param_groups[0]["params"][0].data.mul_(0.9)


def negate_forward(module):
    forward = module.forward
    module.forward = lambda inputs: -forward(inputs)


def negating_backend(graph, _):
    return lambda *inputs: [-output for output in graph(*inputs)]


def replace_weight(model):
    layer(model).weight = nn.Parameter(-layer(model).weight.detach())
    model.policy.optimizer.add_param_group({"params": [layer(model).weight]})


def tie_biases(model):
    layer(model).bias = layer(model, 0).bias


def patch_zero_grad(model):
    def zero_grad():
        model.policy.zero_grad()
        model.policy.optimizer.param_groups[0]["lr"] *= 3

    model.policy.optimizer.zero_grad = zero_grad


def patch_buffer(model):
    get_samples = model.replay_buffer._get_samples
    model.replay_buffer._get_samples = lambda slots, env: get_samples(slots // 9, env)


def rebuild(model):
    model.policy._build(model.lr_schedule)
    model._create_aliases()


class Negated(nn.Module):
    def forward(self, inputs):
        return -inputs


CHANGES = {
    "gradient hook": lambda m: layer(m).weight.register_hook(torch.neg),
    "accumulation hook": lambda m: layer(m).weight.register_post_accumulate_grad_hook(
        negate_in_place
    ),
    "hook on a layer": lambda m: layer(m).register_forward_hook(negate_linear),
    "hook on an activation": lambda m: layer(m, 1).register_forward_hook(lambda *a: -a[2]),
    "hook on the network": lambda m: m.q_net.register_forward_hook(lambda *a: -a[2]),
    "hook on the target": lambda m: m.q_net_target.register_forward_hook(lambda *a: a[2] - 9),
    "hook in the extractor": lambda m: m.q_net.features_extractor.flatten.register_forward_pre_hook(
        lambda _, inputs: -inputs[0]
    ),
    "hook in training mode": lambda m: layer(m).register_forward_hook(
        lambda module, _, output: -output if module.training else output
    ),
    "backward hook": lambda m: layer(m).register_full_backward_hook(lambda *a: (-a[1][0],)),
    "backward pre-hook": lambda m: layer(m).register_full_backward_pre_hook(lambda *a: (-a[1][0],)),
    "global module hook": lambda _: modules.register_module_forward_hook(negate_linear),
    "optimizer hook": lambda m: m.policy.optimizer.register_step_post_hook(shrink),
    "global optimizer hook": lambda _: register_optimizer_step_post_hook(shrink),
    "own zero_grad": patch_zero_grad,
    "pruning": lambda m: prune.l1_unstructured(layer(m), "weight", 0.5),
    "parametrization": lambda m: parametrize.register_parametrization(layer(m), "bias", Negated()),
    "patched forward": lambda m: negate_forward(layer(m)),
    "compiled in place": lambda m: m.q_net.compile(backend=negating_backend),
    "compiled layers": lambda m: setattr(
        m.q_net, "q_net", torch.compile(m.q_net.q_net, backend="eager")
    ),
    "new activation": lambda m: m.q_net.q_net.__setitem__(1, nn.Tanh()),
    "new dropout": lambda m: m.q_net.q_net.insert(2, nn.Dropout(0.5)),
    "new weight": replace_weight,
    "tied biases": tie_biases,
    "patched buffer": patch_buffer,
    "rebuilt policy": rebuild,
    "patched predict": lambda m: setattr(m, "predict", lambda *_, **__: (np.array([1]), None)),
    "patched _predict": lambda m: setattr(m.q_net, "_predict", lambda o, **_: m.q_net(o).argmin(1)),
}


def run_with(algorithm, change):
    with ExitStack() as undo:

        def apply(model):
            if isinstance(handle := change(model), torch.utils.hooks.RemovableHandle):
                undo.callback(handle.remove)

        return small(algorithm, target_update_interval=999).learn(100, Every(51, apply))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_mid_run_has_the_stock_effect(name):
    stock, ours = (run_with(algorithm, CHANGES[name]) for algorithm in BOTH)
    assert_same_run(ours, stock)
    if name != "compiled layers":  # which only must not break
        with pytest.raises(AssertionError):
            assert_same_run(ours, run_with(DQN, lambda _: None))


def test_the_shortcuts_are_taken_until_a_hook_comes_and_again_once_it_goes(monkeypatch):
    model, calls, call = small(DQN), [], nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", lambda *args: calls.append(1) or call(*args))
    monkeypatch.setattr(torch.Tensor, "backward", lambda *_: calls.append(1))

    def uses_torchs_machinery():
        calls.clear()
        model.learn(30)
        return bool(calls)

    assert not uses_torchs_machinery()
    with layer(model).register_forward_hook(lambda *_: None):
        assert uses_torchs_machinery()
    assert not uses_torchs_machinery()
    with torch.autograd.set_detect_anomaly(True):
        assert uses_torchs_machinery()


@pytest.mark.parametrize("index", [0, -1], ids=["trunk", "head"])
@pytest.mark.parametrize("policy", POLICIES)
def test_every_rule_obeys_gradient_hooks_and_pruning(policy, index):
    model = small(API, policy=policy, target_update_interval=999)
    hooked = layer(model, index)
    hooked.bias.register_hook(torch.zeros_like)
    prune.l1_unstructured(hooked, "weight", 0.5)
    before = weights(hooked)
    model.learn(40)
    assert changed(before, hooked) == ["weight_orig"]
    assert not (hooked.weight_orig != before["weight_orig"])[hooked.weight_mask == 0].any()


class Doubled(QNetwork):
    def forward(self, obs):
        return 2 * super().forward(obs)


def with_own_network(base):
    class Custom(base):
        def make_q_net(self):
            return Doubled(**self._update_features_extractor(self.net_args))

    return Custom


def test_a_custom_network_is_called_as_it_is():
    stock, ours = (small(each, policy=with_own_network(DQNPolicy)).learn(80) for each in BOTH)
    assert_same_run(ours, stock)
    with pytest.raises(ValueError, match="plain linear layer"):
        small(DQN, policy=with_own_network(ORLPolicy)).learn(30)


class Contrary(MlpPolicy):
    def _predict(self, obs, deterministic=True):
        return self.q_net(obs).argmin(dim=1)


@pytest.mark.parametrize(("algorithm", "expected"), [(DQN, 1), (FQI, 0), (API, 0)])
def test_a_policys_own_predict_is_given_the_acting_network(algorithm, expected):
    model = small(algorithm, policy=Contrary, gradient_steps=0, **GREEDY)
    for network, favourite in ((model.q_net, 0), (model.q_net_target, 1)):
        network.q_net[-1].bias.data[favourite] = 1e3
    assert (model.learn(30).replay_buffer.actions[:30] == expected).all()
    assert model.predict(np.zeros(4), deterministic=True)[0] == expected
    assert model.policy.q_net is model.q_net


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize(("algorithm", "policy"), [(DQN, "MlpPolicy"), (API, "OMLPolicy")])
def test_a_copy_trains_its_own_weights_as_the_original_would(algorithm, policy, duplicate):
    model, calls = small(algorithm, policy=policy).learn(40), []
    del model._logger  # It holds the terminal, so SB3's DQN cannot be copied with it either.
    model.update_signals.register_step_pre_hook(lambda: calls.append(1))
    twin, before = duplicate(model), weights(model.policy)
    twin.set_random_seed(1)
    twin.learn(40)
    assert not calls
    assert not changed(before, model.policy)
    assert changed(before, twin.policy)
    model.set_random_seed(1)
    assert not changed(weights(twin.policy), model.learn(40).policy)


@pytest.mark.parametrize(
    ("task", "count", "wrap"),
    [("CartPole-v1", 1, None), ("CartPole-v1", 2, VecNormalize), ("FrozenLake-v1", 3, None)],
)
def test_a_sample_is_the_buffers_own(task, count, wrap):
    env = make_vec_env(task, count, env_kwargs={"max_episode_steps": 12})
    env = wrap(env) if wrap else env
    model = small(DQN, env, buffer_size=90, gradient_steps=0).learn(150)
    results = []
    for sample in (type(model.replay_buffer).sample, replay.sample):
        np.random.seed(0)
        drawn = sample(model.replay_buffer, 200, model.get_vec_normalize_env())
        results.append([*drawn, np.random.rand()])
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("shape", [(4,), (1, 4), (50, 4)])
@pytest.mark.parametrize("algorithm", [DQN, FQI])
def test_a_greedy_prediction_is_the_stock_one(algorithm, shape):
    model = small(algorithm, target_update_interval=999, learning_rate=0.05).learn(60)
    observations = np.random.default_rng(0).normal(size=shape)[..., ::-1]
    model.policy.set_training_mode(True)
    ours, _ = model.predict(observations, deterministic=True)
    assert not model.policy.training
    with modules.register_module_forward_hook(negate_linear):
        hooked, _ = model.predict(observations, deterministic=True)
        model.policy.q_net = model.q_net_target if algorithm is FQI else model.q_net
        np.testing.assert_array_equal(
            hooked, model.policy.predict(observations, None, None, True)[0]
        )
    stock, _ = model.policy.predict(observations, deterministic=True)
    np.testing.assert_array_equal(ours, stock, strict=True)
    with pytest.raises(ValueError, match="Unexpected observation shape"):
        model.predict(np.zeros((2, 3)), deterministic=True)
