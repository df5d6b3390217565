"""What keeps API's values in range, and the paper's form without it."""

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from interference_monitor.learning import ValueRange
from interference_sb3 import API
from runs import small

POLICIES = {
    "MlpPolicy": {},
    "ORLPolicy": {},
    "SRNNPolicy": {},
    "OMLPolicy": {"inner_steps": 2},
    "OnlineAwarePolicy": {"inner_steps": 2, "rate_scale": 0.1},
}


class Outwards(gymnasium.Env):
    """Tsitsiklis and Van Roy's trap: the next state, never trained on, looks like twice this one.

    So raising Q raises its own target by more. No value can exceed 1 / (1 − γ).
    """

    observation_space = gymnasium.spaces.Box(0, 50, (1,))
    action_space = gymnasium.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        return np.float32([10]), {}

    def step(self, action):
        return np.float32([20]), 1.0, False, True, {}


@pytest.mark.parametrize("policy", POLICIES)
def test_q_stays_in_range_where_the_papers_form_runs_away(policy):
    ends = {}
    for paper in (False, True):
        options = {"net_arch": [4]} | POLICIES[policy]
        model = small(API, Outwards(), options, policy, gamma=0.75, learning_rate=1e-2, paper=paper)
        for name, parameter in model.q_net.named_parameters():
            parameter.data.fill_(0.3 if name.endswith("weight") else 0)
        model.learn(20).train(gradient_steps=200, batch_size=4)
        ends[paper] = model.q_net(torch.tensor([[10.0]])).item()
    assert ends[False] == pytest.approx(4, abs=0.5)
    assert not ends[True] < 40


@given(st.integers(0, 2**32 - 1), st.floats(0, 0.99))
def test_the_true_values_of_any_task_lie_in_the_range(seed, gamma):
    generator, states = np.random.default_rng(seed), 6
    rewards = generator.normal(generator.normal(), size=states)
    discounts = gamma * (generator.random(states) < 0.7)
    steps = np.eye(states)[generator.integers(states, size=states)] * discounts[:, None]
    values = np.linalg.solve(np.eye(states) - steps, rewards)
    low, high = ValueRange().widen(torch.tensor(rewards), torch.tensor(discounts))
    assert low - 1e-9 <= values.min() <= values.max() <= high + 1e-9


def test_the_range_only_widens_and_is_open_without_discounting():
    allowed = ValueRange()
    assert allowed.widen(torch.tensor([0.0, 3.0]), torch.tensor([1.0, 0.0])) == [0, 3]
    assert allowed.widen(torch.tensor([1.0]), torch.tensor([0.5])) == [0, 3]
    low, high = allowed.widen(torch.tensor([-1.0]), torch.tensor([1.0]))
    assert (low < -1e38, high) == (True, 3)


@pytest.mark.parametrize(
    ("options", "steps"), [({}, 3), ({"n_steps": 1}, 1), ({"n_steps": 2}, 2), ({"paper": True}, 1)]
)
def test_how_many_rewards_a_target_spans(options, steps):
    model, returns = small(API, gamma=1, **options).learn(200), []
    draw = model._sample_minibatches
    model._sample_minibatches = lambda *sizes: returns.append(batch := draw(*sizes)) or batch
    model.train(gradient_steps=1, batch_size=200)
    assert returns[0].returns.max() == model.target_steps == steps


@pytest.mark.parametrize("paper", [False, True])
def test_a_saved_model_keeps_its_rule_and_its_range(paper, tmp_path):
    model = small(API, policy="OnlineAwarePolicy", paper=paper).learn(40)
    model.save(tmp_path / "model")
    loaded = API.load(tmp_path / "model", gymnasium.make("CartPole-v1"), device="cpu")
    assert (loaded.paper, loaded.update_rule.meta_rate) == (paper, 0.1 if paper else 0.5)
    if paper:
        assert loaded.value_range is None
    else:
        assert loaded.value_range.ends.tolist() == pytest.approx([0, 100], abs=0.01)
    switched = API.load(tmp_path / "model", paper=not paper)
    assert (switched.target_steps, switched.value_range is None) == (
        (3, False) if paper else (1, True)
    )


def test_a_users_own_sampling_is_left_in_place():
    model, calls = small(API).learn(40), []
    stock = model.replay_buffer.sample
    model.replay_buffer.sample = lambda *args, **kwargs: calls.append(1) or stock(*args, **kwargs)
    for _ in range(2):
        model.train(gradient_steps=1, batch_size=4)
    assert (len(calls), model.target_steps) == (2, 1)


def test_a_given_meta_rate_is_kept():
    model = small(API, policy="OnlineAwarePolicy", policy_kwargs={"meta_rate": 0.2})
    assert model.update_rule.meta_rate == 0.2


@pytest.mark.parametrize(("given", "rates"), [({}, (0.5, 0.1)), ({"meta_rate": 0.5}, (0.5, 0.5))])
def test_loading_in_the_papers_form_drops_only_our_own_meta_rate(given, rates, tmp_path):
    API("OnlineAwarePolicy", "CartPole-v1", policy_kwargs=given).save(tmp_path / "model")
    loaded = API.load(tmp_path / "model"), API.load(tmp_path / "model", paper=True)
    assert tuple(model.update_rule.meta_rate for model in loaded) == rates
