"""The rules, on curves worked out by hand and on real runs."""

import numpy as np
import pytest
from stable_baselines3 import DQN

from interference_monitor import RunInfo
from interference_monitor.diagnosis.findings import find
from interference_monitor.diagnosis.returns import Returns
from interference_sb3 import ForgettingCallback, InterferenceCallback, steady
from runs import small

STEPS = np.arange(1, 11) * 100
RISE_AND_FALL = [20, 80, 200, 400, 410, 405, 100, 30, 25, 28]


def findings(windows, greedy=None, **info):
    return find(windows, RunInfo(**info), Returns.of(windows, greedy))


def found(columns, greedy=None, **info):
    windows = {"timestep": STEPS} | {k: np.broadcast_to(v, 10) * 1.0 for k, v in columns.items()}
    greedy = greedy and {"timestep": STEPS, "return": np.array(greedy, dtype=float)}
    return [(f.kind, f.timestep) for f in findings(windows, greedy, **info)]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"q": STEPS / 2, "q_low": 0, "q_high": 100}, [("divergence", 500)]),
        ({"q": STEPS / 4, "q_low": -100, "q_high": 0}, [("divergence", 500)]),
        ({"q": 150, "q_low": 0, "q_high": 100}, []),
        ({"q": 1e9, "tail": 1e12, "stderr/tail": 1}, []),
        ({"return": RISE_AND_FALL}, [("collapse", 700)]),
        ({"return": np.array(RISE_AND_FALL) - 500}, [("collapse", 700)]),
        ({"return": [20, 200, 400, 410, 30, 25, 300, 400, 410, 400]}, []),
        ({"return": [22, 25, 19, 26, 21, 27, 20, 24, 19, 20]}, []),
        ({"return": np.nan}, []),
        ({"return": [24, 20] + [9.5] * 8}, []),
        ({"q": 0.4, "q_low": -0.1, "q_high": 0}, []),
        ({"dormant/a": 0.4, "dormant/b": [0.3] * 4 + [0.97] * 6}, [("dying_units", 500)]),
        ({"dormant/a": [0.97] * 4 + [0.3] * 6}, []),
        ({"return": [22, 23, 25, 20, 12] + [9.5] * 5}, []),
        ({"input_size": 255, "reward_size": 100}, []),
        ({"input_size": [1] * 3 + [5e3] * 7}, [("bad_scale", 400)]),
        ({"reward_size": 1e4, "dormant/a": 0.9}, [("bad_scale", 100), ("dying_units", 100)]),
        ({"ent_coef": 2.0 ** np.arange(10), "reward_size": 1}, [("divergence", 800)]),
        ({"ent_coef": 2.0 ** np.arange(10), "reward_size": 50}, []),
        ({"ent_coef": 500, "reward_size": 1}, []),
    ],
)
def test_rules(columns, expected):
    assert found(columns) == expected


def test_a_raised_collapse_becomes_a_setback_only_once_it_is_made_up():
    raised = {"collapse": {"timestep": 500, "evidence": "it fell."}}
    start = [20, 200, 400, 410, 30, 25, 20]
    assert found({"return": [*start, 300, 400, 400]}, raised=raised) == [("setback", 500)]
    assert found({"return": [*start, 190, 20, 200]}, raised=raised) == [("collapse", 500)]


@pytest.mark.parametrize("algorithm", [DQN, steady.DQN])
def test_a_stock_model_that_collapses_is_pointed_to_its_steady_form(algorithm):
    callback = InterferenceCallback()
    small(algorithm).learn(1, callback=callback)
    windows = {"timestep": STEPS, "return": np.array(RISE_AND_FALL)}
    (finding,) = findings(windows, setup=callback.history.info.setup)
    assert ("steady import DQN" in finding.advice) == (algorithm is DQN)


def test_greedy_returns_overrule_training_returns():
    assert found({"return": RISE_AND_FALL}, greedy=[500] * 10) == []
    assert found({"return": 180}, greedy=RISE_AND_FALL) == [("collapse", 700)]


def test_the_summary_takes_greedy_returns_from_the_same_model():
    callback, greedy = InterferenceCallback(), ForgettingCallback("CartPole-v1", eval_freq=10_000)
    small().learn(50, callback=[callback, greedy])
    for step, value in zip(STEPS, RISE_AND_FALL, strict=True):
        greedy.history.add_evaluation({"timestep": step, "return": value})
    assert "the greedy return fell from 410 at timestep 500" in str(callback.summary())


def test_a_real_divergence_is_reported_once_as_it_happens(caplog):
    callback = InterferenceCallback()
    model = DQN("MlpPolicy", "CartPole-v1", 1e-3, target_update_interval=1, seed=0)
    model.learn(2_400, callback=callback).learn(400, callback=callback, reset_num_timesteps=False)
    summary = callback.summary()
    finding = summary.findings[0]
    assert (finding.kind, model.num_timesteps) == ("divergence", 2_800)
    assert finding.timestep < 2_000
    assert "allow only 0 to 100" in finding.evidence
    assert [record.args[1] for record in caplog.records if record.args] == [str(finding)]
    lines = str(summary).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100


def test_too_few_greedy_returns_hide_no_collapse():
    windows = {"timestep": STEPS, "return": np.array(RISE_AND_FALL)}
    greedy = {"timestep": STEPS[:2], "return": np.array([500, 500])}
    assert [finding.kind for finding in findings(windows, greedy)] == ["collapse"]


def test_a_resumed_run_can_collapse_from_its_first_point():
    windows = {"timestep": 5_000 + STEPS, "return": np.array([500, 490] + [20] * 8)}
    assert [finding.timestep for finding in findings(windows)] == [5_300]


@pytest.mark.parametrize(
    ("ending", "collapses_at"),
    [
        ([14, 29, 43, 82, 119], []),
        ([10] * 12 + [119, 110, 105], []),
        ([10] * 24 + [200, 210, 10, 10, 10, 195, 205, 200], []),
        ([10, 30, 119, 110, 55], []),
        ([119, 110, 12, 10, 11], [2_300]),
    ],
)
def test_a_collapse_comes_after_its_peak_and_lasts(ending, collapses_at):
    returns = np.array([22, 20] + [10] * 18 + ending, dtype=float)
    windows = {"timestep": 100 * np.arange(1, len(returns) + 1), "return": returns}
    assert [finding.timestep for finding in findings(windows)] == collapses_at
