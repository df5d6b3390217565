"""The monitor in a plain PyTorch loop, on networks of many shapes."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Beta
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from interference_monitor import InterferenceMonitor, Learner, QLearner, Workload, read_record
from interference_monitor.evaluation import snapshots
from reference import Reference, in_float64, tensors
from runs import curve, hook_count, random_transitions

ROWS = random_transitions(count=60)


class Network(nn.Module):
    """The layers are declared in another order than they run."""

    def __init__(self, forward):
        super().__init__()
        self.out, self.value = nn.Linear(8, 2), nn.Linear(8, 1)
        self.second, self.first = nn.Linear(8, 8, bias=False), nn.Linear(4, 8)
        self.register_buffer("scale", torch.full((4,), 2.0))
        self.register_buffer("order", torch.tensor([3, 1, 2, 0]))
        self._forward = forward

    def forward(self, x):
        return self._forward(self, self.first(x[:, self.order] * self.scale))


def residual(net, x):
    hidden = net.second(x.relu())
    hidden += x
    return net.out(hidden)


def masked(net, x):
    hidden = net.second(x)
    hidden[:, :3] = 0
    return net.out(hidden)


def dueling(net, x):
    hidden = net.second(x.tanh())
    return net.value(hidden) + net.out(hidden) - net.out(hidden).mean(dim=1, keepdim=True)


FORWARDS = {
    "functional": lambda net, x: net.out(functional.leaky_relu(net.second(x.relu()), 0.3)),
    "in place": lambda net, x: net.out(functional.elu(net.second(x), inplace=True)),
    "layer used twice": lambda net, x: net.out(net.second(net.second(x).relu())),
    "layer norm": lambda net, x: net.out(functional.layer_norm(net.second(x), [8], eps=0.1).relu()),
    "scaled output": lambda net, x: 3 * net.out(net.second(x)),
    "branching": lambda net, x: net.out(net.second(x if x.isfinite().all() else -x)),
    "residual": residual,
    "masked": masked,
    "dueling": dueling,
}


def mlp(width=8):
    torch.manual_seed(0)
    layers = nn.Linear(4, width), nn.ReLU(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2)
    return nn.Sequential(*layers)


def step(network, optimizer):
    rows = np.random.default_rng(len(optimizer.state)).integers(60, size=16)
    optimizer.zero_grad()
    observations = tensors(ROWS.observations[rows]).to(next(network.parameters()).dtype)
    (network(observations) - torch.randn(16, 2)).square().mean().backward()
    optimizer.step()


def reference_for(network, target, optimizer, blocks, double=False):
    def targets():
        following = tensors(ROWS.next_observations)
        values = in_float64(target)(following)
        choice = (in_float64(network)(following) if double else values).argmax(1)
        return tensors(ROWS.rewards) + 0.9 * values[range(60), choice] * ~tensors(ROWS.terminated)

    def values(copied):
        return copied(tensors(ROWS.observations)).gather(1, tensors(ROWS.actions)[:, None])

    return Reference(optimizer, network, values, targets, blocks)


def check(network, expected, blocks="head", double=False, own_target=True):
    target = copy.deepcopy(network) if own_target else network
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    reference = reference_for(network, target, optimizer, expected, double)
    learner = QLearner(network, target if own_target else None, gamma=0.9, double=double)
    monitor = InterferenceMonitor.paper(learner, eval_set=ROWS, blocks=blocks).attach(optimizer)
    for _ in range(12):
        step(network, optimizer)
    reference.check(monitor.history)


@pytest.mark.parametrize("forward", FORWARDS)
def test_network_shapes(forward):
    torch.manual_seed(0)
    heads = ["value", "out"] if forward == "dueling" else ["out"]
    check(Network(FORWARDS[forward]), {"trunk": ["first", "second"], "head": heads})
    layers = {name: [name] for name in ("first", "second", *heads)}
    check(Network(FORWARDS[forward]), layers, "layers")


@pytest.mark.parametrize("options", [{"double": True}, {"own_target": False}], ids=str)
def test_other_targets(options):
    check(mlp(), {"trunk": ["0", "2"], "head": ["4"]}, **options)


class ExpectedSarsa(Learner):
    """A user's own, as the docs describe it, with noise in its target."""

    gamma, workload, description = 0.9, Workload(rows=64), "expected Sarsa"

    def __init__(self, network, target, noise):
        self.network, self.target, self._noise = network, target, noise

    def forward(self, network, batch):
        return network(batch.observations).gather(1, batch.actions[:, None])

    def next_values(self, target, batch):
        values = target(batch.next_observations).mean(dim=1)
        return values + self._noise(values)


