"""Each update rule against the paper's algorithm, written out in benchmarks/literal.py."""

import copy
from functools import partial

import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import nn
from torch.nn.utils import parameters_to_vector

from benchmarks.literal import Literal
from interference_monitor.learning import OML, Minibatch, Problem, sparsity_penalty
from interference_sb3 import API, DQN, FQI
from runs import NoisyExtractor, random_transitions, small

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


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("algorithm", [DQN, FQI, API])
def test_rule_equals_the_literal_algorithm(algorithm, rule):
    policy, options, literal_update = RULES[rule]
    model = small(algorithm, policy=policy, policy_kwargs=options, learning_starts=300)
    model.learn(300).lr_schedule = lambda _: 1e-2
    for parameter in model.q_net_target.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    samples = model.replay_buffer.sample(40 * BATCH)
    networks = (copy.deepcopy(network.q_net) for network in (model.q_net, model.q_net_target))
    literal = Literal(*networks, partial(stream(samples), BATCH), algorithm.__name__, rate=1e-2)
    model.replay_buffer.sample = stream(samples)
    start = parameters_to_vector(model.q_net.parameters()).detach()

    model.train(gradient_steps=8, batch_size=BATCH)
    for _ in range(8):
        literal_update(literal)
    moved, expected = (
        parameters_to_vector(network.parameters()) - start
        for network in (model.q_net, literal.network)
    )
    assert (moved - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("huber", [False, True])
def test_omls_meta_gradient_equals_finite_differences(huber):
    torch.manual_seed(0)
    trunk, head = nn.Sequential(nn.Linear(3, 5), nn.Tanh()).double(), nn.Linear(5, 2).double()
    rule, rows = OML(inner_steps=4, inner_rate=0.3), 5 * BATCH
    columns = torch.randn(rows, 3).double(), torch.randint(2, (rows, 1)), torch.randn(rows, 1)
    batches = Minibatch(*columns[:2], columns[2].double())
    parameters = [*trunk.parameters(), *head.parameters()]
    sgd = torch.optim.SGD(parameters, lr=1.0)
    problem = Problem(trunk, head, parameters, sgd, lambda _: batches, huber)

    def outer_loss():
        q, targets = rule.adapted_values(problem, batches)
        return problem.loss(q.gather(1, batches.actions[-BATCH:]) - targets)

    weight, slopes = trunk[0].weight.data.view(-1), []
    for index in range(len(weight)):
        losses = []
        for nudge in (1e-6, -2e-6, 1e-6):
            weight[index] += nudge
            losses.append(outer_loss())
        slopes.append((losses[0] - losses[1]) / 2e-6)
    before = weight.clone()
    rule(problem)
    np.testing.assert_allclose(before - weight, slopes, atol=1e-8)


def test_the_penalty_is_the_formula_and_safe_at_dead_units():
    features = torch.tensor([[0.0, 0.1, 0.9], [0.0, 0.2, 0.3]], requires_grad=True)
    for sigmoid, literal in ((False, relu_penalty), (True, sigmoid_penalty)):
        penalty = sparsity_penalty(features, 0.2, sigmoid)
        torch.testing.assert_close(0.05 * penalty, literal(features))
        assert not torch.autograd.grad(penalty, features)[0][:, :2].any()


def test_srnn_features_are_sparser():
    observations, active = torch.tensor(random_transitions().observations), {}
    for policy in ("ORLPolicy", "SRNNPolicy"):
        model = FQI(policy, "CartPole-v1", seed=0).learn(2_000)
        active[policy] = (model.q_net.q_net[:-1](observations) > 0).float().mean()
    assert active["SRNNPolicy"] < 0.8 * active["ORLPolicy"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"n_steps": 3, "gradient_steps": 2, "tau": 0.5},
        {"max_grad_norm": 0.05, "learning_rate": lambda left: 2e-3 * left},
        {"policy_kwargs": {"features_extractor_class": NoisyExtractor, "net_arch": []}}
        | {"learning_rate": 1e-6},
    ],
    ids=["plain", "n-step", "clipped", "batch norm"],
)
def test_our_dqn_gives_the_stock_weights(settings):
    stock, ours = (
        small(algorithm, make_vec_env("CartPole-v1", 2), **settings).learn(300)
        for algorithm in (stable_baselines3.DQN, DQN)
    )
    np.testing.assert_array_equal(ours.replay_buffer.actions, stock.replay_buffer.actions)
    torch.testing.assert_close(
        ours.policy.state_dict(), stock.policy.state_dict(), atol=2e-4, rtol=0
    )
    losses = [model.logger.name_to_value["train/loss"] for model in (ours, stock)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_the_direct_adam_step_is_the_optimizers_own():
    models, calls = [small(DQN, policy="ORLPolicy") for _ in range(2)], []
    models[1].policy.optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    for model in models:
        model.set_random_seed(0)
        model.learn(80)
    assert len(calls) == 60
    for part in (lambda m: m.policy, lambda m: m.policy.optimizer):
        torch.testing.assert_close(*(tensors_of(part(model)) for model in models), atol=0, rtol=0)


def tensors_of(holder):
    return holder.state_dict().get("state", holder.state_dict())
