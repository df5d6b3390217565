"""Which updates are measured, and what a share of them says about all."""

from functools import partial
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from interference_monitor import History, RunInfo, Settings, Workload, measures
from interference_monitor.diagnosis import summarise
from interference_monitor.evaluation.changes import Measurements
from interference_monitor.results.curves import curves_of
from interference_monitor.results.history import packed_type
from interference_monitor.sampling import budget
from interference_monitor.sampling.schedule import Schedule, Update
from interference_monitor.sampling.statistics import mean_of_all, tail_of_all
from interference_sb3 import InterferenceCallback
from reference import tail
from runs import learn_the_start, random_transitions, small


def schedule_of(share, steps, seed=0):
    """For how many each update stands, if these `steps` come before them."""
    schedule = Schedule(np.random.default_rng(seed))
    schedule.share, schedule.read_weights = share, partial(next, ([x] for x in accumulate(steps)))
    return np.array([schedule.stands_for() for _ in steps])


def test_each_update_is_taken_with_exactly_the_chance_that_its_weight_says():
    steps = [1, 1, 1, 2, 0.1, 1, 1.5, 1, 9, 0.5, 1, 3, 2]
    draws = np.array([schedule_of(0.3, steps, seed) for seed in range(4_000)])
    one_in = draws.max(axis=0)
    assert len(set(one_in)) > 3
    assert ((draws == 0) | (draws == one_in)).all()
    np.testing.assert_allclose((draws > 0).mean(axis=0), 1 / one_in, atol=0.025)
    assert np.ptp((draws > 0).sum(axis=1)) == 1


@pytest.mark.parametrize(
    "steps",
    [
        np.geomspace(1, 1e-8, 20_000),
        np.geomspace(1e-8, 1, 20_000),
        np.random.default_rng(0).lognormal(sigma=3, size=20_000),
        np.repeat([0, 1e-160, 1, 1e200, np.nan], 4_000),
    ],
)
def test_the_chances_average_the_share_whatever_the_steps(steps):
    assert np.mean(schedule_of(0.05, steps.tolist()) > 0) == pytest.approx(0.05, rel=0.06)


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=50))
def test_with_all_updates_the_tail_is_the_plain_one(values):
    values = np.array(values)
    estimate = tail_of_all(values, np.ones(len(values)))
    assert estimate.of(values) == pytest.approx(tail(values))
    assert measures.tail_mean(values) == pytest.approx(tail(values))
    assert estimate.variance == 0


@pytest.mark.parametrize("one_in", [8, 50])
def test_the_tail_of_a_share_does_not_read_low_and_knows_its_error(one_in):
    values = np.random.default_rng(0).normal(size=(1_000, 16 * one_in)).clip(0)
    updates, recent, points = [Update(0, 0, 0, one_in, 0, 0.99, None)] * 16, {}, []
    for sample in values[:, ::one_in]:
        exact = np.column_stack([sample, np.zeros(16)])
        curves = curves_of(
            [Measurements(updates, exact[None], exact, exact, None, {})], 16 * one_in, "a", recent
        )
        points.append([curves[name] for name in ("tail", "mean", "stderr/tail", "stderr/mean")])
    estimates, errors = np.hsplit(np.array(points), 2)
    true = np.array([(tail(row), row.mean()) for row in values])
    assert np.mean([tail(row) for row in values[:, ::one_in]]) < 0.9 * true[:, 0].mean()
    np.testing.assert_allclose(estimates.mean(axis=0), true.mean(axis=0), rtol=0.06)
    np.testing.assert_allclose(
        (abs(estimates - true) < 1.645 * errors).mean(axis=0), 0.9, atol=0.05
    )


def test_the_interval_of_a_mean_is_wider_for_a_handful_of_updates():
    """Without that it would hold in 76% of these cases."""
    values = np.random.default_rng(0).exponential(size=(4_000, 6))
    estimate = mean_of_all(values, np.full(6, 100))
    assert np.mean(abs(estimate.of(values) - 1) < 1.645 * np.sqrt(estimate.variance)) > 0.82


@pytest.mark.parametrize(("updates", "fewest"), [(3_000, 48), (12_000, 90), (10**6, 4_000)])
def test_the_fixed_costs_of_a_run_never_crowd_out_its_measured_updates(updates, fewest):
    """A network of 256×256, where measuring an update takes as long as three updates."""
    workload = Workload(256, env_steps=2)
    sizes = budget.Sizes(132e3, 264e3, 132e3, 1, 270_000, 810_000, 50, 100, False, workload)
    plan = budget.plan(Settings(), sizes, 3_600, budget.Pace(2_000, 1_000, updates))
    assert fewest <= round(plan.share * updates) < 2 * fewest


