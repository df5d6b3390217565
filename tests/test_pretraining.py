"""`pretrain`, and the forms that demonstrations come in."""

import tracemalloc
import warnings

import gymnasium
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

from environments import OBSERVATIONS, Noise
from interference_monitor import Transitions, transfer
from interference_monitor.transfer.centring import centred
from interference_sb3 import API, pretrain, random_observations
from runs import NoisyExtractor, changed, fingerprint, random_transitions, small, weights

QUICK = {"progress": False, "epochs": 6, "learning_rate": 1e-2}
ROWS = np.random.default_rng(0).uniform(-3, 5, (400, 3))
LABELS = ROWS.argmax(axis=1)


def predictions(model, rows):
    return model.predict(rows, deterministic=True)[0]


def dataset_of(env, episodes=6):
    collector = minari.DataCollector(env, jpeg_encoding=False)
    collector.action_space.seed(0)
    for seed in range(episodes):
        collector.reset(seed=seed)
        while not any(collector.step(collector.action_space.sample())[2:4]):
            pass
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collector.create_dataset("test/random-v0")


@pytest.mark.parametrize("algorithm", [DQN, QRDQN, API, PPO, A2C])
def test_the_model_acts_as_demonstrated_and_can_go_on_learning(algorithm):
    model = small(algorithm, Noise())
    before = fingerprint(model)
    result = pretrain(model, (ROWS, LABELS), practice_steps=0, **QUICK)
    assert (predictions(model, ROWS) == LABELS).mean() > 0.9
    assert result.validation_accuracy == result.history["validation_accuracy"].max() > 0.85
    assert (result.training_rows, result.validation_rows) == (360, 40)
    assert all(fingerprint(model)[key] == before[key] for key in ("torch", "numpy"))
    assert changed(weights(model.policy), model.learn(32).policy)


@pytest.mark.parametrize("algorithm", [PPO, SAC, TD3])
def test_continuous_actions_are_given_on_the_environments_scale(algorithm):
    model = small(algorithm, Noise(continuous=True))
    actions = 2 + 0.5 * ROWS[:, :2]
    assert pretrain(model, (ROWS, actions), **QUICK).validation_accuracy is None
    assert np.abs(predictions(model, ROWS) - actions).mean() < 0.25


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([2, 2]), spaces.MultiBinary(2)], ids=str)
def test_actions_with_several_parts(space):
    env = Noise()
    env.action_space = space
    model, actions = small(PPO, env), (ROWS[:, :2] > 1).astype(int)
    pretrain(model, (ROWS, actions), **QUICK)
    assert (predictions(model, ROWS) == actions).mean() > 0.9


def test_a_q_head_is_scaled_and_the_target_network_follows():
    model = small(env=Noise())
    pretrain(model, (ROWS, LABELS), q_scale=3, validation=0, **QUICK)
    assert model.q_net(torch.tensor(ROWS)).abs().max().item() == pytest.approx(3)
    assert not changed(weights(model.q_net), model.q_net_target)


def test_a_new_vecnormalize_starts_from_the_data_and_a_used_one_is_kept():
    rows = 1_000 + ROWS / 100
    model = small(PPO, VecNormalize(make_vec_env(Noise)))
    pretrain(model, (rows, LABELS), **QUICK)
    np.testing.assert_allclose(model.env.obs_rms.mean, rows.mean(axis=0), atol=1e-2)
    used = small(PPO, VecNormalize(make_vec_env(Noise))).learn(128)
    mean = used.env.obs_rms.mean.copy()
    pretrain(used, (ROWS, LABELS), **QUICK)
    assert (used.env.obs_rms.mean == mean).all()
    assert (predictions(used, used.env.normalize_obs(ROWS)) == LABELS).mean() > 0.9
    stacked = small(PPO, VecFrameStack(VecNormalize(make_vec_env(Noise)), 2))
    with pytest.raises(ValueError, match="outermost wrapper"):
        pretrain(stacked, (np.tile(ROWS, 2), LABELS))


