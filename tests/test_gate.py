"""The cosine gate against its formula, alone and inside real models."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sb3_contrib import QRDQN, TRPO, CrossQ, MaskablePPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from environments import Noise
from interference_monitor.learning import CosineGate
from interference_sb3 import (
    API,
    AuxiliaryLossCallback,
    DistillationLoss,
    ImitationLoss,
    InterferenceCallback,
)
from runs import (
    Every,
    NoisyExtractor,
    changed,
    curve,
    hook_count,
    random_transitions,
    small,
    weights,
)

MODES = ["unweighted", "weighted", "always"]
MODELS = [
    *((algorithm, None) for algorithm in (DQN, QRDQN, PPO, A2C, MaskablePPO, SAC, TD3, API)),
    *((API, policy) for policy in ("ORLPolicy", "OMLPolicy", "OnlineAwarePolicy")),
]


def model_of(algorithm, policy=None, **options):
    env = Noise(continuous=algorithm in (SAC, TD3))
    return small(algorithm, env, policy=policy, **options)


def actions_of(model, rows):
    return model.policy.predict(rows, deterministic=True)[0]


@pytest.mark.parametrize(("mode", "end"), [("unweighted", 10), ("weighted", 10), ("always", 5)])
def test_the_toy_problem_converges_only_when_gated(mode, end):
    theta = torch.tensor(-20.0, requires_grad=True)
    gate, optimizer = CosineGate([theta], mode), torch.optim.SGD([theta], 0.01)
    for _ in range(600):
        optimizer.zero_grad()
        gate.backward((theta - 10) ** 2, theta**2)
        optimizer.step()
    assert theta.item() == pytest.approx(end, abs=0.01)


@given(st.sampled_from(MODES), st.integers(0, 1_000))
def test_supervised_gradients_follow_the_formula(mode, seed):
    torch.manual_seed(seed)
    width = (4, 4_000)[seed % 3 == 0]
    trunk, heads = nn.Linear(3, width), [nn.Linear(width, 1), nn.Linear(width, 1)]
    features = trunk(torch.randn(6, 3)).tanh()
    losses = [(head(features) - torch.randn(6, 1)).square().mean() for head in heads]
    shared, own = [], []
    for loss, head in zip(losses, heads, strict=True):
        parts = torch.autograd.grad(loss, [*trunk.parameters(), head.weight], retain_graph=True)
        shared.append(torch.cat([parts[0].flatten(), parts[1]]))
        own.append(parts[2])
    cosine = torch.cosine_similarity(*shared, dim=0).item()
    factor = {"unweighted": cosine >= 0, "weighted": max(cosine, 0), "always": 1}[mode]

    gate = CosineGate(nn.ModuleList([trunk, *heads[: 1 + seed % 2]]).parameters(), mode)
    gate.backward(*losses)
    assert gate.cosine == pytest.approx(cosine, abs=1e-5)
    result = torch.cat([trunk.weight.grad.flatten(), trunk.bias.grad])
    torch.testing.assert_close(result, shared[0] + factor * shared[1])
    torch.testing.assert_close([head.weight.grad for head in heads], own)


def gated(gate, main, auxiliary):
    (theta,) = gate.shared
    theta.grad = None
    gate.backward(theta @ torch.tensor(main), theta @ torch.tensor(auxiliary))
    return theta.grad.tolist()


def test_edge_cases_of_the_cosine():
    gate = CosineGate([torch.ones(2, requires_grad=True)])
    assert (gated(gate, [1.0, 0], [0, 2.0]), gate.cosine) == ([1, 2], 0)
    assert (gated(gate, [0.0, 0], [0, 2.0]), gate.cosine) == ([0, 0], None)
    assert (gated(gate, [1.0, 0], [np.nan, 2.0]), gate.cosine) == ([1, 0], None)
    gate.max_norm, gate.weight = 1.0, 3.0
    assert gated(gate, [1.0, 0], [0, 2.0]) == [1, 3]


def test_smoothing_and_the_threshold():
    gate = CosineGate([torch.ones(1, requires_grad=True)], "weighted", threshold=0.1, smoothing=0.5)
    factors = []
    for direction in (1.0, -1.0, 1.0, 1.0):
        gated(gate, [1.0], [direction])
        factors.append(gate.factor)
    assert factors == pytest.approx([1, 0, 0.75 / 1.75, 1.375 / 1.875])


@pytest.mark.parametrize(("algorithm", "policy"), MODELS)
def test_a_closed_gate_changes_nothing_and_an_open_one_teaches(algorithm, policy):
    rows = random_transitions(Noise(), 50).observations
    is_continuous = algorithm in (SAC, TD3)
    wanted = np.full((50, 2), 5.0) if is_continuous else np.full(50, 2)
    options = {"learning_rate": 1e-2}
    if policy == "OnlineAwarePolicy":  # Its plain SGD would diverge at the weight below.
        options["max_grad_norm"] = 0.1
    bare, closed = (model_of(algorithm, policy, **options).learn(0) for _ in "ab")
    bare.set_random_seed(0)
    bare.learn(64)
    closed.set_random_seed(0)
    shut = AuxiliaryLossCallback(ImitationLoss((rows, wanted)), threshold=1)
    assert not changed(weights(bare.policy), closed.learn(64, shut).policy)
    assert not shut.history["open_share"].any()

    always = AuxiliaryLossCallback(ImitationLoss((rows, wanted)), gate="always", weight=100)
    taught = model_of(algorithm, policy, **options).learn(400 if algorithm is A2C else 128, always)
    assert np.abs(actions_of(taught, rows) - wanted).mean() < (1 if is_continuous else 0.2)


def test_a_step_of_dqn_is_the_main_gradient_plus_the_weighted_auxiliary_one():
    options = {"optimizer_class": torch.optim.SGD}
    bare, helped = (small(policy_kwargs=options, max_grad_norm=1e9) for _ in "ab")
    start = copy.deepcopy(bare.q_net)
    rows = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
    start(rows).square().mean().backward()
    callback = AuxiliaryLossCallback(
        lambda batch: batch.model.q_net(rows).square().mean(), gate="always", weight=3
    )
    for model, hook in ((bare, None), (helped, callback)):
        model.set_random_seed(0)
        assert model.learn(22, hook)._n_updates == 1
    networks = (network.parameters() for network in (start, bare.q_net, helped.q_net))
    main, extra = [], []
    for first, plain, both in zip(*networks, strict=True):
        torch.testing.assert_close(both, plain - 1e-3 * 3 * first.grad, atol=1e-6, rtol=0)
        main.append((first - plain).flatten())
        extra.append(first.grad.flatten())
    cosine = torch.cosine_similarity(torch.cat(main), torch.cat(extra), dim=0).item()
    assert callback.history["cosine"] == pytest.approx([cosine], abs=1e-3)


class PredictObservation(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 3)

    def forward(self, batch):
        return (self.head(batch.features) - batch.observations).square().mean()


@pytest.mark.parametrize("algorithm", [DQN, PPO, SAC, API])
def test_an_own_head_learns_behind_a_closed_gate_and_curves_are_written(algorithm, tmp_path):
    loss, model = PredictObservation(), model_of(algorithm, tensorboard_log=str(tmp_path))
    before, callback = weights(loss), AuxiliaryLossCallback(loss, threshold=1, window=32)
    model.learn(96, [callback, InterferenceCallback()], tb_log_name="run")
    assert changed(before, loss) == ["head.weight", "head.bias"]
    for column in ("cosine", "open_share", "loss"):
        points = curve(tmp_path / "run_1", f"auxiliary/{column}")
        assert list(points) == [32, 64, 96]
        assert list(points.values()) == pytest.approx(callback.history[column])
    model.save(tmp_path / "model")
    assert not changed(
        weights(model.policy), algorithm.load(tmp_path / "model", device="cpu").policy
    )


@pytest.mark.parametrize(("teacher", "student"), [(DQN, PPO), (PPO, DQN), (TD3, PPO), (PPO, SAC)])
def test_a_student_comes_to_act_as_its_teacher(teacher, student, tmp_path):
    is_continuous = bool({teacher, student} & {SAC, TD3})
    teacher = small(teacher, Noise(continuous=is_continuous), seed=3)
    for parameter in teacher.policy.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    teacher.save(tmp_path / "teacher")
    student = small(student, Noise(continuous=is_continuous), learning_rate=1e-2)
    rows = random_transitions(Noise(), 100).observations

    def disagreement():
        gap = np.abs(actions_of(student, rows) - actions_of(teacher, rows))
        return (gap if is_continuous else gap > 0).mean()

    # This teacher is undecided, and Q-values at this rate jitter more than its small gaps.
    temperature = 0.03 if isinstance(student, DQN) else None
    before, loss = disagreement(), DistillationLoss(tmp_path / "teacher.zip", temperature)
    student.learn(192, AuxiliaryLossCallback(loss, gate="always", weight=100))
    assert disagreement() < before / 2


def test_a_teacher_sees_observations_on_its_own_scale(tmp_path):
    teacher = small(PPO, VecNormalize(make_vec_env(Noise))).learn(32)
    student = small(PPO, VecNormalize(make_vec_env(Noise), clip_obs=100), seed=1)
    loss, gaps = DistillationLoss(teacher), []

    def compared(batch):
        raw = student.env.unnormalize_obs(batch.observations.numpy())
        theirs = teacher.policy.get_distribution(torch.tensor(teacher.env.normalize_obs(raw)))
        ours = student.policy.get_distribution(batch.observations)
        plain = torch.distributions.kl_divergence(theirs.distribution, ours.distribution).mean()
        gaps.append((loss(batch) - plain).item())
        return plain

    student.learn(16, AuxiliaryLossCallback(compared))
    assert np.abs(gaps).max() < 1e-6
    teacher.save(tmp_path / "teacher")
    with pytest.raises(ValueError, match=r"VecNormalize\.load"):
        DistillationLoss(tmp_path / "teacher")


@pytest.mark.parametrize("algorithm", [DQN, API])
def test_the_loss_ends_with_its_learn_call_even_after_an_error(algorithm):
    calls, model = [], model_of(algorithm)
    callback = AuxiliaryLossCallback(lambda batch: calls.append(1) or batch.outputs.sum())
    with pytest.raises(ZeroDivisionError):
        model.learn(60, [callback, Every(40, lambda _: 1 / 0)])
    count = len(calls)
    model.learn(40)
    assert len(calls) == count > 0
    model.learn(40, callback)
    assert len(calls) > count
    assert hook_count(model.policy.optimizer) == 0


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="must be one of"):
        AuxiliaryLossCallback(print, gate="open")
    with pytest.raises(ValueError, match="TRPO"):
        small(TRPO).learn(16, AuxiliaryLossCallback(print))
    with pytest.raises(ValueError, match="tensor with gradients"):
        small().learn(30, AuxiliaryLossCallback(lambda batch: batch.outputs.sum().item()))
    with pytest.raises(ValueError, match="teacher's observation_space"):
        small().learn(30, AuxiliaryLossCallback(DistillationLoss(small(env="Acrobot-v1"))))


class WithDecoder(NoisyExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.decoder = nn.Linear(12, 3)


@pytest.mark.parametrize(("algorithm", "policy"), [(PPO, None), (API, "ORLPolicy")])
def test_behind_a_closed_gate_only_a_head_inside_the_model_moves(algorithm, policy):
    rows = 5 + torch.randn(8, 3)

    def loss(batch):
        extractor = getattr(batch.model, "q_net", batch.model.policy).features_extractor
        extractor.layers[-1].eval()  # Dropout would draw random numbers.
        features = extractor(rows)
        extractor.layers[-1].train()
        return (extractor.decoder(features) - rows).square().mean()

    options = {"policy_kwargs": {"features_extractor_class": WithDecoder}}
    bare = model_of(algorithm, policy, **options).learn(48)
    gated = model_of(algorithm, policy, **options).learn(
        48, AuxiliaryLossCallback(loss, threshold=1)
    )
    assert {name.split(".")[-2] for name in changed(weights(bare.policy), gated.policy)} == {
        "decoder"
    }


def test_a_closed_gate_keeps_the_loss_out_of_batch_renorms_statistics():
    rows = np.full((8, 3), 4.0), np.zeros((8, 2))
    bare = small(CrossQ, Noise(continuous=True)).learn(48)
    shut = AuxiliaryLossCallback(ImitationLoss(rows), threshold=1)
    gated = small(CrossQ, Noise(continuous=True)).learn(48, shut)
    assert len(shut.history["loss"])
    assert not changed(weights(bare.policy), gated.policy)


def test_a_finished_callback_frees_its_model_at_once():
    model, callback = small(), AuxiliaryLossCallback(lambda batch: batch.outputs.sum())
    gc.disable()
    try:
        alive = weakref.ref(model.learn(30, callback))
        del model
        assert alive() is None
    finally:
        gc.enable()


def test_a_head_that_nothing_trains_is_warned_of():
    head = nn.Linear(16, 1)
    with pytest.warns(UserWarning, match="does not train"):
        small().learn(30, AuxiliaryLossCallback(lambda batch: head(batch.features).sum()))


def test_each_of_two_losses_is_judged_by_the_main_gradient_alone():
    rows = torch.randn(8, 4)

    def loss(batch):
        return 1e3 * batch.model.q_net(rows).sum()

    first, second = (AuxiliaryLossCallback(loss, gate="always", name=name) for name in "ab")
    small().learn(60, [first, second])
    assert first.history["cosine"] == second.history["cosine"]
    with pytest.raises(ValueError, match="Give each a `name`"):
        small().learn(60, [AuxiliaryLossCallback(loss) for _ in "ab"])


def test_a_file_that_may_lack_its_normaliser_cannot_teach_a_normalised_student(tmp_path):
    small(DQN, VecNormalize(make_vec_env(Noise))).learn(30).save(tmp_path / "teacher")
    callback = AuxiliaryLossCallback(DistillationLoss(tmp_path / "teacher"))
    with pytest.raises(ValueError, match="Load it with its environment"):
        small(PPO, VecNormalize(make_vec_env(Noise))).learn(16, callback)
