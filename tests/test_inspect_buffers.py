"""`inspect` with saved replay buffers."""

import pickle
import zlib
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    VecNormalize,
)

from inspecting import inspected, kinds, short_pole
from interference_sb3 import inspect_checkpoints
from interference_sb3.inspection import trial
from interference_sb3.inspection.files import Skimmed
from runs import small

pytestmark = pytest.mark.usefixtures("_short_inspections")


def test_bad_data_is_found_in_a_buffer():
    model = small(DQN, short_pole()).learn(40)
    model.replay_buffer.rewards[7] = np.nan
    model.save_replay_buffer("buffer")
    assert "bad_data" not in kinds(inspected(model))
    assert kinds(inspected(model, buffer="buffer.pkl"))[0] == "bad_data"


def test_a_large_buffer_is_checked_without_its_data_and_refused_before_any_episode(monkeypatch):
    model = small(DQN, buffer_size=200_000).learn(32)
    model.replay_buffer.observations[-1] = 7
    model.save_replay_buffer("buffer")
    seen, load = [], DQN.load_replay_buffer

    def noting(model, source):
        load(model, source)
        seen.append(isinstance(source, Skimmed) or model.replay_buffer.observations[-1].mean())

    monkeypatch.setattr(DQN, "load_replay_buffer", noting)
    assert inspected(model, "CartPole-v1", buffer="buffer").measured
    assert seen == [True, 7]
    file = Path("buffer.pkl")
    file.write_bytes(file.read_bytes()[:2_000_000])
    monkeypatch.setattr(trial, "play", None)
    with pytest.raises(ValueError, match="cannot be read as a replay buffer"):
        inspected(model, "CartPole-v1", buffer="buffer")


def test_skimming_reads_all_but_large_arrays():
    array, few = np.random.default_rng(0).random(500_000), np.arange(50_000)
    with Path("arrays").open("wb") as file:  # `dumps` would leave a copy in freed memory.
        pickle.dump([array, few], file, pickle.HIGHEST_PROTOCOL)
    with Skimmed(Path("arrays")) as file:
        skimmed, kept = pickle.load(file)
    assert skimmed.shape == array.shape
    assert (skimmed == array).mean() < 0.5
    np.testing.assert_array_equal(kept, few)


class Compressed(ReplayBuffer):
    def __getstate__(self):
        return zlib.compress(pickle.dumps(vars(self)), level=0)

    def __setstate__(self, state):
        vars(self).update(pickle.loads(zlib.decompress(state)))


def test_a_buffer_that_cannot_be_skimmed_is_not_refused():
    model = small(DQN, buffer_size=100_000, replay_buffer_class=Compressed).learn(32)
    model.save_replay_buffer("buffer")
    assert inspected(model, "CartPole-v1", buffer="buffer").measured


def test_a_checkpoints_own_statistics_and_buffer_are_found():
    def env():
        return short_pole(1e5)

    saver = CheckpointCallback(64, "saved", save_replay_buffer=True, save_vecnormalize=True)
    model = small(DQN, VecNormalize(make_vec_env(env, 2))).learn(130, saver)
    summary = inspect_checkpoints("saved", env, progress=False).summary
    assert summary.buffer.name == "rl_model_replay_buffer_128_steps.pkl"
    assert "bad_scale" not in kinds(summary)
    assert "bad_scale" in kinds(inspected(model, env))
