"""The copy is private, sees only real observations, and leaves the process as it was."""

import random
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecNormalize
from torch.nn import functional

from environments import Noise
from interference_monitor.evaluation.evaluator import Evaluator
from interference_sb3 import InterferenceCallback
from runs import (
    DenseExtractor,
    Every,
    NoisyExtractor,
    assert_same_tables,
    changed,
    fingerprint,
    small,
    weights,
)

LIVE = []


class ThroughLambda(NoisyExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.encode = lambda seen: functional.dropout(self.layers(seen), 0.2, self.training)

    def forward(self, observations):
        return self.encode(observations)


class ThroughGlobal(NoisyExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.number = len(LIVE)
        LIVE.append(self.layers)

    def forward(self, observations):
        return LIVE[self.number](observations)


class ThroughMethod(NoisyExtractor):
    def forward(self, observations):
        return functional.dropout(self.layers(observations), 0.2, self.training)


@pytest.mark.parametrize("algorithm", [DQN, PPO, SAC])
def test_a_closure_is_measured_like_a_method(algorithm):
    def run(extractor, callbacks):
        env = Noise(continuous=algorithm is SAC)
        model = small(algorithm, env, {"features_extractor_class": extractor})
        return fingerprint(model.learn(48, callback=callbacks))

    closure, method = InterferenceCallback(), InterferenceCallback()
    assert run(ThroughLambda, [closure]) == run(ThroughLambda, []) == run(ThroughMethod, [method])
    assert closure.history.updates["accuracy_change/trunk"].any()
    assert_same_tables(closure.history.updates, method.history.updates)


@pytest.mark.parametrize("noise", [torch.randn_like, functional.dropout])
def test_noise_that_begins_in_the_middle_of_a_run_changes_nothing_and_gives_no_number(noise):
    class Annealed(DenseExtractor):
        def __init__(self, space):
            super().__init__(space)
            self.size = 0.0

        def forward(self, observations):
            features = super().forward(observations)
            return features + self.size * noise(features) if self.size else features

    def run(callbacks):
        begin = Every(61, lambda model: setattr(model.q_net.features_extractor, "size", 0.1))
        model = small(policy_kwargs={"features_extractor_class": Annealed})
        return fingerprint(model.learn(120, callback=[begin, *callbacks]))

    callback = InterferenceCallback()
    with pytest.warns(RuntimeWarning, match="draws random numbers"):
        assert run([callback]) == run([])
    assert 0 < callback.history.updates["timestep"].max() < 61


@pytest.mark.parametrize("algorithm", [DQN, PPO, SAC])
def test_a_copy_that_reaches_live_layers_is_refused_before_it_touches_them(algorithm):
    env = Noise(continuous=algorithm is SAC)
    model = small(algorithm, env, {"features_extractor_class": ThroughGlobal})
    before = weights(model.policy)
    with pytest.raises(ValueError, match="reaches the live layers"):
        model.learn(32, callback=InterferenceCallback())
    assert (model.num_timesteps, changed(before, model.policy)) == (0, [])


def wrap_extractor(model, compile):
    model.policy.vf_features_extractor = model.policy.pi_features_extractor = (
        model.policy.features_extractor
    ) = compile(model.policy.features_extractor)


def wrap_policy(model, compile):
    model.policy = compile(model.policy)
    model.policy.mlp_extractor.value_net = compile(model.policy.mlp_extractor.value_net)


def compile_in_place(model, compile):
    model.policy.features_extractor.compile(backend=compile.backend)


def compile_a_method(model, compile):
    extractor = model.policy.features_extractor
    extractor.forward = compile(extractor.forward)


def compile_the_class(model, compile):
    class Compiled(DenseExtractor):
        @compile
        def forward(self, observations):
            return self.layers(observations)

    model.policy.features_extractor.__class__ = Compiled


@pytest.mark.parametrize(
    "apply", [wrap_extractor, wrap_policy, compile_in_place, compile_a_method, compile_the_class]
)
def test_compiled_networks_are_measured_and_compile_as_often_as_without_us(apply):
    def run(apply, callbacks):
        graphs = []

        def backend(graph, _):
            graphs.append(graph)
            return graph.forward

        def compile(target):
            return torch.compile(target, backend=backend)

        compile.backend = backend
        torch.compiler.reset()
        model = small(PPO, policy_kwargs={"features_extractor_class": DenseExtractor}, n_epochs=2)
        apply(model, compile)
        return fingerprint(model.learn(48, callback=callbacks)), len(graphs)

    plain, compiled = (InterferenceCallback(blocks="layers") for _ in range(2))
    run(lambda *_: None, [plain])
    expected = run(apply, [])
    assert run(apply, [compiled]) == expected
    assert expected[1] > 0
    assert compiled.history.info.blocks == plain.history.info.blocks
    for name in ("tail", "policy_churn", "block/value_net"):
        np.testing.assert_allclose(
            compiled.history.windows[name], plain.history.windows[name], rtol=1e-3, atol=1e-9
        )


@pytest.mark.parametrize("algorithm", [DQN, PPO, SAC])
def test_the_network_sees_only_observations_that_happened(algorithm):
    class Strict(DenseExtractor):
        def forward(self, observations):
            assert (observations != 0).all()
            assert (observations.abs() < 100).all()  # They have been normalised.
            return super().forward(observations)

    def far_from_zero():
        env = Noise(continuous=algorithm is SAC)
        return gymnasium.wrappers.TransformObservation(env, lambda seen: seen + 1_000, None)

    env, callback = VecNormalize(make_vec_env(far_from_zero, 2)), InterferenceCallback()
    small(algorithm, env, {"features_extractor_class": Strict}).learn(32, callback=callback)
    assert callback.summary().measured


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(DQN, {}), (PPO, {}), (TD3, {}), (SAC, {}), (SAC, {"use_sde": True})],
)
def test_what_another_thread_draws_meanwhile_is_not_taken_back(algorithm, settings, monkeypatch):
    def draw():
        return torch.rand((), generator=torch.default_generator), np.random.rand(), random.random()

    def interrupted(*args):
        draws.append(draw())
        return evaluate(*args)

    env, callback = Noise(continuous=algorithm is not DQN), InterferenceCallback.paper(window=99)
    model, draws, evaluate = small(algorithm, env, **settings), [], Evaluator._evaluate
    with pytest.raises(KeyboardInterrupt):
        model.learn(64, callback=[callback, Every(49, interrupt)])
    monkeypatch.setattr(Evaluator, "_evaluate", interrupted)
    set_random_seed(5)
    callback.close()
    draws.append(draw())
    set_random_seed(5)
    assert draws == [draw(), draw()]


def interrupt(_):
    raise KeyboardInterrupt


SWITCHES = """
import torch
from torch import backends
from interference_monitor.evaluation.isolation import _enter_full_precision
from contextlib import ExitStack

kinds = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv
def seen():
    return [kind.fp32_precision for kind in kinds]

def answers_to_the_parent():
    before, answers = backends.fp32_precision, [seen()]
    for backends.fp32_precision in ("ieee", "tf32", before):
        answers.append(seen())
    return answers

for backends.fp32_precision in ("none", "tf32"):
    for device, used in (("cpu", slice(2, 4)), ("cuda", slice(2))):
        before = answers_to_the_parent()
        with ExitStack() as stack:
            _enter_full_precision(stack, torch.device(device))
            assert set(seen()[used]) <= {"ieee", "none"}
        assert answers_to_the_parent() == before
"""


def test_no_switch_of_precision_is_left_pinned():
    """In a new process, because a switch that was once set cannot be unset."""
    subprocess.run([sys.executable, "-c", SWITCHES], check=True)
