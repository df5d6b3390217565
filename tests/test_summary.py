"""What the summary says of real runs, and what is raised while they train."""

import contextlib

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks.findings.recipe import Setup
from environments import Noise
from interference_monitor import read_record
from interference_monitor.diagnosis import summarise
from interference_sb3 import ForgettingCallback, InterferenceCallback
from runs import DenseExtractor, Every, events, small


class Spoiled(gymnasium.Wrapper):
    """Passes each step's observation and reward through `spoil`, with the step's number."""

    def __init__(self, spoil, env=None):
        super().__init__(env or Noise())
        self._spoil, self._count = spoil, 0

    def step(self, action):
        seen, reward, *rest = super().step(action)
        self._count += 1
        return *self._spoil(self._count, seen, reward), *rest


def kinds(callback):
    return [finding.kind for finding in callback.summary().findings]


def test_the_summary_opens_with_the_run():
    callback = InterferenceCallback.paper(window=50)
    small(env=Spoiled(lambda count, seen, pay: (seen, pay + count / 99)), gamma=0.5).learn(
        500, callback=callback
    )
    windows, (verdict, *lines) = callback.history.windows, str(callback.summary()).splitlines()
    assert verdict == "Healthy: no fall or other fault was found in 500 timesteps."
    first, best, last = windows["return"][0], windows["return"].max(), windows["return"][-1]
    assert f"{first:.4g} at first, {best:.4g} at best" in lines[0]
    assert f"{last:.4g} at last" in lines[0]
    text = " ".join(" ".join(lines).split())
    assert (
        f"{windows['q'][-1]:.4g}, where rewards and gamma allow {windows['q_low'][-1]:.3g}" in text
    )
    assert f"changes {windows['policy_churn'][-2:].mean():.1%} of the greedy actions" in text
    assert callback.history.info.block_weights == [4 * 16 + 17 * 16, 17 * 3]
    assert lines[-1].split()[:4] == ["Measured", "240", "of", "240"]


@pytest.mark.parametrize(
    ("env", "window", "reason"),
    [
        (lambda: DummyVecEnv([Noise]), 10, "VecMonitor"),
        (lambda: gymnasium.make("CartPole-v1"), 50, "too short, with only"),
        (Noise, 10, "has not risen"),
    ],
)
def test_a_run_that_cannot_be_judged_says_so(env, window, reason):
    callback = InterferenceCallback(window=window)
    small(env=env()).learn(100, callback=callback)
    assert callback.summary().verdict.startswith("Not judged")
    assert reason in callback.summary().verdict


@pytest.mark.parametrize("algorithm", [DQN, PPO])
@pytest.mark.parametrize("size", [2, None])
@pytest.mark.parametrize("field", ["observations", "rewards"])
def test_bad_data_is_named_with_its_step_before_what_it_causes(algorithm, field, size, tmp_path):
    def spoil(count, seen, reward):
        factor = np.nan if count == 75 else 1
        return (seen * factor, reward) if field == "observations" else (seen, reward * factor)

    callback = InterferenceCallback(reservoir_size=size)
    model = small(algorithm, Spoiled(spoil, gymnasium.make("Acrobot-v1")), tensorboard_log=tmp_path)
    try:
        model.learn(200, callback=callback)
    except ValueError, RuntimeError:  # PPO cannot draw an action from NaN.
        callback.close()
    for summary in (callback.summary(), summarise(read_record(next(tmp_path.iterdir())))):
        cause, *others = summary.findings
        assert (cause.kind, cause.timestep) == ("bad_data", 75)
        assert field in cause.evidence
        assert all(finding.timestep >= 75 for finding in others)
        assert all(finding.blames == "bad data" for finding in others)


class Shrinking(DenseExtractor):
    def forward(self, observations):
        return super().forward(observations / 1e5)


