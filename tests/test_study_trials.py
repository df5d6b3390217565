"""The trials that studies come with."""

import numpy as np
import pytest

from interference_monitor import measures, read_record
from interference_monitor.cli import main
from interference_monitor.studies.workers import run_trial
from interference_sb3 import FQI, ForgettingCallback, InterferenceCallback
from interference_sb3.studies.setups import Setup


def test_the_default_trial_scores_what_a_plain_run_measures(study):
    study.spec.write_text(
        "seeds = [3]\n[settings]\nenv = 'CartPole-v1'\nalgorithm = 'FQI'\ntimesteps = 800\n"
        "recipe = 'both'\nevaluation.eval_freq = 100\npolicy_kwargs.net_arch = [16]"
    )
    main(study.arguments)
    (row,) = study.rows()
    monitor, greedy = InterferenceCallback.paper(), ForgettingCallback("CartPole-v1", eval_freq=100)
    model = FQI("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [16]}, seed=3, device="cpu")
    model.learn(800, [monitor, greedy])
    updates, returns = monitor.history.updates, greedy.history.evaluations["return"]
    late = updates["timestep"] > 400
    iterations = updates["timestep"][late] // 200
    tails = [measures.tail_mean(updates["interference"][late][iterations == k]) for k in (2, 3, 4)]
    expected = {"return": returns[5:].mean(), "interference": max(tails)}
    expected["forgetting"] = max(returns[:k].max() - returns[k] for k in range(5, 9))
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected, rel=1e-5)
    # The past is so short that both recipes measure all of it.
    assert float(row["default/squared_td_error"]) == pytest.approx(
        float(row["squared_td_error"]), rel=0.2
    )
    assert read_record(next(study.out.glob("runs/*/seed-3"))).info.updates == 700
    assert read_record(next(study.out.glob("runs/*/seed-3")), "default").info.updates == 700
    assert "Greedy return" in (study.out / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("algorithm", "env"), [("PPO", "CartPole-v1"), ("SAC", "Pendulum-v1")])
def test_the_default_trial_runs_other_algorithms(algorithm, env):
    values = {"algorithm": algorithm, "env": env, "timesteps": 128, "policy_kwargs.net_arch": [8]}
    values |= {"evaluation.eval_freq": 64, "policy_kwargs.activation_fn": "ELU"}
    values |= {"n_steps": 64} if algorithm == "PPO" else {"train_freq": [2, "step"]}
    result, files = run_trial("interference_sb3.studies:train", values, 0)
    assert (result.status, result.error) == ("finished", None)
    assert {"return", "forgetting", "interference"} <= result.figures.keys()
    assert "interference.1.jsonl" in files


def test_a_policy_that_turns_to_nan_has_diverged_not_failed():
    values = {"algorithm": "PPO", "env": "CartPole-v1", "timesteps": 256, "n_steps": 64}
    result, _ = run_trial("interference_sb3.studies:train", values | {"learning_rate": 1e30}, 0)
    assert result.status == "diverged"


def test_a_study_can_ask_for_apis_paper_form():
    common = {"env": "CartPole-v1", "timesteps": 9, "policy_kwargs": {"net_arch": [4]}}
    assert not Setup(0, algorithm="API", **common).model.paper
    assert Setup(0, algorithm="API", paper=True, **common).model.paper
    assert type(Setup(0, algorithm="FQI", paper=True, **common).model) is FQI


def test_seeds_share_no_environments():
    first, second = (Setup(n, env="CartPole-v1", timesteps=9, n_envs=3).model.env for n in (0, 1))
    assert len(np.unique([*first.reset(), *second.reset()], axis=0)) == 6


def test_without_chance_the_measure_is_the_true_change_for_fqi():
    values = {"env": "CliffWalking-v1", "algorithm": "FQI", "timesteps": 420}
    result, _ = run_trial("interference_sb3.studies:compare_with_truth", values, 0)
    assert result.figures["td/rank_correlation"] > 0.999
    assert result.figures["alignment/rank_correlation"] > 0.9
