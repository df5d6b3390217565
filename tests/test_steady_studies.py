"""The steady algorithms in studies and in RL Zoo."""

import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import rl_zoo3
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.utils import LinearSchedule

from interference_monitor.studies.spec import read_spec
from interference_sb3 import steady, studies, zoo
from interference_sb3.studies import steadiness
from interference_sb3.studies.pairs import PAIRS, Pair

SPECS = Path(studies.__file__).with_name("specs")


def test_a_study_takes_steady_algorithms_and_their_remedies(tmp_path):
    given = {"env": "CartPole-v1", "timesteps": 200, "algorithm": "steady.A2C", "n_steps": 8}
    given |= {"normalize": True, "remedies": ["hold"], "evaluation": {"eval_freq": 100}}
    given["monitor"] = {"measure_every": 1}
    figures = studies.train(seed=0, folder=tmp_path, **studies.train.check(given))
    assert figures["return"] > 0
    assert figures["interference"] is not None
    with pytest.raises(ValueError, match="Did you mean `n_steps`"):
        studies.train.check(given | {"n_step": 8})
    with pytest.raises(ValueError, match="must list some of"):
        studies.train.check(given | {"remedies": ["multi_step"]})


def test_the_built_in_study_has_both_arms_of_every_pair():
    specs = {path.stem: read_spec(path, "interference_sb3:x") for path in SPECS.glob("steady*")}
    runs = {(s.values["pair"], s.values["arm"]) for s in specs["steady"].settings}
    assert runs == {(pair, arm) for pair in PAIRS for arm in ("stock", "steady")}


@pytest.mark.parametrize("rate", [3e-3, LinearSchedule(3e-3, 0, 1)])
@pytest.mark.parametrize(
    ("arm", "first", "decays"),
    [("stock", 3e-3, 0), ("third-rate", 1e-3, 0), ("linear-decay", 3e-3, 1)],
)
def test_the_controls_change_only_the_rate(rate, arm, first, decays):
    changes = steadiness._changes(Pair("PPO", "", 1, {"learning_rate": rate}), arm, "")
    assert changes["algorithm"] == "stable_baselines3:PPO"
    schedule = changes["learning_rate"]
    assert callable(schedule) == bool(decays or callable(rate))
    assert (schedule(1) if callable(schedule) else schedule) == pytest.approx(first)


def test_the_best_checkpoint_is_the_one_that_scored_best(tmp_path, monkeypatch):
    settings = {"learning_rate": 0.03, "normalize": True, "n_envs": 2}
    monkeypatch.setitem(PAIRS, "tiny", Pair("A2C", "CartPole-v1", 400, settings, episodes=3))
    # On the evaluations' own episodes, the checkpoint must repeat the best score.
    monkeypatch.setattr(
        steadiness,
        "_fresh_return",
        lambda model, _: (
            steadiness.GreedyRollouts("CartPole-v1", 3).returns(model, 0, 1, False, 500).mean()
        ),
    )
    runs = [studies.compare(seed=s, folder=tmp_path, pair="tiny", arm="stock") for s in range(3)]
    assert all(run["checkpoint_return"] == run["best_return"] for run in runs)
    assert any(run["final_return"] < run["best_return"] for run in runs)
    monitored = studies.compare(
        seed=0, folder=tmp_path, pair="tiny", without="hold", monitored=True
    )
    assert monitored["interference"] >= 0
    assert 0 <= monitored["churn"] <= 1


def test_the_pixel_task_can_be_solved_from_its_picture():
    env = gymnasium.make(PAIRS["dqn-pixels"].env)
    check_env(env.unwrapped, skip_render_check=True)
    (picture, _), score = env.reset(seed=0), 0
    for _ in range(50):
        walker, goal = (np.argwhere(picture[0] == shade)[0] for shade in (255, 128))
        axis = int(walker[0] == goal[0])
        picture, reward, *_ = env.step(2 * axis + int(goal[axis] > walker[axis]))
        score += reward
    assert score >= 50 // 8


def test_the_zoo_launcher_trains_and_plays_a_steady_class(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["zoo"])
    for name in [*rl_zoo3.ALGOS, *zoo.ALGORITHMS]:  # so that they are put back
        monkeypatch.setitem(rl_zoo3.ALGOS, name, rl_zoo3.ALGOS.get(name))
    options = ["--steady", "--algo", "ppo", "--env", "CartPole-v1", "-n", "600", "-f", "logs"]
    zoo.main(["train", *options, "--eval-freq", "-1", "-params", "n_epochs:1"])
    model = steady.PPO.load(next(tmp_path.glob("logs/ppo/*/CartPole-v1.zip")))
    assert (model.remedies, model.gae_lambda) == (steady.PPO.all_remedies, 0.8)
    zoo.main(["enjoy", *options, "--no-render"])
    assert "Mean reward" in capsys.readouterr().out