@pytest.mark.parametrize(
    "noise", [torch.randn_like, functional.dropout, lambda like: Beta(like.exp(), 2.0).sample()]
)
def test_a_users_own_learner(noise):
    network, target = mlp(), mlp()
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)

    def targets():
        following = in_float64(target)(tensors(ROWS.next_observations)).mean(dim=1)
        return tensors(ROWS.rewards) + 0.9 * following * ~tensors(ROWS.terminated)

    def values(copied):
        return copied(tensors(ROWS.observations)).gather(1, tensors(ROWS.actions)[:, None])

    reference = Reference(optimizer, network, values, targets, {"trunk": "02", "head": "4"})
    state = torch.get_rng_state()
    quiet, noisy = (
        InterferenceMonitor.paper(ExpectedSarsa(network, target, draw), eval_set=ROWS)
        for draw in (torch.zeros_like, noise)
    )
    assert torch.get_rng_state().equal(state)
    for monitor in (quiet, noisy):
        monitor.attach(optimizer)
    for _ in range(12):
        step(network, optimizer)
    state = torch.get_rng_state()
    reference.check(quiet.history)
    assert (noisy.history.updates["accuracy_change"] != reference.total).all()
    assert torch.get_rng_state().equal(state)
    assert quiet.summary().info.td_error == "expected Sarsa"


def test_a_target_that_would_shift_trainings_random_numbers_is_refused():
    learner = ExpectedSarsa(mlp(), mlp(), lambda _: np.random.rand())
    with pytest.raises(ValueError, match="torch's own samplers"):
        InterferenceMonitor(learner, eval_set=ROWS)


def test_a_linear_network_has_only_a_head():
    check(nn.Sequential(nn.Linear(4, 2)), {"head": ["0"]})


def test_a_switch_that_changes_the_forward_pass_is_followed():
    torch.manual_seed(0)
    network = Network(lambda net, x: net.out(net.second(x.tanh() if net.squashes else x)))
    network.squashes = False
    target, optimizer = mlp(), torch.optim.Adam(network.parameters(), 1e-2)
    learner = QLearner(network, target, gamma=0.9)
    monitor = InterferenceMonitor.paper(learner, eval_set=ROWS).attach(optimizer)
    network.squashes = True
    blocks = {"trunk": ["first", "second"], "head": ["out"]}
    reference = reference_for(network, target, optimizer, blocks)
    for _ in range(12):
        step(network, optimizer)
    reference.check(monitor.history)


def test_float64_weights():
    check(mlp().double(), {"trunk": ["0", "2"], "head": ["4"]})


def test_reparametrised_layers():
    network = mlp()
    nn.utils.parametrizations.weight_norm(network[4])
    nn.utils.spectral_norm(network[2])
    network.eval()
    network[2].weight = network[2].weight.detach()
    check(network, {name: [name] for name in "024"}, "layers")


def test_large_weights_take_torchs_copy(monkeypatch):
    monkeypatch.setattr(snapshots, "_SMALL_BYTES", 0)
    check(mlp(), {"trunk": ["0", "2"], "head": ["4"]})


def test_an_update_asks_nothing_of_the_host(monkeypatch):
    """What keeps a GPU from waiting: around a step, no tensor's value reaches Python."""

    class HostReads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return func(*args, **(kwargs or {}))

    monkeypatch.setattr(snapshots, "_SMALL_BYTES", 0)
    monitor, calls = InterferenceMonitor.paper(QLearner(mlp(), mlp()), eval_set=ROWS), []
    reads = {"item", "tolist", "numpy", "cpu", "equal", "__bool__", "__float__", "__array__"}
    with monitor.update():  # The set is measured before the first.
        pass
    with HostReads():
        for _ in range(99):
            with monitor.update():
                pass
        assert reads.isdisjoint(calls)
        assert monitor.summary().measured == 100
        assert not reads.isdisjoint(calls)


