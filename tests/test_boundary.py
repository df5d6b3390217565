"""Once training has started, no failure of ours reaches it."""

import copy
import warnings

import gymnasium
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import configure

from environments import Noise
from interference_monitor import InterferenceMonitor, QLearner, Watch, read_record
from interference_monitor.evaluation.evaluator import Evaluator
from interference_monitor.evaluation.snapshots import SmallSnapshots
from interference_monitor.results.windows import Windows
from interference_monitor.sampling.reservoir import Reservoir
from interference_sb3 import InterferenceCallback
from interference_sb3.monitoring import attachment
from interference_sb3.monitoring.buffers import BufferReader
from interference_sb3.monitoring.learners.critics import SACLearner
from interference_sb3.monitoring.learners.on_policy import ValueLearner
from interference_sb3.monitoring.steps import StepReader
from runs import Every, fingerprint, hook_count, random_transitions, small


def fail(*_, **__):
    raise MemoryError("out of memory")


@pytest.mark.parametrize(
    ("algorithm", "cls", "method"),
    [
        (DQN, Evaluator, "measure"),
        (DQN, SmallSnapshots, "save_start"),
        (DQN, SmallSnapshots, "save_end"),
        (DQN, BufferReader, "fetch"),
        (DQN, BufferReader, "new_numbers"),
        (DQN, Watch, "add_return"),
        (DQN, Windows, "close"),
        (PPO, StepReader, "note"),
        (PPO, StepReader, "take"),
        (PPO, Reservoir, "settle"),
        (PPO, ValueLearner, "on_rollout_end"),
        (SAC, SACLearner, "_copy_alpha"),
    ],
)
def test_a_failure_anywhere_ends_only_the_measuring(algorithm, cls, method, monkeypatch, tmp_path):
    def model():
        return small(algorithm, Noise(continuous=algorithm is SAC), tensorboard_log=tmp_path)

    def failing_later(*args, **kwargs):
        return (fail if monitored.num_timesteps > 60 else original)(*args, **kwargs)

    expected, callback = fingerprint(model().learn(160)), InterferenceCallback(window=20)
    monitored, original = model(), getattr(cls, method)
    monkeypatch.setattr(cls, method, failing_later)
    with pytest.warns(RuntimeWarning, match="Measuring stopped.*out of memory"):
        monitored.learn(160, callback=callback)
    assert fingerprint(monitored) == expected
    record = read_record(tmp_path / f"{algorithm.__name__}_2")
    assert 0 < max(record.updates["timestep"]) < 160
    assert "out of memory" in str(record.info.notes)
    assert (record.info.timestep, record.info.updates) == (160, 200 if algorithm is PPO else 70)

    monkeypatch.undo()
    before = callback.summary().measured
    monitored.learn(64, callback=callback, reset_num_timesteps=False)
    assert callback.summary().measured > before


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_a_reservoir_that_does_not_fit_in_memory(algorithm, monkeypatch):
    monkeypatch.setattr(Reservoir, "_allocate", fail)
    with pytest.warns(RuntimeWarning, match="out of memory"):
        model = small(algorithm).learn(64, callback=InterferenceCallback())
    assert model.num_timesteps == 64


def test_no_memory_for_the_copies_when_training_starts_again(monkeypatch):
    model, callback = small(), InterferenceCallback()
    model.learn(40, callback=callback)
    monkeypatch.setattr(Evaluator, "__init__", fail)
    with pytest.warns(RuntimeWarning, match="out of memory"):
        model.learn(40, callback=callback, reset_num_timesteps=False)
    assert (model.num_timesteps, hook_count(model.policy.optimizer)) == (80, 0)


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_a_failure_before_there_is_a_learner(algorithm, monkeypatch):
    monkeypatch.setattr(attachment, "learner_for", fail)
    with pytest.warns(RuntimeWarning, match="out of memory"):
        assert small(algorithm).learn(64, callback=InterferenceCallback()).num_timesteps == 64


