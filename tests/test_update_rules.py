"""Each update rule against the paper's algorithm, written out in literal.py."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import nn
from torch.nn.utils import parameters_to_vector

from interference_monitor.learning import OML, SRNN, Minibatch, Trainer, shortcuts
from interference_sb3 import API, DQN, FQI
from interference_sb3.value_based.networks import QFunction
from literal import Literal
from runs import small

BATCH = 16


def relu_penalty(features):
    return sum(torch.log(m / 0.2) + 0.2 / m - 1 for m in features.mean(dim=0) if m > 0.2) * 0.05


def sigmoid_penalty(features):
    means = [m for m in features.mean(dim=0) if m > 0.2]
    return sum(0.2 * torch.log(0.2 / m) + 0.8 * torch.log(0.8 / (1 - m)) for m in means) * 0.05


SPARSE = {"sparsity": 0.2, "penalty_weight": 0.05}
RULES = {
    "joint": ("MlpPolicy", {}, Literal.joint),
    "ORL": ("ORLPolicy", {}, Literal.two_stage),
    "SRNN": ("SRNNPolicy", SPARSE, partial(Literal.two_stage, penalty=relu_penalty)),
    "sigmoid SRNN": (
        "SRNNPolicy",
        SPARSE | {"activation_fn": nn.Sigmoid},
        partial(Literal.two_stage, penalty=sigmoid_penalty),
    ),
    "OML": (
        "OMLPolicy",
        {"inner_steps": 3, "inner_rate": 0.05},
        partial(Literal.oml, inner_steps=3, inner_rate=0.05),
    ),
    "Reptile": (
        "OnlineAwarePolicy",
        {"inner_steps": 3, "rate_scale": 2.0, "meta_rate": 0.3},
        partial(Literal.reptile, inner_steps=3, inner_rate=0.02, meta_rate=0.3),
    ),
}


def stream(samples):
    """Hands out the same rows in the same order, however many are asked for at a time."""
    position = 0

    def sample(size, env=None):
        nonlocal position
        position += size
        return ReplayBufferSamples(*(column[position - size : position] for column in samples[:5]))

    return sample


@pytest.mark.parametrize("hooked", [False, True], ids=["closed form", "hooked head"])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", ["DQN", "FQI", "API", "clipped API"])
def test_rule_equals_the_literal_algorithm(name, rule, hooked):
    algorithm = {"DQN": DQN, "FQI": FQI}.get(name, API)
    form = {"paper": True} if name == "API" else {}
    (policy, options, literal_update), calls = RULES[rule], []
    model = small(algorithm, policy=policy, policy_kwargs=options, learning_starts=300, **form)
    model.learn(300).lr_schedule = lambda _: 1e-2
    for parameter in model.q_net_target.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    samples = model.replay_buffer.sample(40 * BATCH)
    networks = (copy.deepcopy(network.q_net) for network in (model.q_net, model.q_net_target))
    literal = Literal(*networks, partial(stream(samples), BATCH), algorithm.__name__, rate=1e-2)
    model.replay_buffer.sample = stream(samples)
    if hooked:  # The two hooks cancel out, so skipping either one shows.
        model.q_net.q_net[-1].register_forward_hook(lambda _, __, q: q / 4)
        model.q_net.register_forward_hook(lambda _, __, q: q * 4)
        model.q_net.q_net[-1].register_forward_hook(lambda *_: calls.append(1))
    start = parameters_to_vector(model.q_net.parameters()).detach()

    model.train(gradient_steps=8, batch_size=BATCH)
    for update in range(8):
        if name == "clipped API":  # The first update has seen no reward yet.
            literal.value_range = 0, 100 * (update > 0)
        literal_update(literal)
    moved, expected = (
        parameters_to_vector(network.parameters()) - start
        for network in (model.q_net, literal.network)
    )
    assert (moved - expected).norm() < 1e-3 * expected.norm()
    assert bool(calls) == hooked


class ToDouble(nn.Module):
    def forward(self, inputs):
        return inputs.double()


@pytest.mark.parametrize("huber", [False, True])
def test_omls_meta_gradient_equals_finite_differences(huber):
    network = small(FQI, policy_kwargs={"net_arch": [5], "activation_fn": nn.Tanh}).q_net.double()
    network.q_net.insert(0, ToDouble())
    rule, count = OML(inner_steps=4, inner_rate=0.3), 5 * BATCH
    returns = torch.randn(count, 1).double()
    batches = Minibatch(torch.randn(count, 4), torch.randint(2, (count, 1)), returns)
    sgd = torch.optim.SGD(network.parameters(), lr=1.0)
    trainer = Trainer(QFunction(network), sgd, lambda _: batches, huber)

    def outer_loss():
        q, targets = rule._adapted_by_autograd(trainer, batches)
        return trainer.loss(q.gather(1, batches.actions[-BATCH:]) - targets)

    weight, slopes = network.q_net[1].weight.data.view(-1), []
    for index in range(len(weight)):
        losses = []
        for nudge in (1e-6, -2e-6, 1e-6):
            weight[index] += nudge
            losses.append(outer_loss())
        slopes.append((losses[0] - losses[1]) / 2e-6)
    before = weight.clone()
    rule(trainer)
    np.testing.assert_allclose(before - weight, slopes, atol=1e-8)


@pytest.mark.parametrize(("sigmoid", "penalty"), [(False, relu_penalty), (True, sigmoid_penalty)])
def test_srnn_adds_the_penaltys_gradient_and_is_safe_at_dead_units(sigmoid, penalty):
    features = torch.tensor([[0.0, 0.1, 0.9], [0.0, 0.2, 0.3]], requires_grad=True)
    rule = SRNN(**SPARSE, sigmoid=sigmoid)
    added = rule.regularise(torch.ones(2, 3), features.detach()) - 1
    torch.testing.assert_close(added, torch.autograd.grad(penalty(features), features)[0])
    assert not added[:, :2].any()
    assert added[:, 2].all()


@pytest.mark.parametrize("seed", range(3))
def test_srnn_brings_mean_activations_down_to_its_limit(seed):
    """From the same weights on the same transitions, so that no run can stray by chance."""
    excess = {}
    for policy, options in (("ORLPolicy", {}), ("SRNNPolicy", {"penalty_weight": 1.0})):
        settings = {"learning_starts": 300, "learning_rate": 1e-2, "seed": seed}
        model = small(FQI, policy=policy, policy_kwargs=options, **settings).learn(300)
        model.train(gradient_steps=150, batch_size=64)
        features = model.q_net.q_net[:-1](model.replay_buffer.sample(300).observations)
        excess[policy] = features.mean(dim=0).max().item() / SRNN.sparsity
    assert excess["SRNNPolicy"] < 1.5 < 2 < excess["ORLPolicy"]


def test_the_direct_adam_step_is_the_optimizers_own(monkeypatch):
    direct, own = (small(DQN, policy="ORLPolicy") for _ in range(2))
    calls, adam_step = [], torch.optim.Adam.step

    def counted_step(optimizer):
        calls.append(optimizer)
        adam_step(optimizer)

    monkeypatch.setattr(torch.optim.Adam, "step", counted_step)
    direct.set_random_seed(0)
    direct.learn(80)
    assert len(calls) == 2  # The first step of each stage makes Adam's state.
    monkeypatch.setattr(shortcuts, "step", counted_step)
    own.set_random_seed(0)
    own.learn(80)
    assert len(calls) == 2 + 60
    for part in (
        lambda m: m.policy.state_dict(),
        lambda m: m.policy.optimizer.state_dict()["state"],
    ):
        torch.testing.assert_close(part(direct), part(own), atol=0, rtol=0)
