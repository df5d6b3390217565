"""The gate that goes by returns: on made-up returns, and inside real models."""

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from environments import Logged, Noise
from interference_monitor.learning import ReturnGate
from interference_sb3 import (
    AuxiliaryLossCallback,
    DistillationLoss,
    ImitationLoss,
    InterferenceCallback,
    pretrain,
    steady,
)
from interference_sb3.transfer import trial
from interference_sb3.transfer.actors import actor_of
from interference_sb3.transfer.by_hand import HandAdvice
from runs import changed, curve, small, weights

ROWS = np.random.default_rng(0).uniform(-1, 1, (200, 1)).astype(np.float32)


class Signs(gymnasium.Env):
    """Answer with the sign of the number shown. Each of five steps pays up to `prize`."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, continuous=False, prize=1.0, length=5):
        self.continuous, self.prize, self.length = continuous, prize, length
        self.action_space = self.observation_space if continuous else gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def show(self):
        self.number = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.5, 1)
        return np.float32([self.number])

    def step(self, action):
        self.steps += 1
        answer = action.item() if self.continuous else 2 * int(action) - 1
        reward = self.prize * answer * np.sign(self.number)
        return self.show(), reward, self.steps == self.length, False, {}


def shown(is_good, continuous=False):
    signs = np.sign(ROWS) * (1 if is_good else -1)
    return ROWS, 0.9 * signs if continuous else (signs[:, 0] > 0).astype(int)


def teacher(is_good, continuous=False):
    model = small(PPO, Signs(continuous))
    pretrain(model, shown(is_good, continuous), epochs=2, learning_rate=3e-2, progress=False)
    return model


def strengths(gate, returns):
    """After each of these episodes, which fill the run."""
    result = []
    for now, value in enumerate(returns):
        gate.add_episode(value, now, len(returns))
        result.append(gate.strength)
    return np.array(result)


def noisy(levels, spread=0.05, seed=0):
    return (np.array(levels) + np.random.default_rng(seed).normal(0, spread, len(levels))).tolist()


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e4, -3e4), (1e-4, 0)])
def test_the_gate_follows_the_lead_on_any_scale(scale, shift):
    adviser, student = noisy([1] * 5), noisy([0] * 20 + [1.3] * 160 + [-0.5] * 20, seed=1)
    gate = ReturnGate([scale * value + shift for value in adviser], settles=True)
    result = strengths(gate, [scale * value + shift for value in student])
    assert result[:20].min() == result[-5:].min() == 1
    assert not result[30:180].any()


def test_an_adviser_that_is_no_better_is_seldom_followed():
    followed = [
        strengths(ReturnGate(noisy([0] * 8, 1, seed)), noisy([0] * 200, 1, 500 + seed)).mean()
        for seed in range(100)
    ]
    assert np.mean(followed) < 0.02
    assert not strengths(ReturnGate([0.1 + 0.2] * 3), [0.3] * 20).any()
    assert not strengths(ReturnGate([1.0, np.nan, 1.0]), [0.0] * 20).any()


def test_a_student_that_cannot_catch_up_is_let_go():
    result = strengths(ReturnGate(noisy([1] * 5)), noisy([0] * 10 + [0.6] * 190, seed=1))
    assert result[20] > 0.3
    assert result[100:].max() < 0.05


def test_settling_lasts_longer_where_nothing_better_has_been_seen():
    def half_way(adviser, settles):
        return strengths(ReturnGate(adviser, settles=settles), [0] * 40 + [1] * 160)[100]

    assert half_way([1.0] * 4, settles=True) == pytest.approx(0.5, rel=0.05)
    assert half_way([1.0] * 4, settles=False) == half_way([0.4, 1.6] * 4, settles=True) == 0


def test_a_lucky_streak_or_episode_does_not_cut_the_settling_short():
    def late(returns):
        gate = ReturnGate([1.0] * 4, settles=True)
        return strengths(gate, [0] * 40 + returns + [1] * (160 - len(returns)))[160]

    assert late([1.05] * 20) > 0.9 * late([]) > 0
    assert late([1.1]) > 0.75 * late([])
    assert late([1.15] * 20) == 0


def test_a_student_that_catches_up_at_once_is_held_for_a_while_but_not_for_the_whole_run():
    result = strengths(ReturnGate([1.0] * 4, settles=True), [0] * 2 + [1] * 998)
    assert result[100] > 0.3
    assert not result[400:].any()


@pytest.mark.parametrize("algorithm", [PPO, A2C, DQN, SAC])
@pytest.mark.parametrize("kind", ["teacher", "demonstrations"])
def test_good_advice_is_followed_and_bad_advice_changes_nothing(algorithm, kind):
    is_continuous = algorithm is SAC

    def run(is_good):
        callback = None
        if is_good is not None:
            make = teacher if kind == "teacher" else shown
            loss = DistillationLoss if kind == "teacher" else ImitationLoss
            advice = loss(make(is_good, is_continuous))
            callback = AuxiliaryLossCallback(advice, trial_env=Signs(is_continuous))
        return small(algorithm, Signs(is_continuous)).learn(96, callback), callback

    (alone, _), (spared, shut), (helped, opened) = run(None), run(False), run(True)
    assert not changed(weights(alone.policy), spared.policy)
    assert not shut.history["open_share"].any()
    assert np.isnan(shut.history["loss"]).all()
    assert "not used" in shut.verdict()
    assert changed(weights(alone.policy), helped.policy)
    assert opened.history["adviser_return"] > 3 > -3 > shut.history["adviser_return"]


def test_a_student_that_has_passed_a_mediocre_teacher_is_let_go(tmp_path):
    mediocre = teacher(is_good=True, continuous=True)
    for parameter in mediocre.policy.action_net.parameters():
        parameter.data *= 0.3
    options = {"log_std_init": -1.5}
    model = small(PPO, Signs(True), options, learning_rate=1e-2, n_steps=50, batch_size=50)
    model.tensorboard_log = str(tmp_path)
    callback = AuxiliaryLossCallback(DistillationLoss(mediocre), window=100)
    history = model.learn(800, callback) and callback.history
    assert history["strength"][0] > 0 == history["strength"][-1]
    assert history["student_return"][-1] > 1.5 * history["adviser_return"][-1]
    assert "has let go" in callback.verdict()
    points = curve(tmp_path / "PPO_1", "auxiliary/student_return")
    assert list(points.values()) == pytest.approx(history["student_return"])


def test_the_trial_leaves_no_trace_in_what_the_model_learns_from():
    logged = Logged(Signs(prize=100))
    env = VecNormalize(make_vec_env(lambda: logged))
    callback, monitor = (
        AuxiliaryLossCallback(DistillationLoss(teacher(True))),
        InterferenceCallback(),
    )
    model = small(DQN, env).learn(40, [monitor, callback])
    assert (callback.trial_steps, len(logged.steps), model.num_timesteps) == (15, 55, 40)
    assert callback.history["adviser_return"] == 500
    assert abs(callback.history["student_return"]) > 10  # and so not normalised
    assert round(env.obs_rms.count) == 41
    assert env.training
    assert env.norm_obs
    seen = np.array([step[0] for step in logged.steps[15:]])
    np.testing.assert_array_equal(model.replay_buffer.observations[:40, 0], seen)
    assert set(monitor.transitions.observations.ravel().round(4)) <= set(seen.ravel().round(4))


def test_the_trial_is_repeated_only_for_another_model_or_environment():
    first, second = Logged(Signs()), Logged(Signs(prize=-1))
    model, callback = small(PPO, first), AuxiliaryLossCallback(DistillationLoss(teacher(True)))
    model.learn(16, callback).learn(16, callback)
    assert len(first.steps) == 15 + 32
    model.set_env(second)
    model.learn(16, callback)
    assert callback.history["adviser_return"].tolist() == [5, 5, -5]


def test_long_episodes_are_compared_while_they_run_and_endless_ones_are_cut(monkeypatch):
    monkeypatch.setattr(trial, "LONGEST_EPISODE", 100)
    callback = AuxiliaryLossCallback(DistillationLoss(teacher(True)))
    small(PPO, make_vec_env(lambda: Signs(length=None), 4)).learn(128, callback)
    assert callback.trial_steps == 400
    assert np.isnan(callback.history["student_return"])
    assert callback.history["open_share"] == 1


def test_the_adviser_plays_only_allowed_actions():
    env = Logged(Noise())
    always_the_second = ImitationLoss((np.zeros((9, 3)), np.ones(9)))
    allowed, step = [], env.step
    env.step = lambda action: allowed.append(env.unwrapped.action_masks()[action]) or step(action)
    small(MaskablePPO, env).learn(16, AuxiliaryLossCallback(always_the_second))
    assert len(allowed) > 16
    assert all(allowed)


def test_off_policy_advice_has_three_times_the_main_gradients_length():
    options = {"optimizer_class": torch.optim.SGD}
    start = weights(small(DQN, Signs(), options).q_net)

    def step(callback):
        model = small(DQN, Signs(prize=50), options, learning_rate=0.1).learn(22, callback)
        return torch.cat([(p - start[name]).flatten() for name, p in weights(model.q_net).items()])

    main, both = step(None), step(AuxiliaryLossCallback(ImitationLoss(shown(True)), gate="always"))
    assert (both - main).norm() / main.norm() == pytest.approx(3, rel=1e-3)


def test_advice_asks_q_values_for_gaps_in_proportion_to_their_size():
    actor, values = actor_of(small()), torch.tensor([[1.0, 1.02], [0.9, 1.1]])
    labels = torch.tensor([0, 1])
    small_loss, large_loss = (actor.advice_loss(size * values, labels).item() for size in (1, 500))
    assert large_loss == pytest.approx(500 * small_loss, rel=1e-3)
    assert actor.advice_loss(values[1:], labels[1:]) < actor.advice_loss(values, labels) / 100


@pytest.mark.parametrize("algorithm", [DQN, steady.DQN])
@pytest.mark.parametrize("kind", [DistillationLoss, ImitationLoss])
def test_advice_by_hand_is_what_autograd_gives(algorithm, kind, monkeypatch):
    source, calls = teacher(True) if kind is DistillationLoss else shown(True), []
    by_hand = HandAdvice.loss
    monkeypatch.setattr(HandAdvice, "loss", lambda *args: calls.append(1) or by_hand(*args))

    def run(loss):
        callback = AuxiliaryLossCallback(loss, gate="always")
        model = small(algorithm, Signs(prize=5), {"optimizer_class": torch.optim.SGD}).learn(
            22, callback
        )
        return weights(model.q_net), callback.history

    quick, plain = run(kind(source)), run(type("Subclass", (kind,), {})(source))
    assert len(calls) == 1
    torch.testing.assert_close(quick, plain, rtol=1e-3, atol=1e-5)


def test_a_rollout_is_shuffled_once_for_each_epoch_and_all_of_it_is_used():
    seen, model = [], small(PPO, Signs(), n_steps=32, n_epochs=1)

    def loss(batch):
        seen.extend(batch.observations.ravel().tolist())
        return batch.outputs.sum()

    model.learn(64, AuxiliaryLossCallback(loss))
    assert sorted(seen[32:]) == sorted(model.rollout_buffer.observations.ravel().tolist())


def test_options_of_another_gate_are_refused():
    advice = ImitationLoss(shown(True))
    with pytest.raises(ValueError, match="needs an adviser"):
        AuxiliaryLossCallback(print, gate="returns")
    with pytest.raises(ValueError, match="belong to the cosine gates"):
        AuxiliaryLossCallback(advice, gate="returns", threshold=0)
    with pytest.raises(ValueError, match="`trial_env` belongs"):
        AuxiliaryLossCallback(advice, smoothing=0, trial_env="CartPole-v1")
    with pytest.raises(ValueError, match="has a verdict"):
        AuxiliaryLossCallback(advice).verdict()
    with pytest.raises(ValueError, match="`trial_env` has the actions"):
        small(PPO, Signs()).learn(16, AuxiliaryLossCallback(advice, trial_env=Signs(True)))


def test_a_seed_repeats_a_trial_in_an_environment_of_its_own():
    teacher, verdicts = small(PPO, "Pendulum-v1", seed=1), []
    for _ in range(2):
        callback = AuxiliaryLossCallback(DistillationLoss(teacher), trial_env="Pendulum-v1")
        small(PPO, "Pendulum-v1").learn(16, callback)
        verdicts.append(callback.verdict())
    assert verdicts[0] == verdicts[1]