def test_steps_that_were_held_back_survive_a_crash():
    class Breaks(gymnasium.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            observation, *rest = super().step(action)
            return observation * (np.nan if self.steps == 90 else 1), *rest

    callback = InterferenceCallback()
    model = small(PPO, Breaks(gymnasium.make("Pendulum-v1")), n_steps=512)
    with pytest.raises(ValueError, match="Expected parameter"):
        model.learn(20_000, callback=callback)
    assert callback.history.info.incidents["bad_data"]["timestep"] == 90
    assert len(callback.transitions) == 90


def test_a_subclass_whose_annotations_cannot_be_evaluated():
    class Typed(DQN):
        def __init__(self, *args, extra: OnlyForTheTypeChecker = None, **kwargs):  # noqa: F821
            super().__init__(*args, **kwargs)

    callback = InterferenceCallback()
    small(Typed).learn(40, callback=callback)
    assert callback.history.info.setup["algorithm"] == "Typed"


def test_a_record_that_cannot_be_begun(tmp_path):
    model, callback = small(), InterferenceCallback()
    model.set_logger(configure(str(tmp_path / "run"), ["stdout"]))
    (tmp_path / "run").rmdir()
    (tmp_path / "run").touch()
    with pytest.warns(RuntimeWarning, match="Writing stopped"):
        model.learn(60, callback=callback)
    assert callback.summary().measured == 20


def test_warnings_that_are_errors_do_not_end_the_run(monkeypatch, caplog):
    monkeypatch.setattr(Evaluator, "measure", fail)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert small().learn(60, callback=InterferenceCallback()).num_timesteps == 60
    assert "out of memory" in caplog.text
    caplog.clear()


def test_a_plain_loop_goes_on_too(monkeypatch):
    monkeypatch.setattr(Reservoir, "_allocate", fail)
    monitor, rows = InterferenceMonitor(QLearner(small().q_net)), random_transitions(count=1)
    monitor.observe(*rows.columns().values())
    with pytest.warns(RuntimeWarning, match="out of memory"), monitor.update():
        pass
    monitor.observe(*rows.columns().values())
    monitor.close()
    assert "out of memory" in str(monitor.summary())


class Halved(ReplayBuffer):
    """Stores half of each observation, and doubles it again when sampled."""

    def add(self, observations, following, *rest):
        super().add(observations / 2, following / 2, *rest)

    def sample(self, *args, **kwargs):
        data = super().sample(*args, **kwargs)
        doubled = 2 * data.observations, 2 * data.next_observations
        return data._replace(observations=doubled[0], next_observations=doubled[1])


class HalvedRewards(ReplayBuffer):
    def add(self, observations, following, actions, rewards, *rest):
        super().add(observations, following, actions, rewards / 2, *rest)

    def sample(self, *args, **kwargs):
        data = super().sample(*args, **kwargs)
        return data._replace(rewards=2 * data.rewards)


class Prioritised(ReplayBuffer):
    def add(self, *step):
        super().add(*step)

    def sample(self, batch_size, env=None):
        return self._get_samples(np.arange(batch_size) % self.size(), env)


class Clipped(ReplayBuffer):
    def add(self, observations, following, actions, rewards, *rest):
        super().add(observations, following, actions, rewards.clip(0, 0.25), *rest)


class Decoded(ReplayBuffer):
    def _get_samples(self, *args, **kwargs):
        return super()._get_samples(*args, **kwargs)


def test_a_buffer_that_reads_its_arrays_in_its_own_way_is_refused():
    model = small(replay_buffer_class=Decoded)
    with pytest.raises(ValueError, match=r"Decoded has its own _get_samples\(\).*eval_set"):
        model.learn(40, callback=InterferenceCallback())
    assert model.num_timesteps == 0
    callback = InterferenceCallback(eval_set=random_transitions())
    model.learn(40, callback=callback)
    assert callback.summary().measured == 10


@pytest.mark.parametrize("buffer", [Halved, HalvedRewards])
def test_a_buffer_that_stores_other_numbers_gives_none(buffer):
    callback = InterferenceCallback()
    env = gymnasium.make("CartPole-v1", sutton_barto_reward=True)  # Most rewards are 0.
    model = small(env=env, replay_buffer_class=buffer, learning_starts=80)
    with pytest.warns(RuntimeWarning, match="does not store steps as ReplayBuffer does"):
        model.learn(100, callback=callback)
    assert (model.num_timesteps, callback.summary().measured) == (100, 0)


@pytest.mark.parametrize(("buffer", "reward"), [(Prioritised, 1), (Clipped, 0.25)])
def test_a_buffer_that_keeps_its_parents_layout_is_measured_as_it_stores(buffer, reward):
    callback = InterferenceCallback()
    small(replay_buffer_class=buffer).learn(40, callback=callback)
    assert list(callback.transitions.rewards) == [reward] * 40
    assert ("its own sample()" in str(callback.summary())) == (buffer is Prioritised)


def test_an_unreadable_buffer_put_in_later_does_not_end_the_run():
    def swap(model):
        model.replay_buffer = copy.copy(model.replay_buffer)
        model.replay_buffer.__class__ = Decoded

    with pytest.warns(RuntimeWarning, match="_get_samples"):
        model = small().learn(60, callback=[InterferenceCallback(), Every(41, swap)])
    assert model.num_timesteps == 60