@pytest.mark.parametrize("algorithm", [DQN, PPO, SAC])
def test_the_scale_is_that_which_reaches_the_network(algorithm):
    def findings(wrap=lambda env: env, inputs=1e5, rewards=1, **settings):
        def env():
            inner = Noise(continuous=algorithm is SAC)
            return Spoiled(lambda _, seen, reward: (seen * inputs, reward * rewards), inner)

        callback = InterferenceCallback()
        small(algorithm, wrap(make_vec_env(env)), **settings).learn(48, callback=callback)
        return " ".join(str(f) for f in callback.summary().findings if f.kind == "bad_scale")

    assert "inputs of size" in findings()
    assert "rewards of size" in findings(inputs=1, rewards=1e4)
    assert not findings(VecNormalize, rewards=1e4)
    assert not findings(policy_kwargs={"features_extractor_class": Shrinking})


@pytest.mark.parametrize(("algorithm", "n_envs"), [(PPO, 1), (PPO, 3), (A2C, 2)])
def test_a_callbacks_bonus_widens_the_range_of_values(algorithm, n_envs):
    class Bonus(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_end(self):
            buffer, loop = self.model.rollout_buffer, self.locals
            buffer.rewards += 4
            buffer.compute_returns_and_advantage(loop["values"], loop["dones"])

    callback = InterferenceCallback()
    small(algorithm, make_vec_env("CartPole-v1", n_envs)).learn(96, callback=[callback, Bonus()])
    assert callback.history.windows["q_high"][-1] == pytest.approx(500, rel=1e-3)


def test_sacs_entropy_coefficient_is_a_signal():
    callback = InterferenceCallback()
    small(SAC, "Pendulum-v1", ent_coef=0.3).learn(40, callback=callback)
    np.testing.assert_allclose(callback.history.windows["ent_coef"], 0.3, rtol=1e-6)


@pytest.mark.parametrize("resets", [False, True])
def test_a_loaded_model_that_explores_anew(resets, tmp_path):
    small().learn(100).save(tmp_path / "model")
    model, callback = (
        DQN.load(tmp_path / "model", gymnasium.make("CartPole-v1")),
        InterferenceCallback(),
    )
    model.learn(30, callback=callback, reset_num_timesteps=resets)
    assert kinds(callback) == ["started_over"] * resets
    assert ("from 5% back to 100%" in " ".join(str(callback.summary()).split())) == resets


@pytest.mark.parametrize("keeps_statistics", [False, True])
def test_a_loaded_model_without_its_statistics(keeps_statistics, tmp_path):
    trained = small(A2C, VecNormalize(make_vec_env("CartPole-v1", 2))).learn(32)
    trained.save(tmp_path / "model")
    env = trained.get_env() if keeps_statistics else VecNormalize(make_vec_env("CartPole-v1", 2))
    callback = InterferenceCallback()
    A2C.load(tmp_path / "model", env).learn(32, callback, reset_num_timesteps=False)
    assert kinds(callback) == ["started_over"] * (not keeps_statistics)
    assert ("VecNormalize.load" in str(callback.summary())) != keeps_statistics


def test_a_trained_actor_that_warms_up_again():
    model, callback = small(SAC, "Pendulum-v1").learn(24), InterferenceCallback()
    model.learning_starts = 10_000
    model.learn(5, callback)
    assert "back to 100% random actions" in callback.summary().findings[0].evidence


def test_a_dead_actor_is_raised_while_it_trains_and_can_end_the_run():
    model = small(TD3, Noise(continuous=True), train_freq=16, gradient_steps=1)
    model.actor.mu[-2].bias.data.fill_(50)
    callback = InterferenceCallback(window=200, stop_on="stuck_policy", measure_every=1)
    model.learn(5_000, callback)
    assert model.num_timesteps < 3_000
    assert "100% of the actions are at a bound" in callback.summary().findings[0].evidence


def rise_and_fall(count, seen, _):
    return seen, 1 + 50 * (100 < count < 300) + 50 * (count > 600)


def test_a_collapse_is_raised_once_while_training_and_ends_as_a_setback(tmp_path, caplog):
    env = Spoiled(rise_and_fall, gymnasium.make("Acrobot-v1", max_episode_steps=10))
    callback = InterferenceCallback(window=40)
    small(env=env, tensorboard_log=tmp_path).learn(800, callback=callback)
    assert [message.split()[1] for message in caplog.messages] == ["Collapse", "Setback"]
    (event,) = events(tmp_path / "DQN_1").Tensors("interference/findings/collapse/text_summary")
    assert 300 < event.step < 600
    assert kinds(callback) == ["setback"]
    assert str(summarise(read_record(tmp_path / "DQN_1"))) == str(callback.summary())


def test_stop_on_ends_learn_at_the_named_kinds_only():
    def run(stop_on):
        env = Spoiled(rise_and_fall, gymnasium.make("Acrobot-v1", max_episode_steps=10))
        callback = InterferenceCallback(window=40, stop_on=stop_on)
        return small(env=env).learn(700, callback=callback), callback

    assert run("divergence")[0].num_timesteps == 700
    model, callback = run(["bad_data", "collapse"])
    stopped_at = model.num_timesteps
    assert 300 < stopped_at < 600
    assert f"ended training at timestep {stopped_at}, for collapse" in str(callback.summary())
    model.learn(100, callback=callback, reset_num_timesteps=False)
    assert model.num_timesteps >= stopped_at + 100
    with pytest.raises(ValueError, match=r"takes bad_data.*'crash'"):
        InterferenceCallback(stop_on="crash")


def test_stop_on_ends_an_on_policy_run_at_the_next_step():
    callback = InterferenceCallback(stop_on="bad_data", window=1_000)

    def spoil(model):
        if model.num_timesteps == 70:
            callback._watch.report("bad_data", 70, field="rewards")

    assert small(A2C).learn(200, callback=[Every(1, spoil), callback]).num_timesteps == 70


def test_a_task_that_is_lost_before_the_first_window_shows():
    model = small(A2C, policy_kwargs={"net_arch": []}, learning_rate=0.0)
    balancing = torch.tensor([[0, 0, 0, 0], [0, 0, 100.0, 100.0]])
    model.policy.action_net.weight.data[:], model.policy.action_net.bias.data[:] = balancing, 1
    greedy = ForgettingCallback(
        "CartPole-v1", eval_freq=100, n_eval_episodes=3, max_episode_steps=99
    )
    callback = InterferenceCallback(window=100)
    spoil = Every(1, lambda model: model.policy.action_net.weight.data.copy_(-balancing))
    model.learn(300, callback=[callback, greedy, spoil])
    assert greedy.forgetting > 80
    assert "greedy return fell from 99 at timestep 0 to" in callback.summary().findings[-1].evidence


@pytest.mark.parametrize("fault", [{"gap": "reward"}, {"inputs": 1e5}, {"learning_rate": 1e-9}])
def test_the_pasted_change_runs_and_removes_the_finding(fault):
    settings = {"n_steps": 25, "learning_rate": 3e-3, "gamma": 0.9}
    setup = Setup("A2C", "point", 2_400, 4, settings).but(**fault)

    def summary(change=""):
        (model, arguments), callback = setup.start(0, change), InterferenceCallback()
        with contextlib.suppress(ValueError):  # A2C cannot draw an action from NaN.
            model.learn(**arguments, callback=callback)
        return callback.summary()

    sick = summary()
    assert sick.cause in ("bad data", "bad scale", "learning rate too low")
    mended = summary(str(sick.findings[0].change))
    assert mended.info.timestep == 2_400
    assert mended.cause != sick.cause


def test_stop_on_also_stops_training_in_pieces():
    env = Spoiled(rise_and_fall, gymnasium.make("Acrobot-v1", max_episode_steps=10))
    model, callback = small(env=env), InterferenceCallback(window=40, stop_on="collapse")
    for _ in range(14):
        model.learn(40, callback=callback, reset_num_timesteps=False)
    assert str(callback.summary()).count("ended training") == 1
