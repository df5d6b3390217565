"""The products of the hand-made passes against torch's own, on either kernel."""

import pytest
import stable_baselines3
import torch
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

from interference_monitor import products
from interference_sb3 import API, DQN, InterferenceCallback
from runs import changed, small, weights

WIDE = {"batch_size": 256, "policy_kwargs": {"net_arch": [192, 192]}}


@pytest.fixture
def by_onednn(monkeypatch):
    """Holds the shape of each product that oneDNN makes, which it then does on any processor."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("This build of torch has no oneDNN.")
    shapes, product = [], products._by_onednn
    monkeypatch.setattr(products, "_HAS_WIDE_KERNELS", True)
    monkeypatch.setattr(products, "_by_onednn", lambda *a: shapes.append(a[0].shape) or product(*a))
    return shapes


@pytest.mark.parametrize(
    ("rows", "width", "outputs", "count"),
    [(257, 190, 201, 3), (256, 4, 512, 1), (256, 512, 2, 1), (64, 256, 256, 0), (1, 512, 512, 1)],
)
def test_each_product_is_autograds(by_onednn, rows, width, outputs, count):
    generator = torch.Generator().manual_seed(0)
    shapes = (rows, width), (outputs, width), (outputs,), (rows, outputs)
    inputs, weight, bias, gradient = (torch.randn(shape, generator=generator) for shape in shapes)
    exact = [tensor.double().requires_grad_() for tensor in (inputs, weight, bias)]
    values = functional.linear(*exact)
    expected = [values, *torch.autograd.grad(values, exact[:2], gradient.double())]
    ours = [
        products.linear(inputs, weight, bias),
        products.input_gradient(gradient, weight),
        products.weight_gradient(gradient, inputs),
    ]
    torch.testing.assert_close(ours, expected, check_dtype=False, atol=1e-3, rtol=0)
    assert all(result.is_contiguous() for result in ours)  # as fused Adam takes for granted
    assert len(by_onednn) == count


def test_doubles_and_users_who_switch_onednn_off_get_torchs_product(by_onednn, monkeypatch):
    square = torch.ones(256, 256)
    assert (products.linear(square.double(), square.double()) == 256).all()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert (products.linear(square, square) == 256).all()
    assert not by_onednn


def test_a_wide_network_moves_as_the_stock_one(by_onednn):
    moves = []
    for algorithm in (stable_baselines3.DQN, DQN):
        # Adam would blow the rounding of a tiny gradient up to a whole step.
        options = WIDE["policy_kwargs"] | {"optimizer_class": torch.optim.SGD}
        options["optimizer_kwargs"] = {"momentum": 0.5}
        settings = WIDE | {"policy_kwargs": options, "learning_rate": 0.01, "learning_starts": 99}
        model = small(algorithm, **settings).learn(90)
        start = parameters_to_vector(model.q_net.parameters()).detach()
        model.train(gradient_steps=5, batch_size=256)
        moves.append(parameters_to_vector(model.q_net.parameters()) - start)
    assert len(by_onednn) == 5 * 4
    assert (moves[0] - moves[1]).norm() < 1e-3 * moves[0].norm()


@pytest.mark.parametrize(("algorithm", "policy"), [(DQN, "MlpPolicy"), (API, "OMLPolicy")])
def test_a_seed_gives_the_same_wide_weights_with_the_monitor(by_onednn, algorithm, policy):
    plain = small(algorithm, policy=policy, **WIDE).learn(36)
    assert by_onednn
    watched = small(algorithm, policy=policy, **WIDE).learn(36, InterferenceCallback())
    assert not changed(weights(plain.policy), watched.policy)


def test_a_weight_that_is_not_a_number_shows_in_the_loss(by_onednn):
    model = small(DQN, **WIDE).learn(30)
    model.q_net.q_net[2].weight.data[0, 0] = torch.nan
    model.train(gradient_steps=1, batch_size=256)
    assert by_onednn
    assert torch.tensor(model.logger.name_to_value["train/loss"]).isnan()