def test_a_window_knows_how_many_updates_it_has():
    """Ten certain spikes in 1,000 updates, and a sample of the calm ones that came out short."""
    one_in, harm = [1] * 10 + [60] * 10, np.array([[5.0, 0]] * 10 + [[0, 0]] * 10)
    updates = [Update(0, 0, 0, each, 0, 0.99, None) for each in one_in]
    curves = curves_of([Measurements(updates, harm[None], harm, harm, None, {})], 1_000, "a", {})
    assert (curves["mean"], curves["tail"]) == pytest.approx((50 / 1_000, 50 / 100))


def test_a_thin_window_reaches_back_for_its_curves_but_not_for_its_signals():
    callback = InterferenceCallback(measure_every=30, window=200)
    model = small(train_freq=1, exploration_fraction=1.0, exploration_final_eps=0.0)
    model.learn(2_000, callback=callback)
    windows, updates = callback.history.windows, callback.history.updates
    assert list(windows["timestep"]) == list(range(200, 2_001, 200))
    for row in range(3, 10):
        since, end = windows["since"][row], windows["timestep"][row]
        inside = (since < updates["timestep"]) & (updates["timestep"] <= end)
        assert since < end - 200
        assert 16 <= windows["updates"][row] == inside.sum() < 32
        assert windows["max"][row] == pytest.approx(updates["interference"][inside].max())
        assert windows["exploration"][row] == pytest.approx(1 - end / 2_000, abs=0.01)
    assert np.isfinite(windows["tail"][3:]).all()


def test_a_long_run_of_a_wide_network_still_gets_timely_points():
    callback = InterferenceCallback()
    model = small(policy_kwargs={"net_arch": [300, 300]}, train_freq=8, batch_size=4)
    learn_the_start(model, 10_100, callback)
    assert callback.summary().measured_share < 0.05
    assert np.diff(callback.history.windows["timestep"], prepend=0).max() <= 6_000


def test_signals_come_from_the_end_of_a_window():
    callback = InterferenceCallback(measure_every=1, window=700)
    model = small(train_freq=1, batch_size=4, exploration_fraction=1.0, exploration_final_eps=0.0)
    model.learn(700, callback=callback)
    assert callback.history.windows["exploration"] == pytest.approx([0], abs=0.01)


def test_too_small_a_sample_gives_no_tail():
    callback = InterferenceCallback(measure_every=25, window=100)
    small(train_freq=1).learn(100, callback=callback)
    windows, summary = callback.history.windows, callback.summary()
    assert np.isnan([windows["tail"], windows["block/head"]]).all()
    assert np.isfinite([windows["mean"], windows["q"]]).all()
    assert summary.interference is None
    assert "on average" in str(summary)


@given(
    st.lists(st.tuples(st.floats(-1, 1e6), st.integers(1, 60)), min_size=8, max_size=120),
    st.integers(1, 40),
)
def test_mean_tail_and_max_are_in_order_for_any_sample(updates, iteration):
    changes, one_in = map(np.array, zip(*updates, strict=True))
    packed = np.zeros(len(updates), packed_type(1))
    packed["blocks"][:, 0], packed["one_in"], packed["update"] = changes, one_in, one_in.cumsum()
    packed["iteration"] = np.arange(len(updates)) // iteration
    history = History(RunInfo(["all"], updates=one_in.sum(), longest_iteration=200))
    history.add_updates(packed)
    harm, summary, table = np.maximum(changes, 0), summarise(history), history.iterations
    mean, worst_tenth = (of_all(harm, one_in).of(harm) for of_all in (mean_of_all, tail_of_all))
    assert_in_order(mean, worst_tenth, max(harm))
    if summary.interference is not None:
        assert_in_order(summary.mean_interference, summary.interference, summary.worst[0])
    largest = np.maximum.reduceat(harm, table["measured"].cumsum() - table["measured"])
    rows = np.array([table["mean_interference"], table["interference"], largest])
    assert_in_order(*rows[:, ~np.isnan(rows[1])])


def assert_in_order(*values):
    """Up to the rounding of a weighted sum."""
    assert (np.diff(values, axis=0) >= -1e-12 * np.max(values, initial=0) - 1e-300).all()