@pytest.mark.parametrize("norm", [nn.Identity(), nn.LayerNorm(64, elementwise_affine=False)])
def test_one_forward_pass_an_update(norm):
    network = mlp(64)
    network.insert(3, norm)
    optimizer = torch.optim.Adam(network.parameters())
    learner = QLearner(network, mlp(64))
    monitor = InterferenceMonitor.paper(learner, eval_set=ROWS, companions=False).attach(optimizer)
    for _ in range(100):
        step(network, optimizer)
    calls = []
    with FlopCounterMode(display=False) as one_pass:
        network(tensors(ROWS.observations))
    counting = nn.modules.module.register_module_forward_pre_hook(lambda *_: calls.append(1))
    with counting, FlopCounterMode(display=False) as measuring:
        assert len(monitor.history.updates["update"]) == 100
    assert 100 < measuring.get_total_flops() / one_pass.get_total_flops() < 110
    assert len(calls) < 20  # All updates go through each layer together.


def test_a_whole_loop(tmp_path):
    network, target = mlp(), mlp()
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    monitor = InterferenceMonitor.paper(QLearner(network, target), log_dir=tmp_path, window=20)
    reused = np.zeros(4, dtype=np.float32)
    for row in range(60):
        reused[:] = ROWS.observations[row]
        following = torch.tensor(ROWS.next_observations[row])
        monitor.observe(reused, int(ROWS.actions[row]), row / 2 or 0, following, row == 7)
        with monitor.update():
            step(network, optimizer)
            step(network, optimizer)
            assert len(monitor.history.updates["update"]) == row
        if row == 24:
            target.load_state_dict(network.state_dict())
            monitor.end_iteration()
            monitor.end_iteration()
    monitor.close()
    np.testing.assert_array_equal(monitor.transitions.observations, ROWS.observations)
    np.testing.assert_array_equal(monitor.transitions.rewards, np.arange(60) / 2)
    assert list(read_record(tmp_path).iterations["measured"]) == [25, 35]
    assert list(curve(tmp_path, "interference/tail")) == [20, 40, 60]


def test_a_monitor_that_is_dropped_or_closed_has_written_everything(tmp_path):
    network = mlp()
    optimizer = torch.optim.Adam(network.parameters())
    for name in ("dropped", "closed"):
        monitor = InterferenceMonitor.paper(QLearner(network), log_dir=tmp_path / name)
        for row in range(30):
            monitor.observe(*ROWS[row : row + 1].columns().values())
            with monitor.update():
                step(network, optimizer)
        if name == "closed":
            monitor.close()
            for _ in range(40):
                monitor.observe(*ROWS.columns().values())
        del monitor
        record = read_record(tmp_path / name)
        assert (len(record.updates["update"]), list(record.windows["timestep"])) == (30, [30])


def test_reading_the_history_inside_an_update_changes_no_number():
    results = []
    for reads in (False, True):
        network = mlp()
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        monitor = InterferenceMonitor.paper(QLearner(network, mlp()), eval_set=ROWS)
        for count in range(9):
            with monitor.update():
                step(network, optimizer)
                if reads and count % 3 == 2:
                    monitor.summary()
        results.append(monitor.history.updates["accuracy_change"])
    np.testing.assert_allclose(*results, rtol=1e-4)


def test_updates_with_no_transitions_are_not_measured():
    network = mlp()
    optimizer = torch.optim.Adam(network.parameters())
    monitor = InterferenceMonitor(QLearner(network)).attach(optimizer)
    step(network, optimizer)
    monitor.close()
    assert hook_count(optimizer) == 0
    assert "Call `observe`" in str(monitor.summary())
    with pytest.raises(RuntimeError, match="closed"), monitor.update():
        pass


def test_the_core_loads_no_rl_library_and_no_plotting():
    code = "import sys; from interference_monitor import *; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "interference_monitor.monitor" in loaded
    assert not any(name in loaded for name in ("gymnasium", "stable_baselines3", "matplotlib"))


def test_observe_takes_what_loops_give_and_refuses_the_rest():
    monitor = InterferenceMonitor(QLearner(mlp()))
    monitor.observe([0, 0, 0, 0], 0, 1, None, True)
    monitor.observe([0.5] * 4, 1, 0.25, [0.75] * 4, False)
    for following in (None, [1.0] * 3):
        with pytest.raises(ValueError, match="next_observations"):
            monitor.observe([0.5] * 4, 1, 0.25, following, False)
    with pytest.raises(ValueError, match="the first had"):
        monitor.observe([0.5] * 3, 1, 0.25, [0.5] * 3, False)
    assert monitor.transitions.next_observations.tolist() == [[0] * 4, [0.75] * 4]
