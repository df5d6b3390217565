"""Which weights of a steady model answer, are saved and are exported."""

import threading

import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from environments import Noise
from interference_sb3 import InterferenceCallback, steady
from runs import (
    DenseExtractor,
    Every,
    changed,
    weights,
)
from steady_models import NAMES, OBSERVATIONS, acting, every_class, greedy, model_of, reloaded


@every_class
def test_deterministic_actions_come_from_the_running_average(name):
    history = []

    class Recorded(getattr(steady, name)):
        averaged_share = 0.5

        def train(self, *args, **kwargs):
            super().train(*args, **kwargs)
            history.append(weights(acting(self, self.policy)))

    model = model_of(name, library=type("Library", (), {name: Recorded}), learning_rate=0.01)
    model.learn(100)
    expected = history[0]
    for count, live in enumerate(history, start=1):
        share = min(1, 2 / count)
        expected = {key: (1 - share) * expected[key] + share * live[key] for key in live}
    torch.testing.assert_close(weights(acting(model, model.averaged_policy)), expected)
    np.testing.assert_array_equal(greedy(model), greedy(model.averaged_policy))
    assert not np.array_equal(greedy(model), greedy(model.policy))


def with_a_long_average(name, **settings):
    model = model_of(name, **{"learning_rate": 0.01} | settings)
    model.averaged_share, model._average._share = 1.0, 1.0
    model.learn(100)
    assert changed(weights(model.policy), model.averaged_policy)
    return model


@every_class
def test_saving_keeps_both_sets_of_weights_and_training_resumes(name):
    model = with_a_long_average(name)
    loaded = reloaded(model, env=Noise(continuous=name != "DQN"))
    assert not changed(weights(model.policy), loaded.policy)
    assert not changed(weights(model.averaged_policy), loaded.averaged_policy)
    loaded.learn(32, reset_num_timesteps=False)
    # An average that had started anew would equal the live weights.
    assert changed(weights(loaded.policy), loaded.averaged_policy)
    assert changed(weights(model.averaged_policy), loaded.averaged_policy)


@every_class
@pytest.mark.parametrize("when", ["before training", "after training", "after loading"])
def test_edited_weights_are_the_ones_that_answer(name, when):
    model = model_of(name) if when == "before training" else with_a_long_average(name)
    model = reloaded(model) if when == "after loading" else model
    other = model_of(name, seed=1).policy
    for ours, theirs in zip(model.policy.parameters(), other.parameters(), strict=True):
        ours.data.copy_(theirs)
    np.testing.assert_array_equal(greedy(model), greedy(other))


def test_a_replaced_head_and_optimizer_are_followed():
    model = with_a_long_average("PPO")
    model.policy.action_net = torch.nn.Linear(16, 2)
    optimizer = model.policy.optimizer = torch.optim.SGD(model.policy.parameters(), lr=0)
    norms = []

    def watch(model):
        if not norms:
            optimizer.register_step_post_hook(
                lambda *_: norms.append(model.policy.value_net.weight.grad.norm().item())
            )

    model.max_grad_norm = 1e-3
    model.learn(32, Every(16, watch))
    assert 0 < max(norms) <= 1e-3 == model.max_grad_norm
    heads = (policy.action_net.weight for policy in (model.averaged_policy, model.policy))
    torch.testing.assert_close(*heads, rtol=0, atol=1e-4)


@every_class
def test_a_stock_checkpoint_is_refused_with_the_way_to_load_it(name):
    stock, cls = model_of(name, library=stable_baselines3).learn(40), getattr(steady, name)
    with pytest.raises(RuntimeError, match="without LayerNorm") as refusal:
        reloaded(stock, cls)
    remedies = eval(str(refusal.value).split("`remedies=")[1].rstrip("`."))
    model = reloaded(stock, cls, remedies=remedies, env=Noise(continuous=name != "DQN"))
    np.testing.assert_array_equal(greedy(model), greedy(stock))
    assert changed(weights(stock.policy), model.learn(40).averaged_policy)
    assert reloaded(model).remedies == tuple(remedies)

    normalised = model_of(name)
    before = weights(normalised.policy)
    with pytest.raises(RuntimeError, match="without LayerNorm"):
        normalised.set_parameters(stock.get_parameters(), exact_match=False)
    assert not changed(before, normalised.policy)
    with pytest.raises(RuntimeError, match="need LayerNorm"):
        model.set_parameters(normalised.get_parameters())
    with pytest.raises(RuntimeError, match="is_layer_normalised"):
        reloaded(normalised, type(stock))


@every_class
def test_the_averaged_policy_exports(name):
    model = with_a_long_average(name)
    policy = model.averaged_policy

    class Greedy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.policy = policy

        def forward(self, observations):
            return self.policy._predict(observations, deterministic=True)

    inputs = torch.as_tensor(OBSERVATIONS)
    traced = torch.export.export(Greedy(), (inputs.flip(0),)).module()
    torch.testing.assert_close(traced(inputs), policy._predict(inputs, deterministic=True))


@every_class
def test_evaluating_and_saving_during_a_run_leave_it_alone(name, tmp_path):
    alone = model_of(name).learn(96)
    env = make_vec_env(lambda: Noise(continuous=name != "DQN"))
    evaluation = EvalCallback(env, n_eval_episodes=1, eval_freq=10, verbose=0)
    model = model_of(name).learn(96, [evaluation, CheckpointCallback(50, str(tmp_path))])
    assert not changed(weights(alone.averaged_policy), model.averaged_policy)
    saved = type(model).load(tmp_path / "rl_model_50_steps.zip", env=env)
    assert changed(weights(saved.policy), saved.learn(40).policy)


def test_a_policy_that_cannot_be_copied_is_refused():
    class Locked(DenseExtractor):
        def __init__(self, space):
            super().__init__(space)
            self.lock = threading.Lock()

    with pytest.raises(ValueError, match='leave "averaging" out'):
        model_of("PPO", policy_kwargs={"features_extractor_class": Locked})


def test_a_plain_policy_loads_the_actor_but_refuses_normalised_critics(tmp_path):
    model = with_a_long_average("SAC")
    model.averaged_policy.actor.save(tmp_path / "actor")
    actor = type(model.actor).load(tmp_path / "actor", device="cpu")
    np.testing.assert_array_equal(greedy(actor), greedy(model))
    model.policy.save(tmp_path / "policy")
    with pytest.raises(RuntimeError, match="is_layer_normalised"):
        type(model.policy).load(tmp_path / "policy")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("name", "settings"), [*((name, {}) for name in NAMES), ("PPO", {"use_sde": True})]
)
def test_a_run_moves_between_the_gpu_and_the_cpu(name, settings, tmp_path):
    model = model_of(name, Noise("vector", name not in ("DQN", "A2C")), device="cuda", **settings)
    model.learn(100, InterferenceCallback())
    for device in ("cpu", "cuda"):
        model.save(tmp_path / "model")
        loaded = type(model).load(tmp_path / "model", model.get_env(), device)
        saved, moved = (weights(each.averaged_policy) for each in (model, loaded))
        torch.testing.assert_close(moved, saved, check_device=False)
        before, model = weights(loaded.policy), loaded.learn(40, reset_num_timesteps=False)
        assert changed(before, model.policy)
        assert len(greedy(model)) == len(OBSERVATIONS)
