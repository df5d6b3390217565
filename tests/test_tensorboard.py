"""Real event files, and the user's other logs."""

import csv
import re
import textwrap
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.logger import configure

from interference_monitor import read_record
from interference_monitor.results.windows import window_for
from interference_sb3 import InterferenceCallback
from runs import curve, events, random_transitions, small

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
        assert list(points) == list(range(100, 1_001, 100))
        np.testing.assert_allclose(list(points.values()), windows[name], rtol=1e-6)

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


def test_console_and_csv_logs_stay_as_they_were(tmp_path, capsys):
    logs = []
    for callbacks in ([], [InterferenceCallback()]):
        folder = tmp_path / str(len(callbacks))
        model = small()
        model.set_logger(configure(str(folder), ["stdout", "csv", "tensorboard"]))
        model.learn(400, callback=callbacks)
        with (folder / "progress.csv").open() as file:
            rows = [
                {k: v for k, v in row.items() if "time/" not in k} for row in csv.DictReader(file)
            ]
        console = capsys.readouterr().out.splitlines()[1:]
        logs.append(
            (rows, [line for line in console if "fps" not in line and "elapsed" not in line])
        )
    assert logs[0] == logs[1]
    assert len(logs[0][0]) > 2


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
