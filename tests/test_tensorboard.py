"""Real event files, and TensorBoard itself in a real browser."""

import re
import textwrap
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch.utils.tensorboard import SummaryWriter

from browser import chromium, fetch, is_on_screen, page_at, tensorboard
from interference_monitor import read_record
from interference_monitor.results.tensorboard import write_window
from interference_monitor.results.windows import window_for
from interference_sb3 import ForgettingCallback, InterferenceCallback
from interference_sb3.transfer import AuxiliaryLossCallback
from runs import Every, curve, events, random_transitions, small

CURVES = ["tail", "mean", "max", "block/trunk", "block/head", "squared_td_error", "q"]


def test_tags_and_values(tmp_path):
    callback = InterferenceCallback.paper(eval_set=random_transitions(), window=100)
    small(tensorboard_log=tmp_path).learn(1_000, callback=callback)
    (folder,) = tmp_path.iterdir()
    assert len(list(folder.glob("events.*"))) == 1
    tags, windows = events(folder).Tags(), callback.history.windows
    assert {
        tag for tag in tags["scalars"] if tag.startswith(("interference/", "interference_s"))
    } == {f"{group}/{name}" for group in ("interference", "interference_stderr") for name in CURVES}
    assert curve(folder, "interference_companions/dormant/q_net.2")
    (text,) = events(folder).Tensors("interference/summary/text_summary")
    written = textwrap.dedent(text.tensor_proto.string_val[0].decode())
    overhead = re.compile(r"added \S+")  # Writing the text adds to it.
    assert overhead.sub("", written) == overhead.sub("", str(callback.summary()))
    for name in CURVES:
        points = curve(folder, f"interference/{name}")
        first = name not in ("q", "squared_td_error")  # Only these precede the first update.
        assert list(points) == list(range(100 * first, 1_001, 100))
        np.testing.assert_allclose(list(points.values()), windows[name][first:], rtol=1e-6)

    updates = callback.history.updates
    assert max(curve(folder, "interference/max").values()) == np.float32(
        max(updates["interference"])
    )
    for block in ("trunk", "head"):
        for event in events(folder).Histograms(f"interference/accuracy_change/{block}"):
            inside = np.flatnonzero((updates["timestep"] - 1) // 100 == event.step // 100 - 1)
            worst = inside[updates["accuracy_change"][inside].argmax()]
            histogram = event.histogram_value
            assert sum(histogram.bucket) == pytest.approx(histogram.num)
            assert histogram.sum / histogram.num == pytest.approx(
                updates[f"accuracy_change/{block}"][worst]
            )


def test_the_grid_ignores_seeds_episodes_and_iterations(tmp_path):
    endless = gymnasium.make("MountainCar-v0", max_episode_steps=100_000)
    for seed, env, interval in [(0, "CartPole-v1", 30), (1, "CartPole-v1", 9_000), (2, endless, 1)]:
        model = small(env=env, seed=seed, target_update_interval=interval, tensorboard_log=tmp_path)
        model.learn(1_000, callback=InterferenceCallback(), log_interval=None if seed else 4)
        steps = list(curve(tmp_path / f"DQN_{seed + 1}", "interference/tail"))
        assert steps == list(range(100, 1_001, 100))


@pytest.mark.parametrize(
    ("total", "width"),
    [(5, 10), (3_000, 200), (10_000, 1_000), (10**6, 2_000), (10**7 + 1, 20_000), (np.inf, 2_000)],
)
def test_default_window(total, width):
    assert window_for(total) == width


def test_every_tag_has_a_description(tmp_path):
    poison = Every(90, lambda model: model.q_net.q_net[0].bias.data.fill_(np.nan))
    greedy = ForgettingCallback("CartPole-v1", eval_freq=20, n_eval_episodes=2)
    auxiliary = AuxiliaryLossCallback(lambda batch: batch.features.square().mean(), window=30)
    short = gymnasium.make("Pendulum-v1", max_episode_steps=10)
    for model, others in [
        (small(DQN), [greedy, poison]),
        (small(PPO), [auxiliary]),
        (small(SAC, short), []),
    ]:
        model.tensorboard_log = tmp_path
        callback = InterferenceCallback(window=30, gradient_alignment=True)
        model.learn(100, callback=[callback, *others])
        read = plugin_event_accumulator.EventAccumulator(model.logger.dir).Reload()
        tags = [t for t in read.Tags()["tensors"] if not re.match("train|rollout|time|custom", t)]
        assert len(tags) > 30
        texts = {tag: read.SummaryMetadata(tag).summary_description for tag in tags}
        lacking = [t for t in tags if not re.search(r"(?s)\w.*Bad:.*Compare with:", texts[t])]
        assert not lacking, "Describe these in results/tags.py."


def test_the_histogram_shows_rare_large_harm_on_the_right(tmp_path):
    changes = np.array([[-1.0] * 60 + [1.0] * 39 + [1e4]])
    with SummaryWriter(tmp_path) as writer:
        for step, scale in enumerate([1e-9, 1e30, 0]):
            worst = SimpleNamespace(changes=scale * changes, weights=np.ones(100))
            write_window(writer, "run", step, [], ["head"], worst)
    *harmful, idle = events(tmp_path).Histograms("0_run/6_positive_is_harm")
    for histogram in (event.histogram_value for event in harmful):
        buckets = zip(histogram.bucket_limit, histogram.bucket, strict=True)
        assert {round(x): round(percent) for x, percent in buckets if percent} == {
            -1: 60,
            1: 39,
            5: 1,
        }
    assert (idle.histogram_value.bucket_limit, idle.histogram_value.bucket) == ([0], [100])


def test_layers_share_a_chart_beside_the_users_own(tmp_path):
    model = small()
    model.set_logger(configure(str(tmp_path), ["tensorboard"]))
    model.logger.output_formats[0].writer.add_custom_scalars_multilinechart(["a", "b"], "mine")
    callbacks = [InterferenceCallback(), InterferenceCallback(name="layers", blocks="layers")]
    model.learn(60, callback=callbacks)
    read = events(tmp_path)
    last = read.Tensors("custom_scalars__config__")[-1].tensor_proto.string_val[0]
    charts = {c.title: c.chart[0].multiline.tag for c in Layout.FromString(last).category}
    assert charts.keys() == {"mine", "interference", "layers"}
    drawn = [tag for tag in read.Tags()["scalars"] if re.match("|".join(charts["layers"]), tag)]
    assert drawn == [f"layers/block/q_net.{number}" for number in (0, 2, 4)]


def test_the_first_screen_in_a_browser_while_training_runs(tmp_path):
    cards = ["1_return", "2_interference", "3_mean_q", "4_policy_churn", "5_findings"]
    charts = {}

    def look(model):
        with (
            tensorboard(tmp_path, "interference/findings/divergence") as address,
            chromium() as browser,
            page_at(browser, address, 1_920, 1_080) as page,
        ):
            for name in [*cards, "6_positive_is_harm"]:
                card = page.locator("card-view", has_text=f"0_interference/{name}")
                charts[name] = is_on_screen(card.locator("line-chart, tb-histogram"))
            charts["raised"] = (
                "raised"
                in fetch(address, "data/plugin/scalars/tags")["DQN_1"]["0_interference/5_findings"][
                    "description"
                ]
            )
            page.set_viewport_size({"width": 1_366, "height": 768})
            charts["laptop"] = all(is_on_screen(page.locator("line-chart").nth(n)) for n in (0, 1))

    poison = Every(150, lambda model: model.q_net.q_net[0].bias.data.fill_(np.nan))
    # Their groups come before `interference` in the alphabet.
    evaluation = EvalCallback(make_vec_env("CartPole-v1"), n_eval_episodes=1, eval_freq=50)
    greedy = ForgettingCallback("CartPole-v1", eval_freq=50, n_eval_episodes=1)
    callbacks = [InterferenceCallback(window=30), evaluation, greedy, poison, Every(199, look)]
    small(tensorboard_log=tmp_path).learn(200, callback=callbacks)
    assert charts == dict.fromkeys([*cards, "6_positive_is_harm", "raised", "laptop"], True)


def test_two_callbacks_side_by_side(tmp_path):
    callbacks = [InterferenceCallback(), InterferenceCallback(name="layers", blocks="layers")]
    small(tensorboard_log=tmp_path).learn(100, callback=callbacks)
    assert curve(tmp_path / "DQN_1", "layers/block/q_net.2")
    assert read_record(tmp_path / "DQN_1", "layers").info.blocks == [
        "q_net.0",
        "q_net.2",
        "q_net.4",
    ]
    assert read_record(tmp_path / "DQN_1").info.blocks == ["trunk", "head"]


def test_without_a_log_folder_nothing_is_written():
    callback = InterferenceCallback()
    model = small().learn(100, callback=callback)
    assert not list(Path(model.logger.dir).iterdir())
    assert callback.summary().measured == 40


def test_a_csv_logger_gets_the_record(tmp_path):
    model = small()
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(100, callback=InterferenceCallback())
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "interference.1.jsonl",
        "progress.csv",
    ]
