"""With and without the callback, a seed gives the same run, bit for bit."""

from functools import partial

import numpy as np
import pytest
from sb3_contrib import TQC, TRPO, CrossQ, MaskablePPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from environments import Noise
from interference_sb3 import InterferenceCallback
from runs import ALGORITHMS, CRITICS, OFF_POLICY, ON_POLICY, NoisyExtractor, fingerprint, small

WRAPPERS = {
    "three envs": lambda make: make_vec_env(make, 3),
    "VecNormalize": lambda make: VecNormalize(make_vec_env(make, 2)),
    "VecFrameStack": lambda make: VecFrameStack(make_vec_env(make, 2), 3),
    "SubprocVecEnv": lambda make: SubprocVecEnv([make] * 2, start_method="fork"),
}


def assert_harmless(make_model, steps=64):
    callback, states = InterferenceCallback(measure_every=1, probe_size=16), []
    for callbacks in ([], [callback]):
        model = make_model().learn(steps, callback=callbacks)
        states.append(fingerprint(model))
        model.env.close()
    assert states[0] == states[1]
    changes = callback.history.updates["accuracy_change"]
    assert np.isfinite(changes).all()
    assert changes.any()
    return callback


def noise(algorithm, observations="vector"):
    return partial(Noise, observations, continuous=algorithm in CRITICS)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_wrappers(algorithm, wrapper):
    assert_harmless(lambda: small(algorithm, WRAPPERS[wrapper](noise(algorithm))))


@pytest.mark.parametrize("observations", ["image", "dict", "discrete"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_observations(algorithm, observations):
    if algorithm is CrossQ and observations != "discrete":
        pytest.skip("CrossQ has only an MlpPolicy")
    assert_harmless(lambda: small(algorithm, noise(algorithm, observations)()), steps=32)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_batch_norm_and_dropout(algorithm, shared):
    policy = {"features_extractor_class": NoisyExtractor}
    if algorithm in CRITICS + ON_POLICY:
        policy["share_features_extractor"] = shared
    assert_harmless(lambda: small(algorithm, make_vec_env(noise(algorithm), 2), dict(policy)))


@pytest.mark.parametrize("algorithm", [SAC, TQC, CrossQ, PPO, A2C, TRPO])
def test_gsde(algorithm):
    assert_harmless(lambda: small(algorithm, Noise(continuous=True), use_sde=True))


@pytest.mark.parametrize("algorithm", OFF_POLICY)
@pytest.mark.parametrize(
    "settings",
    [
        {"n_steps": 3},
        {"optimize_memory_usage": True}
        | {"replay_buffer_kwargs": {"handle_timeout_termination": False}},
    ],
    ids=["n-step", "optimize_memory_usage"],
)
def test_buffers(algorithm, settings):
    assert_harmless(lambda: small(algorithm, noise(algorithm)(), buffer_size=40, **settings))


@pytest.mark.parametrize("algorithm", [DQN, SAC, TD3, TQC])
def test_her(algorithm):
    def model():
        env = BitFlippingEnv(5, continuous=algorithm is not DQN, max_steps=5)
        return small(algorithm, env, replay_buffer_class=HerReplayBuffer)

    assert "no relabelled goals" in str(assert_harmless(model).history.info.notes)


@pytest.mark.parametrize("algorithm", [PPO, MaskablePPO])
def test_a_frame_stack_outside_vec_normalize(algorithm):
    callback = assert_harmless(
        lambda: small(algorithm, VecFrameStack(VecNormalize(make_vec_env(Noise, 2)), 2))
    )
    assert "normalised as first seen" in str(callback.history.info.notes)


def test_the_users_forward_hooks_fire_only_for_training():
    counts = []
    for callbacks in ([], [InterferenceCallback()]):
        model, calls = small(), []
        for network in (model.q_net, model.q_net_target):
            network.q_net[0].register_forward_hook(lambda *_, calls=calls: calls.append(1))
            network.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        model.learn(100, callback=callbacks)
        counts.append(len(calls))
    assert counts[0] == counts[1] > 0
