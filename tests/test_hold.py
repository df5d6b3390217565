"""The hold's closed-form gradient against torch's KL divergence, and its memory of states."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import distributions

from environments import Noise
from interference_monitor.learning import Choices, Gaussians, Hold, Outputs, Switches
from interference_sb3 import steady
from runs import Every, small

VARIANCES = torch.tensor([0.5, 2.0, 1.0, 0.1, 4.0])
LOW, HIGH = torch.full((5,), -0.3), torch.full((5,), 0.2)


def choices(outputs):
    return [distributions.Categorical(logits=part) for part in outputs.split([2, 3], dim=1)]


def softer_choices(outputs):
    return [
        distributions.Categorical(0.975 * each.probs + 0.025 / each.probs.shape[1])
        for each in choices(outputs)
    ]


def normal(means):
    return [distributions.Normal(means, VARIANCES.sqrt())]


FAMILIES = [
    (Choices([2, 3]), choices, softer_choices),
    (
        Choices([5]),
        lambda x: [distributions.Categorical(logits=x)],
        lambda x: [distributions.Categorical(0.975 * x.softmax(dim=1) + 0.005)],
    ),
    (
        Switches(),
        lambda x: [distributions.Bernoulli(logits=x)],
        lambda x: [distributions.Bernoulli(0.975 * x.sigmoid() + 0.0125)],
    ),
    (Gaussians(LOW, HIGH), normal, lambda x: normal(0.975 * x + 0.025 * x.clamp(LOW, HIGH))),
]


@pytest.mark.parametrize(("family", "policy", "anchor"), FAMILIES)
def test_the_gradient_is_that_of_the_kl_from_the_softened_anchor(family, policy, anchor):
    torch.manual_seed(0)
    network, states = torch.nn.Linear(3, 5), torch.randn(20, 3)
    variances = VARIANCES if isinstance(family, Gaussians) else None
    hold = Hold(family, np.random.default_rng(0))
    hold.remember(states.numpy(), len(states))

    def forward(rows):
        values = network(torch.as_tensor(rows))
        return Outputs(values.detach(), variances, values.backward)

    def gradient():
        network.zero_grad()
        hold.add_gradient(forward, 3.0)
        return network.weight.grad

    gradient()
    anchors = anchor(network(states).detach())
    torch.nn.init.normal_(network.weight)
    divergences = map(distributions.kl_divergence, anchors, policy(network(states)))
    loss = 0.4 * 3.0 * sum(each.sum() for each in divergences) / len(states)
    (expected,) = torch.autograd.grad(loss, network.weight)
    torch.testing.assert_close(gradient(), expected, rtol=1e-4, atol=1e-5)
    # The anchors follow the policy, so a change that lasts is accepted.
    assert [gradient() for _ in range(20)][-1].norm() < 0.2 * expected.norm()


def test_old_and_new_states_are_held_alike():
    hold, seen = Hold(Switches(), np.random.default_rng(0)), []
    for part in np.arange(50_000.0).reshape(100, -1, 1):
        hold.remember({"x": part}, len(part))

    def forward(states):
        seen.extend(states["x"].ravel())
        return Outputs(torch.zeros((len(states["x"]), 1)), None, lambda _: None)

    for _ in range(300):
        hold.add_gradient(forward, 1.0)
    counts, _ = np.histogram(np.unique(seen), bins=4, range=(0, 50_000))
    np.testing.assert_allclose(counts, 256, atol=60)


class Subclassed(ActorCriticPolicy):
    """Takes the way through SB3's distributions."""


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3),
        spaces.MultiDiscrete([2, 3]),
        spaces.MultiBinary(2),
        spaces.Box(-1, 1, (2,)),
    ],
    ids=str,
)
def test_the_shortcut_for_stock_policies_changes_nothing(space):
    def trained(policy):
        env = Noise()
        env.action_space = space
        options = {"optimizer_class": torch.optim.SGD, "log_std_init": -0.5}
        model = small(steady.PPO, env, options, policy, n_epochs=3, learning_rate=0.05)
        return model.learn(16).policy.state_dict()

    torch.testing.assert_close(trained(Subclassed), trained("MlpPolicy"), rtol=1e-4, atol=1e-5)


def hook_the_actor(policy):
    policy.action_net.register_forward_hook(lambda *arguments: 3 * arguments[2])


def patch_the_actor(policy):
    policy.mlp_extractor.forward_actor = lambda x: -policy.mlp_extractor.policy_net(x)


def freeze_the_actor(policy):
    policy.action_net.requires_grad_(False)
    policy.mlp_extractor.policy_net.requires_grad_(False)


@pytest.mark.parametrize(
    ("change", "is_by_hand"),
    [
        (lambda policy: policy.action_net.requires_grad_(False), True),
        (hook_the_actor, False),
        (patch_the_actor, False),
        (freeze_the_actor, False),
    ],
)
def test_a_change_of_the_actor_in_mid_run_reaches_the_hold(change, is_by_hand):
    def trained(policy):
        options = {"optimizer_class": torch.optim.SGD}
        model = small(steady.PPO, "CartPole-v1", options, policy, n_epochs=3, learning_rate=0.05)
        return model.learn(32, Every(20, lambda model: change(model.policy)))

    plain, quick = trained(Subclassed), trained("MlpPolicy")
    states = [model.policy.state_dict() for model in (plain, quick)]
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5)
    by_hand = quick._actor._by_hand
    assert (by_hand is not None and by_hand.is_trainable) == is_by_hand


def test_an_unknown_distribution_is_refused():
    model = small(steady.PPO)
    model.learn(16).policy.action_dist = object()
    model._hold = None
    with pytest.raises(ValueError, match='Leave "hold" out'):
        model.train()
