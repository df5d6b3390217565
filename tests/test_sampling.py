"""The reservoir and the probe."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from interference_monitor import Transitions, measures
from interference_monitor.sampling.probe import ProbeSampler, Scores, draw_systematic
from interference_monitor.sampling.reservoir import Reservoir
from interference_sb3 import InterferenceCallback
from runs import Every, assert_same_tables, small


def numbered(rows):
    return Transitions(rows, rows, rows, rows, rows % 50 == 0)


def kept(capacity, pieces, seed=0):
    reservoir, start = Reservoir(capacity, np.random.default_rng(seed)), 0
    for size in pieces:
        reservoir.offer(numbered, start, start := start + size)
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
    reservoir.offer(frames, 0, 1_000_000)
    reservoir.settle(1_000_000)
    assert 99e6 < reservoir.transitions.nbytes <= 100e6


@given(st.lists(st.floats(1e-3, 1e6), min_size=2, max_size=60), st.integers(1, 70))
def test_a_systematic_draw_takes_distinct_rows(scores, count):
    order = np.arange(len(scores))
    rows, chances = draw_systematic(np.array(scores), count, order, np.random.default_rng(0))
    assert len(set(rows)) == len(rows) == min(count, len(scores))
    assert ((chances > 0) & (chances <= 1)).all()


@pytest.mark.parametrize("scores_are_right", [True, False])
def test_the_probe_is_unbiased_and_knows_its_error(scores_are_right):
    rng = np.random.default_rng(0)
    population = numbered(np.arange(8_000))
    errors = rng.normal(size=8_000) + 12 * population.terminated
    changes = errors * (1 + 0.3 * rng.normal(size=8_000))
    scores = errors if scores_are_right else rng.normal(size=8_000)
    sampler, estimates = ProbeSampler(rng), []
    for _ in range(600):
        reservoir = Reservoir(4_000, rng)
        reservoir.offer(population.__getitem__, 0, 8_000)
        reservoir.settle()
        candidates = sampler.draw_candidates(reservoir, 1_280, 128)
        probe = sampler.draw_probe(
            candidates, Scores(*[scores[candidates.transitions.rewards]] * 2)
        )
        sampler.learn(probe, scores[probe.transitions.rewards])
        estimates.append(changes[probe.transitions.rewards] @ probe.weights.numpy())
    values, deviations = np.array(estimates)[:, 0], np.array(estimates)[:, 1:]
    assert abs(values.mean() - changes.mean()) < 3.5 * values.std() / np.sqrt(600)
    assert deviations.std() == pytest.approx(values.std(), rel=0.25)
    if scores_are_right:
        assert values.std() < changes.std() / np.sqrt(1_000)


def test_a_tiny_change_on_a_large_value_keeps_its_sign():
    before = torch.full((1_000,), 100.0)
    after = torch.nextafter(before, torch.tensor(200.0))
    assert (measures.accuracy_change(before, after) > 0).all()


def test_the_default_estimates_the_exact_value_and_repeats():
    def run(seeds):
        callbacks = [InterferenceCallback(seed=seed, name=f"s{seed}") for seed in range(seeds)]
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


def test_auto_measures_all_of_a_small_network_and_a_share_of_a_large_one():
    shares = []
    for width in (64, 512):
        callback = InterferenceCallback()
        model = small(policy_kwargs={"net_arch": [width] * 2}, train_freq=4, batch_size=32)
        model.target_update_interval = 10_000
        model.learn(600, callback=callback)
        shares.append(callback.summary().measured_share)
    assert shares[0] == 1
    assert 0 < shares[1] < 0.2


def test_updates_after_a_targets_long_rest_get_a_larger_probe():
    callback, sizes = InterferenceCallback(measure_every=1), {}

    def note(model):
        sizes[model.num_timesteps] = callback.history.info.rows.split()[0]

    model = small(train_freq=1, batch_size=4, target_update_interval=1_200)
    model.learn(1_320, callback=[callback, Every(30, note)])
    assert [sizes[step] for step in (1_170, 1_230, 1_260, 1_320)] == ["384", "512", "512", "384"]


def test_a_noisy_estimate_is_flagged_and_an_exact_one_is_not():
    noisy = InterferenceCallback(reservoir_size=16, probe_size=4, measure_every=1, name="noisy")
    exact = InterferenceCallback.paper(reservoir_size=2_000)
    small(env="Acrobot-v1").learn(2_000, callback=[noisy, exact])
    assert "curves are noisy" in str(noisy.summary())
    assert "curves are noisy" not in str(exact.summary())


def test_history_takes_at_most_64_bytes_an_update():
    callback = InterferenceCallback()
    small(train_freq=50, gradient_steps=50).learn(600, callback=callback)
    assert callback.history.nbytes <= 64 * callback.summary().measured
