"""The rules, on made-up histories whose truth is known, and on real runs."""

import inspect
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from environments import Noise
from histories import FLAT, RISE, RISE_AND_FALL, history_of
from interference_monitor import History
from interference_monitor.diagnosis import Cause, summarise
from interference_monitor.diagnosis.alarms import new_findings
from interference_monitor.results.episodes import grouped
from interference_sb3 import ForgettingCallback, InterferenceCallback
from runs import ALGORITHMS, CRITICS, small

STEPS = np.arange(1, 11) * 1_000
Q_LEARNING = {"algorithm": "DQN", "exploration_fraction": "0.1", "tau": "1.0"}
Q_LEARNING |= {"target_update_interval": "250"}


def evaluations(returns, first=1_000):
    history = History()
    for row, mean in enumerate(returns):
        history.add_evaluation(
            {"timestep": first + 1_000 * row, "return": mean, "stderr/return": 5}
        )
    return history


def kinds(*args, greedy=None, **options):
    return [f.kind for f in summarise(history_of(*args, **options), greedy).findings]


@pytest.mark.parametrize("episodes", [0, 5, 200])
@pytest.mark.parametrize("offset", [0, -500, 1e9])
@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        (RISE, []),
        (RISE_AND_FALL, ["collapse"]),
        ([20, 200, 400, 410, 30, 30, 400, 410, 400, 405], ["setback"]),
        ([20, 200, 400, 410, 405, 300, 290, 300, 310, 300], []),
        ([20, 50, 50, 20, 200, 400, 410, 405, 400, 410], []),
        ([60, 50] + [10] * 8, ["no_learning"]),
        (FLAT, ["no_learning"]),
    ],
)
def test_the_course_of_the_return(returns, expected, offset, episodes):
    assert kinds(np.add(returns, offset), episodes=episodes, noise=3) == expected


def test_a_fall_is_dated_and_quoted():
    (finding,) = summarise(history_of(RISE_AND_FALL, noise=0)).findings
    assert 6_000 < finding.timestep <= 6_500
    assert re.search(r"fell from 4[01]\d.* at timestep [45],\d+ to 25 ", finding.evidence)


def test_a_collapse_is_told_from_the_last_time_at_the_top():
    returns = [20, 200, 400, 400, 20, 20, 400, 400, 400, 100, 100, 100]
    (finding,) = summarise(history_of(returns, noise=0)).findings
    assert re.search(r"fell from 400 at timestep [89],\d+ to 100 ", finding.evidence)


def test_the_same_means_are_noise_where_episodes_differ_widely():
    returns = [0, 0, 60, 60, 60, 60, 25, 25, 25, 25]
    assert kinds(returns, noise=5) == ["collapse"]
    assert "collapse" not in kinds(returns, noise=100)


