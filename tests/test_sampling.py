"""The reservoir and the probe."""

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import DQN

from interference_monitor import Transitions, measures
from interference_monitor.evaluation.evaluator import Evaluator
from interference_monitor.sampling.reservoir import Reservoir
from interference_monitor.sampling.sampler import ProbeSampler, draw_systematic
from interference_sb3 import InterferenceCallback
from runs import assert_same_tables, learn_the_start, small


def numbered(rows):
    return Transitions(rows, rows, rows, rows, rows % 50 == 0)


def kept(capacity, pieces, seed=0):
    reservoir, start = Reservoir(capacity, np.random.default_rng(seed)), 0
    for size in pieces:
        reservoir.offer(numbered, numbered, start, start := start + size)
        reservoir.settle(start - size // 2)
    reservoir.settle(start)
    np.testing.assert_array_equal(reservoir.transitions.rewards, reservoir.arrivals)
    return list(reservoir.arrivals)


@given(st.integers(1, 30), st.lists(st.integers(1, 60), min_size=1, max_size=8))
def test_the_reservoir_is_algorithm_r_however_rows_arrive(capacity, pieces):
    rng, expected = np.random.default_rng(0), []
    for row in range(sum(pieces)):
        slot = int(rng.random() * (row + 1))
        if row < capacity:
            expected.append(row)
        elif slot < capacity:
            expected[slot] = row
    assert kept(capacity, pieces) == expected


def test_the_reservoir_is_uniform():
    counts = np.bincount([row for seed in range(500) for row in kept(10, [7, 33], seed)])
    assert np.abs(counts - 125).max() < 4 * np.sqrt(500 * 0.25 * 0.75)


def test_the_default_reservoir_is_capped_in_bytes():
    def frames(rows):
        images = np.zeros((len(rows), 4, 84, 84), np.uint8)
        return Transitions(images, rows, rows, images, rows < 0)

    reservoir = Reservoir(None, np.random.default_rng(0))
    reservoir.offer(frames, numbered, 0, 1_000_000)
    reservoir.settle(1_000_000)
    assert 99e6 < reservoir.transitions.nbytes <= 100e6


@given(st.lists(st.floats(1e-3, 1e6), min_size=2, max_size=60), st.integers(1, 70))
def test_a_systematic_draw_takes_distinct_rows(scores, count):
    order = np.arange(len(scores))
    rows, chances = draw_systematic(np.array(scores), count, order, np.random.default_rng(0))
    assert len(set(rows)) == len(rows) == min(count, len(scores))
    assert ((chances > 0) & (chances <= 1)).all()


def estimates(population, values, errors, kept, count, draws=400, known=None, size=128):
    """Of the mean of `values` over the first `known` transitions, with their deviations."""
    rng, rows = np.random.default_rng(0), []
    sampler = ProbeSampler(rng)
    for _ in range(draws):
        reservoir = Reservoir(kept, rng)
        reservoir.offer(population.__getitem__, population.__getitem__, 0, len(population))
        reservoir.settle()
        candidates = sampler.draw_candidates(reservoir, count, size)
        scored = errors[:, reservoir.arrivals[candidates.indices]]
        probe = sampler.draw_probe(candidates, scored if candidates.need_scores else None)
        sampler.learn(probe, values[probe.arrivals] - np.median(values))
        of_probe = torch.from_numpy(values[probe.arrivals])[None]
        rows.append(probe.means(of_probe, np.array([known or len(population)]))[0])
    return np.array(rows)[:, 0], np.array(rows)[:, 1:]


def made_up(count=8_000):
    rng = np.random.default_rng(0)
    states, terminated = rng.normal(size=(count, 3)), rng.random(count) < 0.02
    population = Transitions(
        states, rng.integers(2, size=count), np.ones(count), states, terminated
    )
    return population, rng.normal(size=(2, count)) + 12 * terminated, rng


@pytest.mark.parametrize("known", [8_000, 5_500])
@pytest.mark.parametrize("scores_are_right", [True, False])
def test_the_probe_is_unbiased_and_knows_its_error(scores_are_right, known):
    population, errors, rng = made_up()
    changes = errors[0] * (1 + 0.3 * rng.normal(size=8_000))
    changes[known:] += 5  # What came after an update must not count.
    scores = errors if scores_are_right else rng.normal(size=errors.shape)
    values, deviations = estimates(population, changes, scores, 4_000, 1_280, known=known)
    assert abs(values.mean() - changes[:known].mean()) < 3.5 * values.std() / np.sqrt(len(values))
    assert deviations.std() == pytest.approx(values.std(), rel=0.25)
    if scores_are_right and known == 8_000:
        assert values.std() < changes.std() / np.sqrt(1_000)


def test_the_candidates_correct_a_change_that_is_smooth_in_the_state():
    population, errors, _ = made_up(1_500)
    moves = population.observations[np.arange(1_500), population.actions]
    changes = 100 + errors[0] * moves
    values, _ = estimates(population, changes, errors, 1_500, 1_500, draws=40)
    assert np.abs(values - changes.mean()).max() < 0.1 * changes.std() / np.sqrt(128)


def test_a_small_reservoir_counts_a_rare_kind_exactly():
    population, errors, _ = made_up()
    changes = population.terminated + 0.01 * errors[1]
    values, _ = estimates(population, changes, errors, 600, 128, draws=40)
    assert np.std(values) < 0.3 * changes.std() / np.sqrt(600)


def test_a_tiny_change_on_a_large_value_keeps_its_sign():
    before = torch.full((1_000,), 100.0)
    after = torch.nextafter(before, torch.tensor(200.0))
    assert (measures.accuracy_change(before, after) > 0).all()


def test_the_default_estimates_the_exact_value_and_repeats():
    def run(seeds):
        callbacks = [
            InterferenceCallback(seed=seed, name=f"s{seed}", measure_every=1)
            for seed in range(seeds)
        ]
        callbacks.append(InterferenceCallback.paper(reservoir_size=5_000))
        small(train_freq=8, target_update_interval=400).learn(4_000, callback=callbacks)
        return [callback.history.updates for callback in callbacks]

    *tables, exact = run(8)
    assert_same_tables(run(1)[0], tables[0])
    errors = np.array([table["accuracy_change"] - exact["accuracy_change"] for table in tables])
    stderrs = np.array([table["stderr"] for table in tables])
    assert (errors[0] != errors[1]).any()
    assert errors.std() < 0.15 * exact["accuracy_change"].std()
    assert 0.8 < np.mean((np.abs(errors) < 1.645 * stderrs)[stderrs > 0]) < 0.97


def test_auto_measures_more_of_a_short_run_and_of_a_small_network():
    def share(width, learn):
        callback = InterferenceCallback()
        learn(small(policy_kwargs={"net_arch": [width] * 2}, train_freq=1), 800, callback)
        return callback.summary().measured_share

    of_a_long_run = share(64, learn_the_start)
    assert share(64, DQN.learn) > 2 * of_a_long_run
    assert of_a_long_run > 3 * share(400, learn_the_start) > 0


class Lottery(gymnasium.Env):
    observation_space, action_space = (
        gymnasium.spaces.Box(-9, 9, (60,)),
        gymnasium.spaces.Discrete(2),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        numbers = self.np_random.normal(size=61).astype(np.float32)
        return numbers[1:], float(numbers[0]), False, False, {}


def test_the_probe_grows_where_transitions_differ_at_random():
    def size(env):
        callback = InterferenceCallback(measure_every=4)
        small(env=env, train_freq=16).learn(4_000, callback=callback)
        return int(callback.history.info.rows.split()[0].replace(",", ""))

    assert size(Lottery()) > 2 * size("CartPole-v1")


def test_a_few_updates_do_not_get_the_small_probe_that_a_second_round_would_allow():
    def size(measure_every):
        callback = InterferenceCallback(measure_every=measure_every, window=500)
        small(env="Acrobot-v1", train_freq=20).learn(3_000, callback=callback)
        return int(callback.history.info.rows.split()[0].replace(",", ""))

    assert size(measure_every=10) > 1.9 * size(measure_every=1)


def test_updates_after_a_targets_long_rest_get_a_probe_of_their_own(monkeypatch):
    starts, load = [], Evaluator.load

    def noting(self, updates, noise_seed):
        starts.append(updates[0].number)
        return load(self, updates, noise_seed)

    monkeypatch.setattr(Evaluator, "load", noting)
    model = small(train_freq=1, batch_size=4, target_update_interval=1_120)
    model.learn(1_220, callback=InterferenceCallback(measure_every=1, window=2_000))
    assert {1_100, 1_164} <= set(starts)


def test_a_noisy_estimate_is_flagged_and_an_exact_one_is_not():
    noisy = InterferenceCallback(reservoir_size=8, probe_size=2, measure_every=1, name="noisy")
    exact = InterferenceCallback.paper(reservoir_size=2_000)
    small(env="Acrobot-v1").learn(2_000, callback=[noisy, exact])
    assert "curves are noisy" in str(noisy.summary())
    assert "curves are noisy" not in str(exact.summary())


def test_history_takes_at_most_64_bytes_an_update():
    callback = InterferenceCallback()
    small(train_freq=50, gradient_steps=50).learn(600, callback=callback)
    assert callback.history.nbytes <= 64 * callback.summary().measured
