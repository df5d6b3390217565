"""A diverging run is reported, and goes on."""

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC

from environments import Noise
from interference_monitor import Batch, Replica, read_record
from interference_monitor.diagnosis import summarise
from interference_sb3 import InterferenceCallback
from interference_sb3.monitoring.learners import learner_for
from runs import Every, assert_same_tables, curve, events, random_transitions, small


def scale_weights(factor):
    def scale(model):
        for parameter in model.q_net.parameters():
            parameter.data.mul_(factor)

    return Every(301, scale)


@pytest.mark.parametrize("factor", [np.nan, np.inf, 1e20])
def test_values_that_are_not_finite(factor, tmp_path):
    callback = InterferenceCallback(measure_every=1, probe_size=16, window=100)
    model = small(tensorboard_log=tmp_path).learn(500, callback=[callback, scale_weights(factor)])
    assert model.num_timesteps == 500

    updates, summary = callback.history.updates, callback.summary()
    assert list(np.isnan(updates["interference"])) == list(updates["timestep"] > 301)
    assert np.isnan(callback.history.iterations["interference"][-1])
    assert [f.timestep for f in summary.findings if f.kind == "divergence"] == [302]
    assert list(curve(tmp_path / "DQN_1", "interference_companions/policy_churn"))[-1] == 300
    assert np.isfinite(summary.interference)
    assert list(curve(tmp_path / "DQN_1", "interference/tail")) == [100, 200, 300]
    assert curve(tmp_path / "DQN_1", "interference/nonfinite_updates") == {400: 50, 500: 50}
    assert_same_tables(read_record(tmp_path / "DQN_1").windows, callback.history.windows)


@pytest.mark.parametrize(
    ("algorithm", "part"), [(DQN, "q_net"), (SAC, "critic"), (SAC, "actor"), (PPO, "action_net")]
)
def test_nan_weights_are_reported_though_no_measured_update_had_them(
    algorithm, part, tmp_path, caplog
):
    def die(model):
        next(getattr(model.policy, part).parameters()).data.fill_(np.nan)
        raise KeyboardInterrupt

    callback = InterferenceCallback(measure_every=60_000, window=20)
    model = small(algorithm, Noise(continuous=algorithm is SAC), tensorboard_log=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        model.learn(100, callback=[callback, Every(51, die)])
    callback.close()
    for summary in (callback.summary(), summarise(read_record(next(tmp_path.iterdir())))):
        (finding,) = summary.findings
        assert finding.kind == "divergence"
        assert 48 <= finding.timestep <= 51
    assert np.isfinite(callback.history.updates["accuracy_change"]).all()
    assert caplog.text.count("NaN or infinite") == 1


def test_huge_values_are_kept(tmp_path):
    callback = InterferenceCallback(probe_size=16, window=100)
    model = small(tensorboard_log=tmp_path, policy_kwargs={"optimizer_class": torch.optim.SGD})
    model.learn(500, callback=[callback, scale_weights(1e9)])
    assert callback.history.windows["squared_td_error"][3] > 1e40
    assert len(events(tmp_path / "DQN_1").Histograms("interference/accuracy_change/head")) == 5


def test_a_diverged_actor_gives_nan_targets():
    model = small(SAC, "Pendulum-v1")
    model.actor.mu.bias.data.fill_(np.nan)
    learner = learner_for(model)
    batch = Batch.of(random_transitions("Pendulum-v1", 5), 0.99, torch.zeros(1))
    assert learner.targets(Replica(learner.target).module, batch).isnan().all()