def test_a_quick_rise_of_a_few_long_episodes_can_be_lost():
    returns = [*[25.0] * 50, *[40.0] * 25, 80, 120, 150, 100, 130, 340, 420, 500, *[9.0] * 2_000]
    history = history_of([np.nan] * 24, episodes=0)
    episodes = list(zip(np.cumsum(returns), returns, strict=True))
    for window in range(24):
        history.add_episodes(grouped([e for e in episodes if e[0] // 1_000 == window], 10 * window))
    assert [finding.kind for finding in summarise(history).findings] == ["collapse"]


@pytest.mark.parametrize(("chance", "episodes"), [(0.5, 4), (0.5, 40), (0.03, 40)])
def test_a_rare_success_rarely_looks_like_a_fall(chance, episodes):
    def wins(rng, chance, count):
        return 1.0 * (rng.random(count) < chance)

    chances = [0, 0] + [chance] * 38
    found = [kinds(chances, noise=wins, episodes=episodes, seed=seed) for seed in range(40)]
    assert not [run for run in found if {"setback", "collapse"} & set(run)]


def test_a_slow_learner_is_healthy():
    assert kinds(np.linspace(20, 30, 10), noise=10) == []


def test_a_trained_policy_need_not_rise_and_can_be_lost_after_one_episode():
    def first_is_good(_, mean, count):
        return np.append(mean, np.full(count - 1, 9.0))

    assert kinds([400] * 10, was_pretrained=True) == []
    assert kinds([300] + [9] * 9, noise=first_is_good, was_pretrained=True) == ["collapse"]
    assert kinds([300] + [9] * 9, noise=first_is_good) == ["no_learning"]


def test_a_resumed_run_counts_as_trained():
    history = history_of([0] * 5 + [500, 490] + [20] * 8, was_pretrained=None).since(5_000)
    assert [finding.kind for finding in summarise(history).findings] == ["collapse"]


def test_greedy_returns_overrule_training_returns_if_they_cover_the_fall():
    assert kinds(RISE_AND_FALL, greedy=evaluations([500] * 10)) == []
    assert kinds(RISE_AND_FALL, greedy=evaluations([500] * 2)) == ["collapse"]
    assert kinds(RISE, greedy=evaluations(RISE_AND_FALL)) == ["collapse"]
    assert kinds(RISE, greedy=evaluations([400, 20, 30, 90, 200, 400], first=0)) == []


def test_one_good_evaluation_counts_if_its_loss_was_held():
    assert kinds(RISE, greedy=evaluations([9, 140, 150, 500, 110, 120, 500, 500])) == ["setback"]
    assert kinds(RISE, greedy=evaluations([9, 90, 100, 500, 110, 500, 500, 500])) == []
    assert kinds(RISE, greedy=evaluations([9, 9, 250, 9, 9, 9, 500, 500])) == []


def test_what_was_raised_is_never_called_healthy():
    fallen = history_of([20, 80, 80, 80, 80, 20, 20], noise=1)
    new_findings(fallen, None, has_ended=True)
    raised = json.loads(json.dumps(fallen.info.raised))
    assert kinds(RISE, raised=raised) == ["setback"]
    assert kinds(FLAT, raised=raised, was_pretrained=True) == ["collapse"]

    earlier = {"timestep": 0, "evidence": "it was flat."}
    assert kinds(FLAT, raised={"no_learning": earlier}, was_pretrained=True) == ["no_learning"]
    assert kinds(RISE, raised={"no_learning": earlier}, was_pretrained=True) == []

    callback = InterferenceCallback(window=100)
    small(env=Noise()).learn(300, callback)
    history = callback.history
    history.add_episodes(grouped([(300 + step, 99.0) for step in range(99)], 99))
    assert summarise(history).status == "healthy"
    resumed = history.since(0)
    resumed.add_episodes(grouped([(step, 22.0) for step in range(3_000)], 0))
    resumed.describe(was_pretrained=True, timestep=3_000)
    assert summarise(resumed).verdict.startswith("Not judged: the policy came trained")
    history.describe(raised={"dying_units": earlier})
    assert summarise(history).status == "recovered"
    assert summarise(history).verdict.startswith("Recovered from dying units")


def test_a_task_that_is_lost_while_another_is_learned_calls_for_rehearsal():
    history = history_of(RISE, was_pretrained=True, setup={"algorithm": "PPO"})
    (finding,) = summarise(history, evaluations([325] + [9] * 10, first=0)).findings
    assert (finding.kind, finding.blames) == ("collapse", Cause.OTHER_TASK)
    assert "RehearsalCallback" in str(finding.change)


AT_REST = {"actor/drift": [0.3] + [0.001] * 9, "actor/variety": 0.4}
NARROW = AT_REST | {"actor/variety": 0.005, "actor/saturation": 0}
RARE = {"exploration": 0.05, "td_error/median": 0.5, "td_error/rare": 45}


@pytest.mark.parametrize(
    ("returns", "columns", "expected"),
    [
        (RISE, {"q": STEPS / 20, "q_low": 0, "q_high": 100}, ["divergence"]),
        (RISE, {"q": 150, "q_low": 0, "q_high": 100}, []),
        (RISE, {"q": 0.4, "q_low": -0.1, "q_high": 0}, []),
        (RISE, {"q": 1e9, "tail": 1e12, "stderr/tail": 1}, []),
        (RISE, {"ent_coef": 2.0 ** np.arange(10), "reward_size": 1}, ["divergence"]),
        (RISE, {"ent_coef": 2.0 ** np.arange(10), "reward_size": 40}, []),
        (RISE, {"dormant/a": 0.4, "dormant/b": [0.3] * 4 + [0.97] * 6}, ["dying_units"]),
        (RISE, {"dormant/a": [0.97] * 4 + [0.3] * 6}, []),
        (RISE, {"input_size": [1] * 3 + [5e3] * 7}, ["bad_scale"]),
        (RISE, {"input_size": 255, "reward_size": 1e-4}, []),
        (FLAT, {"input_size": 255}, ["bad_scale", "no_learning"]),
        (FLAT, {"reward_size": 1e-4}, ["bad_scale", "no_learning"]),
        (FLAT, {"reward_size": 0}, ["no_learning"]),
        (RISE, AT_REST | {"actor/spread": 0}, []),
        (RISE, AT_REST | {"actor/saturation": 1}, []),
        (RISE, AT_REST | {"actor/variety": 0}, ["stuck_policy"]),
        (RISE, NARROW | {"actor/spread": 0.3}, ["stuck_policy"]),
        (RISE, NARROW | {"actor/spread": 0.002}, []),
        (FLAT, AT_REST | {"actor/saturation": 1}, ["stuck_policy", "no_learning"]),
        (FLAT, AT_REST | {"actor/drift": [0.3] + [0] * 9}, ["stuck_policy", "no_learning"]),
        (FLAT, {"actor/drift": 0, "actor/variety": 0}, ["no_learning"]),
        (RISE_AND_FALL, AT_REST | {"actor/spread": 0}, ["stuck_policy", "collapse"]),
        (RISE, RARE, []),
        (RISE, RARE | {"policy_churn": 0.15}, ["ignored_errors"]),
        (RISE_AND_FALL, RARE, ["ignored_errors", "collapse"]),
        (RISE_AND_FALL, RARE | {"td_error/rare": 3}, ["collapse"]),
    ],
)
def test_signals(returns, columns, expected):
    assert kinds(returns, columns) == expected


def test_a_fall_counts_while_exploration_shrinks_but_not_if_it_grew():
    assert kinds(RISE_AND_FALL, {"exploration": np.linspace(1, 0.05, 10)}) == ["collapse"]
    assert kinds(RISE_AND_FALL, {"exploration": [0.05] * 6 + [1] * 4}) == []


def test_q_above_its_bound_is_quoted_with_the_fall_that_follows():
    columns = {"q": [90] * 5 + [108] + [60] * 4, "q_low": 0, "q_high": 100}
    (finding,) = summarise(history_of(RISE_AND_FALL, columns, noise=0)).findings
    assert "mean Q was 108, above the 100" in finding.evidence


PPO = {"algorithm": "PPO", "clip_range": "0.2", "gae_lambda": "0.95"}


@pytest.mark.parametrize(
    ("setup", "cause", "code"),
    [
        (PPO, Cause.FORGETTING, "from interference_sb3.steady import PPO"),
        (PPO | {"remedies": "()", "learning_rate": "0.003"}, Cause.FORGETTING, "rate=0.001)"),
        (PPO | {"learning_rate": "0.03"}, Cause.HIGH_RATE, "PPO(..., learning_rate=0.0003)"),
        (PPO | {"learning_rate": "0.03", "optimizer_class": "SGD"}, Cause.FORGETTING, "steady"),
        (PPO | {"learning_rate": "1e-06"}, Cause.LOW_RATE, "learning_rate=0.0003"),
        (PPO | {"n_epochs": "80"}, Cause.LOOSE_UPDATES, "n_epochs=10"),
        (PPO | {"ent_coef": "1.0", "gamma": "0.5"}, Cause.SHORT_HORIZON, "gamma=0.99, ent_coef=0"),
        (Q_LEARNING | {"target_update_interval": "10000"}, Cause.SLOW_TARGET, "interval=250"),
        ({"algorithm": "TQC", "tau": "0.005", "learning_rate": "0.003"}, Cause.FORGETTING, "TQC"),
    ],
)
def test_a_setting_is_blamed_only_in_a_sick_run(setup, cause, code):
    assert not summarise(history_of(RISE, setup=setup)).findings
    summary = summarise(history_of(RISE_AND_FALL, setup=setup))
    assert summary.cause is cause
    assert code in dict(summary.rows())["Change"]
    assert summary.verdict.endswith(f"Likely cause: {cause.value}.")


@pytest.mark.parametrize(
    ("setup", "code"),
    [
        (PPO | {"ent_coef": "0.0", "remedies": "", "normalised": "True"}, "ent_coef=0.01"),
        (
            PPO | {"ent_coef": "0.05", "remedies": "", "normalised": "True"},
            "total_timesteps=30_000",
        ),
        (Q_LEARNING | {"remedies": ""}, "exploration_fraction=0.5"),
        (Q_LEARNING | {"remedies": "", "exploration_fraction": "0.9"}, "total_timesteps=30_000"),
    ],
)
def test_more_exploration_is_never_less(setup, code):
    (finding,) = summarise(history_of(FLAT, noise=0, setup=setup)).findings
    assert str(finding.change).endswith(f"(..., {code})")


def test_a_loaded_model_keeps_its_weights():
    setup = PPO | {"algorithm": "MaskablePPO", "learning_rate": "0.1"}
    history = history_of(RISE_AND_FALL, setup=setup, was_pretrained=True, was_loaded=True)
    change = summarise(history).findings[0].change
    assert str(change) == "model = MaskablePPO.load(..., learning_rate=0.0003)"


def test_a_vecnormalize_that_is_there_is_replaced():
    history = history_of(RISE, {"input_size": 1e5}, setup=PPO | {"normalised": "True"})
    names = {"vec_env": VecNormalize(make_vec_env(Noise), norm_obs=False, norm_reward=False)}
    exec(str(summarise(history).findings[0].change), names)
    assert np.abs(names["vec_env"].reset()).max() < 0.1
    assert not names["vec_env"].norm_reward


def test_no_setting_is_blamed_beside_bad_data():
    incidents = {"bad_data": {"timestep": 700, "field": "rewards"}}
    history = history_of(FLAT, setup=PPO | {"learning_rate": "0.1"}, incidents=incidents)
    assert not summarise(history).findings[0].change.arguments


def test_a_plain_loop_gets_advice_and_no_code():
    (finding,) = summarise(history_of(RISE_AND_FALL)).findings
    assert (finding.advice, finding.change) == ("Lower the learning rate.", None)


def test_one_story_gives_its_advice_once():
    columns = {"reward_size": 1e4, "dormant/a": 0.9}
    summary = summarise(history_of(RISE_AND_FALL, columns, setup=PPO | {"gamma": "0.9"}))
    assert [f.kind for f in summary.findings] == ["bad_scale", "dying_units", "collapse"]
    assert (
        summary.verdict == "Dying units from timestep 1,000, and collapse. Likely cause: bad scale."
    )
    assert str(summary).count("vec_env = VecNormalize(vec_env, norm_obs=False, gamma=0.9)") == 1


def raised_at(returns):
    """The window in which each kind is raised."""
    raised, when = {}, {}
    for length in range(1, len(returns) + 1):
        history = history_of(returns[:length], raised=raised)
        for finding in new_findings(history, None, has_ended=length == len(returns)):
            assert when.setdefault(finding.kind, length) == length
        raised = history.info.raised
    return when


def test_a_fall_is_a_collapse_after_a_fifth_of_the_run_and_a_setback_once_it_is_made_up():
    top = RISE + [400] * 10
    assert raised_at(top + [20] * 10) == {"collapse": 25}
    assert raised_at(top + [20] * 3 + [400] * 7) == {"setback": 24}
    assert raised_at(top + [20] * 7 + [400] * 3) == {"collapse": 25, "setback": 29}
    assert raised_at(top + [20] * 2) == {"collapse": 22}
    assert raised_at(FLAT + RISE) == {}
    assert raised_at(FLAT + FLAT) == {"no_learning": 20}


def test_the_summary_takes_greedy_returns_from_the_same_model():
    callback, greedy = InterferenceCallback(), ForgettingCallback("CartPole-v1", eval_freq=10_000)
    small().learn(50, callback=[callback, greedy])
    for step, value in zip(STEPS, RISE_AND_FALL, strict=True):
        greedy.history.add_evaluation({"timestep": step, "return": value})
    assert "the greedy return fell from 407.5" in callback.summary().findings[-1].evidence


def test_a_real_divergence_is_reported_once_as_it_happens(caplog):
    callback = InterferenceCallback()
    model = DQN("MlpPolicy", "CartPole-v1", 1e-3, target_update_interval=1, seed=0)
    model.learn(2_400, callback=callback).learn(400, callback=callback, reset_num_timesteps=False)
    summary = callback.summary()
    finding = summary.findings[0]
    assert (finding.kind, summary.cause) == ("divergence", Cause.FAST_TARGET)
    assert finding.timestep < 2_000 < model.num_timesteps == 2_800
    assert "allow only 0 to 100" in finding.evidence
    assert caplog.text.count(str(finding)) == caplog.text.count("Divergence") == 1
    lines = str(summary).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100


@given(
    st.lists(st.sampled_from([0, 9, 500, -1e30, 1e-9, np.nan]), min_size=1, max_size=12),
    st.sampled_from([0, 1, 7]),
    st.sampled_from([True, False, None]),
)
def test_any_course_can_be_judged(returns, episodes, was_pretrained):
    history = history_of(returns, noise=0, episodes=episodes, was_pretrained=was_pretrained)
    for greedy in (None, evaluations(returns[::-1], first=0)):
        summary = summarise(history, greedy)
        assert "nan" not in str(summary).split()
        assert all(0 <= finding.timestep <= history.info.timestep for finding in summary.findings)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_change_names_only_arguments_that_the_algorithm_has(algorithm):
    callback = InterferenceCallback()
    small(algorithm, Noise(continuous=algorithm in CRITICS)).learn(1, callback=callback)
    setup, known = callback.history.info.setup, inspect.signature(algorithm).parameters
    for returns in (FLAT, RISE_AND_FALL):
        change = summarise(history_of(returns, noise=0, setup=setup)).findings[0].change
        assert change.arguments.keys() <= known.keys()
    short = summarise(history_of(FLAT, setup=setup, longest_iteration=0)).findings[0]
    assert short.change.arguments.keys() <= known.keys()


@pytest.mark.parametrize("kind", ["vector", "image", "discrete", "dict"])
def test_a_change_fits_the_observations(kind):
    callback = InterferenceCallback()
    model = small(A2C, Noise(kind)).learn(1, callback=callback)
    setup = callback.history.info.setup
    normalising = summarise(history_of(FLAT, noise=0, setup=setup)).findings[0].change
    names = {"vec_env": model.get_env()}
    exec("\n".join(normalising.imports + normalising.lines), names)
    assert names["vec_env"].norm_obs == (kind in ("vector", "dict"))
    assert type(model.policy)(names["vec_env"].observation_space, model.action_space, lambda _: 1)

    incidents = {"bad_data": {"timestep": 1, "field": "observations"}}
    names = {"env": Noise(kind)}
    exec(str(summarise(history_of(setup=setup, incidents=incidents)).findings[0].change), names)
    assert names["env"].reset(seed=0)[0] in Noise(kind).observation_space