def test_a_share_of_a_spiky_run_gives_the_figures_of_all_its_updates():
    """Each sync of the target is followed by a few updates that do nearly all the harm."""
    options = {"eval_set": random_transitions("Acrobot-v1", 64), "window": 1_000}
    whole = InterferenceCallback(measure_every=1, **options)
    shares = [
        InterferenceCallback(measure_every=20, seed=s, name=f"s{s}", **options) for s in range(6)
    ]
    small(
        env="Acrobot-v1",
        policy_kwargs={"net_arch": [64, 64]},
        train_freq=1,
        learning_rate=1e-3,
        target_update_interval=250,
        exploration_final_eps=1.0,
    ).learn(3_000, callback=[whole, *shares])

    def figures(callback):
        windows, summary = callback.history.windows, callback.summary()
        curves = ("tail", "mean", "block/trunk", "harmful_share")
        means = [np.nanmean(windows[name]) for name in curves]
        return np.array([*means, summary.mean_interference, summary.block_percentages["trunk"]])

    ratios = np.array([figures(share) / figures(whole) for share in shares])
    np.testing.assert_allclose(ratios.mean(axis=0), 1, atol=0.15)
    spikes = np.argsort(whole.history.updates["interference"])[-15:] + 1
    caught = [np.isin(spikes, share.history.updates["update"]).mean() for share in shares]
    assert np.mean(caught) > 5 / 20
    for share in shares:
        assert share.summary().measured_share == pytest.approx(1 / 20, rel=0.3)
        assert share.history.updates["one_in"].sum() == pytest.approx(2_980, rel=0.1)
        windows = share.history.since(0).windows
        assert_in_order(windows["mean"], windows["tail"], windows["max"])


def history_of(harm, one_in, seed=0, whole=0):
    rows = np.zeros(len(harm), packed_type(1))
    rows["update"], rows["iteration"] = np.arange(len(harm)) + 1, np.arange(len(harm)) // 200
    rows["blocks"][:, 0], rows["one_in"] = harm, one_in
    rows["one_in"][:whole] = 1
    history = History(RunInfo(["all"], updates=len(harm), longest_iteration=200))
    is_taken = np.arange(len(harm)) % one_in == seed % one_in
    history.add_updates(rows[is_taken | (rows["one_in"] == 1)])
    return history


def across_iterations(*args):
    return summarise(history_of(*args)).interference


def test_a_joined_row_counts_for_all_its_iterations():
    harm = np.concatenate([np.full(600, 50.0), np.ones(19_400)])
    share, whole = (summarise(history_of(harm, one_in, whole=600)) for one_in in (100, 1))
    assert share.mean_interference == pytest.approx(whole.mean_interference, rel=0.02)
    assert share.interference == pytest.approx(whole.interference, rel=0.02)


def test_an_iteration_that_has_barely_begun_does_not_count_like_a_whole_one():
    harm = np.append(np.ones(1_000), [90.0] * 3)
    summary = summarise(history_of(harm, 1))
    assert (summary.mean_interference, summary.interference) == pytest.approx((1, 1))
    assert summary.worst[0] == 90


def test_thinly_sampled_iterations_are_joined_and_whole_ones_are_not():
    harm = np.random.default_rng(0).exponential(size=40_400)
    table = history_of(harm, 50, whole=600).iterations
    assert list(table["iterations"][:4]) == [1, 1, 1, 4]
    assert table["iterations"].sum() == 202
    assert table["interference"].mean() == pytest.approx(tail(harm), rel=0.15)


@pytest.mark.parametrize("scale", [1, 1e75])  # the square of a float32
def test_interference_across_iterations_keeps_the_bad_iterations_of_a_share(scale):
    rng = np.random.default_rng(0)
    harm = scale * np.repeat(rng.lognormal(sigma=1.5, size=100), 200) * rng.exponential(size=20_000)
    true = tail([tail(iteration) for iteration in harm.reshape(100, 200)])
    assert across_iterations(harm, 1) == pytest.approx(true)
    shares = [across_iterations(harm, 10, seed) for seed in range(20)]
    assert np.mean(shares) == pytest.approx(true, rel=0.1)


@pytest.mark.parametrize(
    ("one_in", "whole", "joined"), [(10, 0, 200), (10, 2_000, 200), (25, 0, 400), (50, 0, 800)]
)
def test_interference_across_iterations_does_not_grow_with_sampling_noise(one_in, whole, joined):
    harm = np.random.default_rng(0).lognormal(size=20_000)
    shares = [across_iterations(harm, one_in, seed, whole) for seed in range(10)]
    true = tail([tail(stretch) for stretch in harm.reshape(-1, joined)])
    assert np.mean(shares) == pytest.approx(true, rel=0.15)
