"""The outputs of SB3's logger, with real MLflow on a local store and real W&B offline."""

import csv
import json
import random
import sqlite3
import struct
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import DISABLED, KVWriter, Logger, configure

from interference_monitor import read_record
from interference_sb3 import ForgettingCallback, InterferenceCallback
from runs import EXAMPLES, Every, curve, fingerprint, small

STEP = "time/total_timesteps"
MAIN_CURVES = {
    "0_interference/1_return": "return",
    "0_interference/2_interference": "tail",
    "0_interference/3_mean_q": "q",
    "0_interference/4_policy_churn": "policy_churn",
    "interference_companions/return": "return",
    **{f"interference/{name}": name for name in ("tail", "mean", "max", "q", "block/head")},
}
OFFLINE = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}


class Rows(KVWriter):
    def __init__(self):
        self.rows = []

    def write(self, key_values, key_excluded, step=0):
        assert key_values.keys() == key_excluded.keys()  # SB3's writers zip the two.
        self.rows.append((step, dict(key_values)))

    def points(self, tag):
        return [(step, row[tag]) for step, row in self.rows if tag in row]


def logging_to(model, *outputs):
    model.set_logger(Logger(None, list(outputs)))
    return model


def expected_points(windows, column):
    known = ~np.isnan(windows[column])
    assert known.sum() >= 3
    return list(zip(windows["timestep"][known], windows[column][known], strict=True))


def csv_rows(folder):
    with (folder / "progress.csv").open() as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def points_in(rows, tag, step=STEP):
    return [(row[step], row[tag]) for row in rows if tag in row]


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_every_output_gets_every_point_and_sb3s_rows_stay_whole(algorithm, tmp_path, capsys):
    def train(folder, *callbacks):
        logger, own = configure(str(folder), ["stdout", "log", "csv", "json"]), Rows()
        logger.output_formats.append(own)
        model = small(algorithm)
        model.set_logger(logger)
        model.learn(250, callback=list(callbacks))
        console = capsys.readouterr().out.splitlines()[1:]
        return own, [line for line in console if "fps" not in line and "elapsed" not in line]

    def without_clock(rows):
        return [{k: v for k, v in row.items() if k == STEP or "time/" not in k} for row in rows]

    callback = InterferenceCallback(window=40)
    (_, plain_console), (own, console) = train(tmp_path / "plain"), train(tmp_path, callback)
    assert console == plain_console
    assert "interference" not in "".join((tmp_path / "log.txt").read_text().splitlines()[1:])
    rows = csv_rows(tmp_path)
    of_sb3 = [row for row in rows if "interference/q" not in row]
    assert without_clock(of_sb3) == without_clock(csv_rows(tmp_path / "plain")) != []
    lines = [*map(json.loads, (tmp_path / "progress.json").read_text().splitlines())]
    for tag, column in MAIN_CURVES.items():
        expected = expected_points(callback.history.windows, column)
        assert points_in(rows, tag) == points_in(lines, tag) == own.points(tag) == expected


@pytest.mark.parametrize(("algorithm", "n_envs"), [(DQN, 1), (DQN, 3), (PPO, 3)])
def test_steps_never_go_back(algorithm, n_envs):
    """W&B drops a row whose step lies before the last one."""
    rows, bursts = Rows(), {"train_freq": 70} if algorithm is DQN else {}
    model = logging_to(small(algorithm, make_vec_env("CartPole-v1", n_envs), **bursts), rows)
    model.learn(800, callback=InterferenceCallback(window=50), log_interval=1)
    steps = [step for step, _ in rows.rows]
    assert steps == sorted(steps)
    assert len(steps) > len(rows.points("interference/tail")) >= 4


def test_greedy_returns_and_offline_training_are_logged():
    rows, greedy = Rows(), ForgettingCallback("CartPole-v1", eval_freq=30, n_eval_episodes=2)
    model = logging_to(small(), rows).learn(100, callback=greedy, log_interval=None)
    assert rows.points("forgetting/return") == expected_points(greedy.history.evaluations, "return")
    with InterferenceCallback(window=10).offline(model):
        model.train(20, 16)
    assert rows.points("time/gradient_steps") == [(10, 10), (20, 20)]


