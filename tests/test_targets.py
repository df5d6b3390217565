"""The contract: a learner's target is the one that its host computes in `train()`."""

import inspect

import pytest
import torch
from sb3_contrib import QRDQN, TQC, CrossQ
from stable_baselines3 import DQN, SAC, TD3

from environments import Noise
from interference_monitor import Batch, Replica, Run, Settings, Watch
from interference_sb3.monitoring.learners import learner_for
from runs import CRITICS, OFF_POLICY, small

# Past its warm-up, and within its limits, batch renormalisation uses the running statistics.
STEADY_RENORM = {"renorm_warmup_steps": -1, "batch_norm_momentum": 0.0, "batch_norm_eps": 1e-12}
CASES = [
    *((algorithm, {}) for algorithm in OFF_POLICY if algorithm is not CrossQ),
    *((algorithm, {"n_steps": 3}) for algorithm in (DQN, SAC)),
    *((algorithm, {"use_sde": True}) for algorithm in (SAC, TQC)),
    (SAC, {"ent_coef": 0.3}),
    (TD3, {"policy_kwargs": {"n_critics": 3}}),
    (CrossQ, {"policy_kwargs": {"batch_norm": False}}),
    (CrossQ, {"policy_kwargs": STEADY_RENORM}),
]


@pytest.mark.parametrize(("algorithm", "settings"), CASES, ids=str)
def test_target_equals_the_hosts(algorithm, settings, monkeypatch):
    model = small(algorithm, Noise(continuous=algorithm in CRITICS), learning_rate=1e-2, **settings)
    for module in model.policy.modules():
        if hasattr(module, "rmax"):
            module.rmax = module.dmax = 1e6
    model.learn(60)
    learner, checked, noise_from = learner_for(model), [], []
    hooks = learner.further_hooks(Watch(Run(Settings())))

    def remember_rng(cls, method):
        original = getattr(cls, method)

        def spy(self, *args, **kwargs):
            noise_from.append(torch.get_rng_state())
            return original(self, *args, **kwargs)

        monkeypatch.setattr(cls, method, spy)

    remember_rng(type(model.replay_buffer), "sample")
    if hasattr(model, "ent_coef") and not model.use_sde:
        remember_rng(type(model.actor), "action_log_prob")

    @torch.no_grad()
    def compare(*_):
        host = next(f.frame.f_locals for f in inspect.stack(0) if f.function == "train")
        data = host["replay_data"]
        expected = host["target_quantiles" if algorithm in (QRDQN, TQC) else "target_q_values"]
        discounts = ((1 - data.dones) * host["discounts"]).flatten()
        batch = Batch(
            data.observations, data.actions, data.rewards[:, 0], discounts, data.next_observations
        )
        with torch.random.fork_rng():
            torch.set_rng_state(noise_from[-1])
            targets = learner.targets(Replica(learner.target).module, batch)
        torch.testing.assert_close(targets, expected.flatten(1).mean(dim=1), rtol=1e-4, atol=1e-4)
        checked.append(bool(discounts.any()))

    learner.optimizer.register_step_pre_hook(compare)
    model.train(gradient_steps=4, batch_size=32)
    assert checked == [True] * 4
    assert len(hooks) == (algorithm in (SAC, TQC) and "ent_coef" not in settings)
