"""What cannot work is refused before training, with the cause."""

import math
import random
import threading

import numpy as np
import pytest
import torch
from sb3_contrib import ARS
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import CallbackList, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from environments import Noise
from interference_monitor import Transitions
from interference_sb3 import InterferenceCallback
from runs import DenseExtractor, hook_count, random_transitions, small

ROWS = random_transitions(count=20)


def assert_refused(model, callback, message):
    with pytest.raises(ValueError, match=message):
        model.learn(100, callback=callback)
    assert model.num_timesteps == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"reservoir_size": size}, "reservoir_size") for size in (0, -5, 2.5, "many", 10**12)),
        *(({"measure_every": n}, '"auto" or a whole') for n in (0, True, None, "Auto", np.nan)),
        ({"probe_size": 500, "reservoir_size": 100}, "cannot exceed"),
        ({"window": 0}, "window"),
        ({"seed": -1}, "seed"),
        *(({"name": name}, "name") for name in ("", "../up", "a/b", 3)),
        *(({"blocks": blocks}, "blocks") for blocks in ("layer", {}, ["q_net.0"])),
        *(({"blocks": {"a": names}}, "module names") for names in ([], [0], torch.nn.ReLU())),
        ({"eval_set": ROWS[:0]}, "but has 0"),
        ({"eval_set": ROWS, "probe_size": 10}, "Leave out"),
        ({"eval_set": ROWS.replace(rewards=np.full(20, np.nan))}, "row 0 of rewards"),
        ({"eval_set": (1, 2)}, "Transitions"),
    ],
    ids=str,
)
def test_wrong_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        InterferenceCallback(**arguments)


def test_numbers_may_come_as_yaml_writes_them():
    callback = InterferenceCallback(reservoir_size="1e2", measure_every=1.0, window=np.int64(50))
    small().learn(200, callback=callback)
    assert len(callback.transitions) == 100


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ({"a": ["q_net.9"]}, r"'q_net.9'.*unknown.*'q_net.0', 'q_net.2', 'q_net.4'"),
        ({"a": ["q_net.1"]}, "has no weights"),
        ({"a": ["q_net"], "b": ["q_net.2"]}, "overlap"),
    ],
)
def test_blocks_that_do_not_fit(blocks, message):
    model = small()
    assert_refused(model, InterferenceCallback(blocks=blocks), message)
    assert hook_count(model.policy.optimizer) == 0


def test_the_actor_is_no_block_of_the_value():
    assert_refused(small(PPO), InterferenceCallback(blocks={"a": "action_net"}), "no weights")


@pytest.mark.parametrize(
    ("algorithm", "env", "rows", "message"),
    [
        (DQN, "Acrobot-v1", ROWS, r"observations have the shape \(4,\)"),
        (DQN, "CartPole-v1", ROWS.replace(actions=np.full(20, 2)), "from 0 to 1"),
        (DQN, "CartPole-v1", ROWS.replace(actions=np.full(20, 0.5)), "whole numbers"),
        (DQN, Noise("dict"), ROWS, "no dict"),
        (DQN, Noise(), random_transitions(Noise("dict"), 5), "have the keys"),
        (
            DQN,
            Noise("image"),
            random_transitions(Noise("image"), 5).map(lambda x: x % 1.5),
            "whole",
        ),
        (SAC, "Pendulum-v1", random_transitions("Pendulum-v1", 1).replace(actions=[9]), "outside"),
    ],
)
def test_an_eval_set_that_does_not_fit(algorithm, env, rows, message):
    assert_refused(small(algorithm, env), InterferenceCallback(eval_set=rows), message)


def test_an_eval_set_that_cannot_be_normalised():
    model = small(PPO, VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 2))
    assert_refused(model, InterferenceCallback(eval_set=ROWS), "outermost")


def test_unsupported_algorithms():
    ars = ARS("MlpPolicy", "Pendulum-v1")
    assert_refused(ars, InterferenceCallback(), "ARS.*no value network")


def test_a_subclass_with_its_own_train_is_measured_and_marked():
    class Custom(DQN):
        def train(self, gradient_steps, batch_size=100):
            super().train(gradient_steps, batch_size)

    callback = InterferenceCallback()
    small(Custom).learn(100, callback=callback)
    assert callback.summary().measured == 40
    assert "Custom has its own train()" in str(callback.summary())


@pytest.mark.parametrize("lists", [0, 1, 2])
def test_inside_another_callback(lists):
    callback = InterferenceCallback()
    for _ in range(lists):
        callback = CallbackList([callback])
    with pytest.raises(ValueError, match="measure_every"):
        small().learn(10, callback=EveryNTimesteps(10, callback))
    if not lists:
        assert small().learn(10, callback=callback).num_timesteps == 10


