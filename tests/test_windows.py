"""Where the curves' points lie, and what each covers."""

import numpy as np
import pytest
from stable_baselines3 import PPO

from interference_monitor import read_record
from interference_sb3 import InterferenceCallback
from reference import tail
from runs import curve, random_transitions, small

ROWS = random_transitions()
SETTINGS = {"exploration_final_eps": 1.0, "learning_rate": 1e-2, "target_update_interval": 20}


def exact(window=200):
    return InterferenceCallback.paper(eval_set=ROWS, window=window)


def harm_between(history, start, end):
    updates = history.updates
    return updates["interference"][(start < updates["timestep"]) & (updates["timestep"] <= end)]


@pytest.mark.parametrize("piece", [10, 70])
def test_windows_go_on_across_calls_of_learn(piece, tmp_path):
    whole, pieces = exact(), exact()
    small(**SETTINGS).learn(490, callback=whole)
    model = small(tensorboard_log=tmp_path, **SETTINGS)
    for _ in range(490 // piece):
        model.learn(piece, callback=pieces, reset_num_timesteps=False)
    expected = whole.history.since(0)
    for history in (pieces.history.since(0), read_record(tmp_path / "DQN_0").since(0)):
        assert list(history.windows["timestep"]) == [200, 400, 490]
        assert list(history.updates["update"]) == list(range(1, 236))
        for name in ("updates", "tail", "mean", "max", "q"):
            np.testing.assert_allclose(history.windows[name], expected.windows[name], rtol=1e-3)
        worst = [[update["update"] for update in h.worst_updates] for h in (history, expected)]
        assert worst[0] == worst[1]
    assert sorted(curve(tmp_path / "DQN_0", "interference/tail")) == [200, 400]
    pieces.close()
    assert sorted(curve(tmp_path / "DQN_0", "interference/tail")) == [200, 400, 490]


def test_a_rollout_that_ends_a_piece_is_drawn_once(tmp_path):
    model, callback = small(PPO, n_epochs=1, tensorboard_log=tmp_path), exact(window=10)
    for _ in range(3):
        model.learn(16, callback=callback, reset_num_timesteps=False)
    assert sorted(curve(tmp_path / "PPO_0", "interference/tail")) == [16, 32, 48]
    assert list(callback.history.windows["timestep"]) == [0, 16, 32, 48]


def test_the_last_point_covers_a_whole_window(tmp_path):
    callback = exact()
    small(tensorboard_log=tmp_path, **SETTINGS).learn(404, callback=callback)
    history, harm = callback.history, harm_between(callback.history, 204, 404)
    assert list(history.windows["updates"]) == [0, 90, 100, 100]
    assert history.windows["tail"][-1] == pytest.approx(tail(harm))
    assert history.windows["mean"][-1] == pytest.approx(harm.mean())
    assert curve(tmp_path / "DQN_1", "interference/tail")[404] == pytest.approx(tail(harm))


def test_the_last_return_is_not_that_of_one_episode():
    callback = InterferenceCallback.paper(window=160)
    model = small(PPO, n_epochs=1).learn(336, callback=callback)
    ends = np.cumsum([episode["l"] for episode in model.ep_info_buffer])
    returns = np.array([episode["r"] for episode in model.ep_info_buffer])
    # A return is dated by the step at which it is reported.
    assert callback.history.windows["return"][-1] == pytest.approx(returns[ends > 176].mean())


def test_a_short_first_window_joins_the_next():
    callback = exact()
    small(**SETTINGS, learning_starts=190).learn(600, callback=callback)
    assert list(callback.history.windows["timestep"]) == [0, 400, 600]
    assert list(callback.history.windows["updates"]) == [0, 105, 100]


def test_a_run_that_counts_from_zero_again_keeps_the_last_point_of_the_one_before():
    callback = exact()
    small(**SETTINGS).learn(260, callback=callback).learn(200, callback=callback)
    assert list(callback.history.windows["timestep"]) == [0, 200, 260, 200]
    assert list(callback.history.windows["updates"]) == [0, 90, 100, 90]


def test_the_last_episodes_count_though_no_update_beside_them_was_measured(tmp_path):
    callback = InterferenceCallback(measure_every=400, window=200)
    model = small(tensorboard_log=tmp_path, **SETTINGS).learn(260, callback=callback)
    assert callback.history.updates["timestep"].max() <= 200
    for history in (callback.history, read_record(tmp_path / "DQN_1")):
        assert list(history.windows["timestep"]) == [200, 260]
        assert history.episodes["episodes"].sum() == len(model.ep_info_buffer)
