"""What must also hold on a CUDA device. Skipped without one."""

import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC

from environments import Noise
from interference_sb3 import (
    API,
    AuxiliaryLossCallback,
    DistillationLoss,
    ForgettingCallback,
    ImitationLoss,
    InterferenceCallback,
    copy_layers,
    grad_cam,
    pretrain,
)
from reference import dqn_reference
from runs import (
    ALGORITHMS,
    CRITICS,
    NoisyExtractor,
    changed,
    fingerprint,
    random_transitions,
    small,
    weights,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
POLICIES = ["MlpPolicy", "ORLPolicy", "SRNNPolicy", "OMLPolicy", "OnlineAwarePolicy"]
NOISY = {"features_extractor_class": NoisyExtractor}


@pytest.fixture(autouse=True)
def _repeatable_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.mark.parametrize(
    ("algorithm", "kind", "options"),
    [
        *((algorithm, "vector", {"policy_kwargs": NOISY}) for algorithm in ALGORITHMS),
        *((algorithm, kind, {}) for algorithm in (DQN, PPO, SAC) for kind in ("image", "dict")),
        *((API, "vector", {"policy": policy}) for policy in POLICIES),
    ],
)
def test_monitoring_changes_nothing(algorithm, kind, options):
    def env():
        return Noise(kind, continuous=algorithm in CRITICS)

    monitor, states = InterferenceCallback(measure_every=1, probe_size=16, window=16), []
    for callbacks in ([], [monitor, ForgettingCallback(env(), eval_freq=32, n_eval_episodes=1)]):
        model = small(algorithm, env(), device="cuda", **options).learn(64, callbacks)
        states.append((fingerprint(model), torch.cuda.get_rng_state().tolist()))
    assert states[0] == states[1]
    assert np.isfinite(monitor.history.updates["accuracy_change"]).all()


@pytest.mark.parametrize("algorithm", [DQN, PPO, SAC, RecurrentPPO])
def test_a_share_of_updates_follows_the_steps_and_changes_nothing(algorithm):
    monitor, states = InterferenceCallback(measure_every=4, probe_size=16), []
    options = {"policy": "MlpLstmPolicy"} if algorithm is RecurrentPPO else {}
    for callbacks in ([], [monitor]):
        model = small(algorithm, Noise(continuous=algorithm is SAC), device="cuda", **options)
        states.append(fingerprint(model.learn(240, callbacks)))
    assert states[0] == states[1]
    updates = monitor.history.updates
    assert np.isfinite(updates["accuracy_change"]).all()
    assert len(set(updates["one_in"][4:])) > 1


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("kind", ["vector", "image"])
@pytest.mark.parametrize("layers", ["head", "layers"])
def test_values_agree_with_the_reference(kind, layers, precision):
    env = Noise(kind)
    rows = random_transitions(Noise(kind), 64)
    seen = rows.map(lambda column: column.transpose(0, 3, 1, 2) if column.ndim == 4 else column)
    model = small(DQN, env, device="cuda", learning_rate=1e-4)
    names = [n.removesuffix("weight") for n, _ in model.q_net.named_parameters() if "weight" in n]
    blocks = {"trunk": names[:-1], "head": names[-1:]}
    blocks = blocks if layers == "head" else {name[:-1]: [name] for name in names}
    reference = dqn_reference(model, lambda: seen, blocks)
    monitor = InterferenceCallback(eval_set=rows, measure_every=1, blocks=layers)
    torch.set_float32_matmul_precision(precision)
    try:
        model.learn(80, monitor)
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.backends.cudnn.allow_tf32
    reference.check(monitor.history)


@pytest.mark.parametrize("policy", POLICIES)
def test_our_algorithms_make_the_cpus_updates(policy):
    models = [small(API, policy=policy, device=device) for device in ("cpu", "cuda")]
    models[1].policy.load_state_dict(models[0].policy.state_dict())
    for model in models:
        model.set_random_seed(0)
        model.learn(60)
    torch.testing.assert_close(
        *(weights(model.q_net.cpu()) for model in models), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("algorithm", [DQN, API, PPO])
def test_the_transfer_chain(algorithm, tmp_path):
    source, rows = small(PPO, Noise("image"), seed=1), random_transitions(Noise("image"), 40)
    source.save(tmp_path / "source")
    model = small(algorithm, Noise("image"), {"activation_fn": torch.nn.Tanh}, device="cuda")
    assert len(copy_layers(tmp_path / "source", model, 4).copied) == 4
    before = weights(model.policy)
    pretrain(model, rows, unlabelled=rows, epochs=1, progress=False)
    assert changed(before, model.policy)
    gates = [
        AuxiliaryLossCallback(loss, gate="unweighted", name=name)
        for name, loss in (("a", ImitationLoss(rows)), ("b", DistillationLoss(source)))
    ]
    model.learn(16, AuxiliaryLossCallback(ImitationLoss(rows)))
    model.learn(48, gates).save(tmp_path / "model")
    assert all(np.isfinite(gate.history["cosine"]).all() for gate in gates)
    on_cpu = algorithm.load(tmp_path / "model", device="cpu")
    maps = [grad_cam(m, rows.observations, action=0, normalise=False) for m in (model, on_cpu)]
    np.testing.assert_allclose(*maps, atol=0.05 * maps[1].max())


def test_continuous_distillation():
    teacher, student = (small(cls, Noise(continuous=True), device="cuda") for cls in (SAC, PPO))
    gate = AuxiliaryLossCallback(DistillationLoss(teacher), gate="always")
    student.learn(32, gate)
    assert gate.history["loss"] > 0