@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_a_dataset_its_id_and_its_arrays_give_the_same_model(kind):
    dataset = dataset_of(Noise(kind))
    rows = [
        transfer.take_rows(episode.observations, step)
        for episode in dataset
        for step in range(len(episode))
    ]
    arrays = rows, np.concatenate([episode.actions for episode in dataset])
    unlabelled = random_transitions(Noise(kind), 20)
    models = [small(PPO, Noise(kind)) for _ in range(3)]
    start = weights(models[0].policy)
    for model, source in zip(models, (dataset, "test/random-v0", arrays), strict=True):
        pretrain(model, source, unlabelled=unlabelled, epochs=1, batch_size=4, progress=False)
    assert changed(start, models[0].policy)
    assert not any(changed(weights(models[0].policy), model.policy) for model in models)


def test_the_seed_decides_and_the_global_generators_are_never_touched():
    def states():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
        )

    models, during = [small(PPO, Noise()) for _ in range(3)], []
    for model, seed in zip(models, (5, 5, 6), strict=True):
        torch.rand(1), np.random.rand()
        before = states()
        model.policy.action_net.register_forward_hook(lambda *_: during.append(states() == before))  # noqa: B023
        pretrain(
            model, (ROWS, LABELS), unlabelled=np.sort(ROWS, 0), epochs=1, progress=False, seed=seed
        )
    assert set(during) == {True}
    assert [bool(changed(weights(models[0].policy), m.policy)) for m in models[1:]] == [False, True]


def test_images_are_read_in_batches(tmp_path):
    frames = np.lib.format.open_memmap(tmp_path / "f.npy", "w+", np.uint8, (40_000, 36, 36, 1))
    model = small(PPO, Noise("image"), {"features_extractor_class": _MeanPixel})
    pretrain(model, (frames[:10], np.zeros(10)), epochs=1, progress=False)  # Imports count too.
    tracemalloc.start()
    pretrain(model, (frames, np.zeros(40_000)), epochs=1, batch_size=512, progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames.nbytes / 8
    assert max(model.policy.features_extractor.sizes) == 512


class _MeanPixel(NoisyExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.layers, self.sizes = nn.Linear(1, 12), []

    def forward(self, images):
        self.sizes.append(len(images))
        return self.layers(images.mean(dim=(2, 3)))


def test_reconstruction_keeps_in_the_features_what_the_labels_ignore():
    rows = np.random.default_rng(0).normal(size=(2_000, 8)).astype(np.float32)
    errors = []
    for unlabelled in (None, rows):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
        options = QUICK | {"validation": 0, "weight_decay": 1e-2, "unlabelled": unlabelled}
        transfer.pretrain(
            network, rows[:200], rows[:200, 0] > 0, reconstruction_weight=1, **options
        )
        features = network[:2](torch.tensor(rows)).detach().numpy()
        errors.append(np.square(features @ np.linalg.lstsq(features, rows, None)[0] - rows).mean())
    assert errors[1] < errors[0] / 3


def drifting(count, seed):
    """A slow signal and its noisy readings, most of which are only noise."""
    generator = np.random.default_rng(seed)
    signal = np.sin(np.cumsum(generator.normal(0, 0.2, count)))
    readings = generator.normal(size=(count, 64))
    readings[:, :16] += signal[:, None]
    return readings.astype(np.float32), signal > 0


def test_rows_in_the_order_of_time_teach_what_is_noise():
    (rows, labels), (unlabelled, _) = drifting(4_000, 0), drifting(4_000, 1)
    order = np.random.default_rng(0).permutation(3_999)
    steps = Transitions(unlabelled[order], order, order, unlabelled[order + 1], order < 0)

    def errors(more):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 2))
        options = QUICK | {"validation": 0, "unlabelled": more}
        transfer.pretrain(network, rows[::250], labels[::250], **options)
        return (network(torch.tensor(rows)).argmax(dim=1).numpy() != labels).mean()

    alone = errors(None)
    assert max(errors(unlabelled), errors(steps)) < 0.8 * alone
    with pytest.warns(UserWarning, match="order of time"):
        assert errors(unlabelled[order]) < 1.2 * alone


