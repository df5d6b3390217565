"""RecurrentPPO, against a reference that steps sb3-contrib's own policy through each sequence."""

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from environments import Logged, Noise
from interference_sb3 import InterferenceCallback
from interference_sb3.monitoring import sequences
from reference import Reference, assert_close, in_float64
from runs import (
    DenseExtractor,
    NoisyExtractor,
    fingerprint,
    learn_the_start,
    random_transitions,
    small,
)

LENGTH = 4
"""Episodes of `Noise` last up to 9 steps, so most have several sequences."""


def recurrent(env, policy="MlpLstmPolicy", **options):
    settings = {"n_steps": 8, "batch_size": LENGTH, "n_epochs": 1, "learning_rate": 1e-2}
    return small(RecurrentPPO, env, {"lstm_hidden_size": 6} | options, policy, **settings)


class Sequences(BaseCallback):
    """The past as (stored state, steps), from the environments' logs and the rollout buffer."""

    def __init__(self, model):
        super().__init__()
        self.model, self._starts, self._states = model, [], []
        self.frozen = in_float64(model.policy)

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        buffer = self.model.rollout_buffer
        self.frozen.load_state_dict(self.model.policy.state_dict())
        self._starts += list(buffer.episode_starts.copy())
        parts = "hidden_states_pi", "cell_states_pi", "hidden_states_vf", "cell_states_vf"
        self._states += list(np.stack([getattr(buffer, part) for part in parts], axis=1))

    def __iter__(self):
        for number, env in enumerate(self.model.get_env().unwrapped.envs):
            found = []
            for time, step in enumerate(env.steps):
                is_start = self._starts[time][number]
                if is_start or len(found[-1][1]) == LENGTH:
                    state = self._states[time][:, :, number : number + 1] * (1 - is_start)
                    found.append((torch.tensor(state).double(), []))
                found[-1][1].append(step)
            yield from found

    def unroll(self, policy, state, observations):
        """The value and the greedy action at each step."""
        normalise = getattr(self.model.get_vec_normalize_env(), "normalize_obs", np.asarray)
        state, answers = RNNStates(tuple(state[:2]), tuple(state[2:])), []
        for observation in observations:
            inputs = torch.tensor(normalise(observation))[None]
            action, value, _, state = policy(inputs, state, torch.zeros(1), deterministic=True)
            answers.append((value.item(), action.item()))
        return np.array(answers)

    def answers(self, policy):
        return np.concatenate(
            [self.unroll(policy, state, [step[0] for step in steps]) for state, steps in self]
        )

    def values(self, policy):
        return torch.tensor(self.answers(policy)[:, :1])

    def targets(self):
        normalise = getattr(self.model.get_vec_normalize_env(), "normalize_reward", np.asarray)
        targets = []
        for state, steps in self:
            seen = [steps[0][0], *(step[3] for step in steps)]
            following = self.unroll(self.frozen, state, seen)[1:, 0]
            for (_, _, reward, _, terminated), value in zip(steps, following, strict=True):
                targets.append(normalise(np.array(reward)) + 0.99 * value * (not terminated))
        return torch.tensor(np.array(targets))


@pytest.mark.parametrize(
    ("options", "memory", "normalised"),
    [
        ({}, ["lstm_critic"], False),
        ({"n_lstm_layers": 2}, ["lstm_critic"], True),
        ({"shared_lstm": True, "enable_critic_lstm": False}, ["lstm_actor"], False),
        ({"enable_critic_lstm": False}, ["critic"], False),
        (
            {"features_extractor_class": DenseExtractor, "share_features_extractor": False},
            ["vf_features_extractor", "lstm_critic"],
            False,
        ),
    ],
    ids=["default", "normalised", "shared", "no memory", "extractors"],
)
def test_each_update_is_measured_on_the_sequences_of_its_past(options, memory, normalised):
    env = make_vec_env(lambda: Noise(), 2, wrapper_class=Logged)
    model = recurrent(VecNormalize(env) if normalised else env, **options)
    past, callback = Sequences(model), InterferenceCallback.paper()
    blocks = {"trunk": [*memory, "mlp_extractor.value_net"], "head": ["value_net"]}
    reference = Reference(model.policy.optimizer, model.policy, past.values, past.targets, blocks)
    model.learn(48, callback=[callback, past])
    reference.check(callback.history)
    assert len(callback.history.updates["update"]) == 12


@pytest.mark.parametrize(
    ("make_env", "policy", "options"),
    [
        (lambda: Noise("image"), "CnnLstmPolicy", {}),
        (lambda: Noise("dict"), "MultiInputLstmPolicy", {}),
        (lambda: Noise("discrete", continuous=True), "MlpLstmPolicy", {}),
        (lambda: Noise(), "MlpLstmPolicy", {"features_extractor_class": NoisyExtractor}),
        (lambda: VecFrameStack(make_vec_env(lambda: Noise(), 2), 3), "MlpLstmPolicy", {}),
        (
            lambda: VecNormalize(make_vec_env(lambda: Noise("dict"), 2), norm_obs_keys=["vector"]),
            "MultiInputLstmPolicy",
            {"n_lstm_layers": 2, "lstm_kwargs": {"dropout": 0.5}},
        ),
    ],
    ids=["image", "dict", "discrete", "batch norm", "stacked", "normalised dict"],
)
def test_the_run_stays_the_same(make_env, policy, options):
    states, callback = [], InterferenceCallback(measure_every=1)
    for callbacks in ([], [callback]):
        states.append(fingerprint(recurrent(make_env(), policy, **options).learn(32, callbacks)))
    assert states[0] == states[1]
    changes = callback.history.updates["accuracy_change"]
    assert np.isfinite(changes).all()
    assert changes.any()


def test_the_lstms_work_thins_the_measuring():
    callback, model = InterferenceCallback(), RecurrentPPO("MlpLstmPolicy", "CartPole-v1", 3e-4, 64)
    model.n_epochs = 24
    learn_the_start(model, 64, callback)
    assert callback.summary().measured_share < 0.5


def test_the_inputs_size_is_that_before_the_lstm():
    space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    env = gymnasium.wrappers.TransformObservation(Noise(), lambda _: np.full(3, 5e3), space)
    callback = InterferenceCallback(measure_every=1)
    recurrent(env).learn(32, callback)
    assert_close(callback.history.windows["input_size"], 5e3)


def test_large_observations_get_shorter_sequences_and_a_note(monkeypatch):
    monkeypatch.setattr(sequences, "_MAX_BYTES", 3 * 36 * 36)
    callback = InterferenceCallback()
    recurrent(Noise("image"), "CnnLstmPolicy").learn(32, callback)
    assert set(callback.transitions.observations["length"]) == {0, 1, 2}
    assert "up to 3 steps" in " ".join(callback.history.info.notes)


def test_an_eval_set_must_have_sequences(tmp_path):
    first = InterferenceCallback()
    model = recurrent(Noise()).learn(32, first)
    first.transitions.save(tmp_path / "task.npz")
    second = InterferenceCallback(eval_set=tmp_path / "task.npz", measure_every=1)
    model.learn(16, second)
    assert second.history.updates["accuracy_change"].all()

    for rows, size in ((random_transitions(Noise(), 10), 6), (first.transitions, 7)):
        with pytest.raises(ValueError, match="needs sequences with their LSTM states"):
            recurrent(Noise(), lstm_hidden_size=size).learn(8, InterferenceCallback(eval_set=rows))
    with pytest.raises(ValueError, match="does not fit"):
        recurrent("CartPole-v1").learn(8, InterferenceCallback(eval_set=first.transitions))