def test_collecting_rollouts_without_learn():
    model, callback = small(PPO), InterferenceCallback()
    model._setup_learn(32)
    callback.init_callback(model)
    with pytest.raises(ValueError, match=r"outside of `learn\(\)`.*on_training_start"):
        model.collect_rollouts(model.env, callback, model.rollout_buffer, 16)
    for _ in range(2):
        callback.on_training_start({}, {})
        model.collect_rollouts(model.env, callback, model.rollout_buffer, 16)
        model.train()
        callback.on_training_end()
    assert callback.summary().measured == 40


def test_two_callbacks_of_one_name():
    assert_refused(small(), [InterferenceCallback(), InterferenceCallback()], "another `name`")


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), lambda: np.random.rand()])
def test_a_network_that_is_noisy_in_evaluation_mode(draw):
    class AlwaysNoisy(DenseExtractor):
        def forward(self, observations):
            return super().forward(observations) + draw()

    model = small(policy_kwargs={"features_extractor_class": AlwaysNoisy})
    assert_refused(model, InterferenceCallback(), "draws random numbers")


@pytest.mark.parametrize("is_noisy", [False, True])
@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(())])
@pytest.mark.parametrize("draws", [1, math.inf])
def test_another_threads_random_numbers_are_not_the_networks(draws, draw, is_noisy):
    begun, has_drawn, done = threading.Event(), threading.Event(), threading.Event()

    def keep_drawing():
        count = 0
        while begun.wait() and not done.wait(0.001):
            if (count := count + 1) <= draws:
                draw()
            has_drawn.set()

    class Interrupted(DenseExtractor):
        def forward(self, observations):
            has_drawn.clear()
            begun.set()
            has_drawn.wait()
            return super().forward(observations) + (draw() if is_noisy else 0)

    model = small(policy_kwargs={"features_extractor_class": Interrupted})
    callback = InterferenceCallback(measure_every=1)
    threading.Thread(target=keep_drawing, daemon=True).start()
    try:
        if is_noisy:
            assert_refused(model, callback, "draws random numbers")
        else:
            model.learn(40, callback=callback)
            assert callback.summary().measured == model._n_updates > 0
    finally:
        done.set()


def test_draws_that_would_shift_trainings_own_are_refused_even_if_unused():
    class Wasteful(DenseExtractor):
        def forward(self, observations):
            return super().forward(observations) + 0 * np.random.rand()

    model = small(policy_kwargs={"features_extractor_class": Wasteful})
    assert_refused(model, InterferenceCallback(), "draws random numbers")


def test_a_network_that_cannot_be_copied():
    model = small()
    model.q_net.lock = threading.Lock()
    assert_refused(model, InterferenceCallback(), "copying it failed")


def test_a_buffer_too_small_to_read():
    assert_refused(small(buffer_size=2, n_steps=3), InterferenceCallback(), "buffer_size")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.zeros(19)}, "one row per transition"),
        ({"rewards": np.zeros((20, 2))}, "one value per transition"),
        ({"next_observations": np.zeros((20, 5))}, "differ in shape"),
        ({"terminated": np.full(20, 0.99)}, "true and false"),
        ({"actions": ["left"] * 20}, "array of numbers"),
    ],
)
def test_malformed_transitions(change, message):
    with pytest.raises(ValueError, match=message):
        ROWS.replace(**change)


def test_transition_files(tmp_path):
    rows = random_transitions(Noise("dict"), 5)
    rows.save(tmp_path / "new" / "rows")
    for name, column in Transitions.load(tmp_path / "new" / "rows").columns().items():
        np.testing.assert_array_equal(column, rows.columns()[name], strict=True)

    np.savez(tmp_path / "pickled.npz", **ROWS.columns() | {"actions": np.array([{}] * 20)})
    np.savez(tmp_path / "other.npz", x=[1])
    np.save(tmp_path / "array.npy", [1])
    (tmp_path / "empty").touch()
    (tmp_path / "cut").write_bytes((tmp_path / "new" / "rows").read_bytes()[:-50])
    for name in ("pickled.npz", "other.npz", "array.npy", "empty", "cut"):
        with pytest.raises(ValueError, match="not a file of transitions"):
            Transitions.load(tmp_path / name)
    np.savez(tmp_path / "newer.npz", version=2)
    with pytest.raises(ValueError, match="Upgrade"):
        Transitions.load(tmp_path / "newer.npz")