def test_a_finding_reaches_the_text_log_and_the_count_of_findings(tmp_path):
    model = small()
    model.set_logger(configure(str(tmp_path), ["log", "csv"]))
    poison = Every(50, lambda model: model.q_net.q_net[0].bias.data.fill_(np.nan))
    model.learn(80, callback=[InterferenceCallback(window=20), poison])
    assert (tmp_path / "log.txt").read_text().count("interference: Divergence") == 1
    counts = dict(points_in(csv_rows(tmp_path), "0_interference/5_findings"))
    assert counts == {40: 0, 60: 1, 80: 1}


def test_a_finding_after_the_last_window_is_counted():
    model = logging_to(small(learning_starts=100), rows := Rows())
    poison = Every(5, lambda model: model.q_net.q_net[0].bias.data.fill_(np.nan))
    model.learn(10, callback=[callback := InterferenceCallback(), poison])
    callback.close()
    assert rows.points("0_interference/5_findings") == [(10, 1)]


def test_an_output_that_fails_or_draws_random_numbers_harms_nothing_else():
    class Careless(KVWriter):
        def write(self, key_values, key_excluded, step=0):
            random.random(), np.random.rand(), torch.rand(1)
            key_values.clear()
            raise ConnectionError("no server")

    expected, rows = fingerprint(small().learn(100, log_interval=None)), Rows()
    model = logging_to(small(), Careless(), rows)
    with pytest.warns(RuntimeWarning, match="Careless failed.*no server") as warned:
        model.learn(100, callback=InterferenceCallback(window=20), log_interval=None)
    assert sum("Careless" in str(warning.message) for warning in warned) == 1
    assert len(rows.points("interference/tail")) == 4
    assert fingerprint(model) == expected


def test_curves_that_go_nowhere_are_mentioned_once(tmp_path, caplog):
    def mentions(model, *others):
        caplog.clear()
        callback = InterferenceCallback(window=20)
        for _ in range(2):
            model.learn(70, callback=[callback, *others])
        return caplog.text.count("kept in memory only")

    assert mentions(small()) == mentions(small(verbose=1)) == 1
    assert mentions(small(tensorboard_log=tmp_path)) == mentions(logging_to(small(), Rows())) == 0
    assert not mentions(small(), Every(5, lambda model: model.logger.output_formats.append(Rows())))
    silent = logging_to(small(), rows := Rows())
    silent.logger.set_level(DISABLED)
    assert (mentions(silent), rows.rows) == (0, [])


def wandb_rows(folder):
    """W&B reads runs only from its server. Offline it writes a log in LevelDB's format."""
    from wandb.proto.wandb_internal_pb2 import Record  # noqa: PLC0415

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, place, pieces, head, block = path.read_bytes(), 7, b"", struct.Struct("<4xHB"), 32_768
    while place < len(data):
        length, kind = head.unpack_from(data, place)
        place += head.size + length
        pieces += data[place - length : place]
        if kind in (1, 4):  # a whole record, or the last piece of one
            items, pieces = Record.FromString(pieces).history.item, b""
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
        if -place % block < head.size:
            place += -place % block


def test_the_same_points_in_tensorboard_csv_mlflow_and_wandb(tmp_path, monkeypatch):
    private = {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in (OFFLINE | private).items():
        monkeypatch.setenv(name, value)
    script = [sys.executable, EXAMPLES / "trackers.py", "--steps", "1000", "--logs", tmp_path]
    subprocess.run(script, check=True, cwd=tmp_path)
    query = "select step, value from metrics join runs using (run_uuid) where name = ? and key = ?"
    for name in ("DQN", "PPO"):
        folder = tmp_path / name
        windows, rows = read_record(folder).windows, csv_rows(folder)
        of_wandb = list(wandb_rows(folder))
        for tag, column in MAIN_CURVES.items():
            expected = expected_points(windows, column)
            with closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
                assert sorted(store.execute(query, (name, tag))) == expected
            assert points_in(rows, tag) == points_in(of_wandb, tag, "global_step") == expected
            assert curve(folder, tag) == {step: np.float32(value) for step, value in expected}


def test_a_blocks_name_cannot_break_sb3s_csv_file(tmp_path):
    model = small()
    model.set_logger(configure(str(tmp_path), ["csv"]))
    callback = InterferenceCallback(blocks={'first, "wide"': ["q_net.0"]}, window=50)
    model.learn(200, callback)
    model.logger.close()
    with (tmp_path / "progress.csv").open() as file:
        header, *rows = csv.reader(file)
    assert "interference/block/first_ _wide_" in header
    assert {len(row) for row in rows} == {len(header)}