def test_random_observations_keep_each_environments_order():
    rows = random_observations(make_vec_env("MountainCar-v0", 4), 200)
    moves = np.diff(rows[:, 0]) - rows[1:, 1]
    assert np.flatnonzero(np.abs(moves) > 1e-6).tolist() == [49, 99, 149]


def test_a_faint_dot_on_a_constant_background_is_found():
    generator = np.random.default_rng(0)
    frames = np.tile(generator.uniform(0.3, 1, (1, 1, 8, 8)), (400, 1, 1, 1))
    places = generator.integers(8, size=(2, 400))
    frames[np.arange(400), 0, places[0], places[1]] += 0.05
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(256, 16), nn.ReLU()
    network, inputs = nn.Sequential(*layers, nn.Linear(16, 2)), torch.tensor(frames).float()
    before = network(inputs)
    with centred(network, lambda: network(inputs)):
        torch.testing.assert_close(network(inputs), before)
    torch.testing.assert_close(network(inputs), before)

    transfer.pretrain(network, frames, places[0] // 4, progress=False, epochs=15)
    assert (network(inputs).argmax(dim=1).numpy() == places[0] // 4).mean() > 0.95


def test_balancing_gives_a_rare_action_its_share():
    rows, actions = np.zeros((400, 3)), (np.arange(400) % 10 == 0).astype(int)
    for balanced, share in ((False, 0.1), (True, 0.5)):
        model = small(PPO, Noise())
        pretrain(model, (rows, actions), balanced=balanced, validation=0, batch_size=2_000, **QUICK)
        chances = model.policy.get_distribution(torch.zeros(1, 3)).distribution.probs
        assert chances[0, 1].item() == pytest.approx(share, abs=0.08)


def test_it_stops_when_held_out_rows_gain_nothing_and_shows_progress(capsys):
    labels = np.random.default_rng(1).integers(3, size=400)
    result = pretrain(small(PPO, Noise()), (ROWS, labels), patience=2)
    assert len(result.history["loss"]) == result.epoch + 2 < 50
    assert "Pre-training: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("demonstrations", "options", "message"),
    [
        ((ROWS[:, :2], LABELS), {}, r"observations have the shape \(2,\)"),
        ((ROWS, LABELS + 1), {}, "whole numbers from 0 to 2"),
        ((ROWS, LABELS[1:]), {}, "400 observations and 399 actions"),
        ((np.where(ROWS[7, 1] == ROWS, np.nan, ROWS), LABELS), {}, "row 7 of its observations"),
        ((ROWS[:0], LABELS[:0]), {}, "no rows"),
        ((ROWS, LABELS), {"unlabelled": ROWS[:, :1]}, "`unlabelled` does not fit"),
        ((ROWS, LABELS), {"validation": 1}, "`validation` must be"),
        ((ROWS, LABELS), {"learning_rate": 1e38}, "diverged"),
    ],
    ids=range(8),
)
def test_bad_input_is_named_and_changes_nothing(demonstrations, options, message):
    model = small(env=VecNormalize(make_vec_env(Noise)))
    before = weights(model.policy)
    with pytest.raises(ValueError, match=message):
        pretrain(model, demonstrations, progress=False, **options)
    assert not changed(before, model.policy)
    assert not model.env.obs_rms.mean.any()


def test_data_of_another_kind_is_refused():
    with pytest.raises(ValueError, match=r"dataset's actions are Discrete\(2\)"):
        pretrain(small(env=Noise()), dataset_of(gymnasium.make("CartPole-v1"), 1))
    images = random_transitions(Noise("image"), 10)
    with pytest.raises(ValueError, match="whole numbers from 0 to 255"):
        pretrain(small(PPO, Noise("image")), (images.observations / 255, images.actions))
    with pytest.raises(FileNotFoundError, match="absent-v0"):
        pretrain(small(), "absent-v0")
    with pytest.raises(ValueError, match="one whole number"):
        transfer.pretrain(nn.Linear(3, 3), ROWS, ROWS[:, 0], progress=False)
