"""The run record."""

import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest
from stable_baselines3.common.logger import configure

from interference_monitor import read_record
from interference_monitor.diagnosis import summarise
from interference_sb3 import InterferenceCallback
from runs import Every, assert_same_tables, curve, small

STOPPED_RUN = """
import os, signal, sys
from runs import Every, small
from interference_sb3 import InterferenceCallback
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

stop = Every(350, lambda _: os.kill(os.getpid(), getattr(signal, sys.argv[2])))
small(tensorboard_log=sys.argv[1]).learn(1000, callback=[InterferenceCallback.paper(), stop])
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, callback = tmp_path_factory.mktemp("runs"), InterferenceCallback(measure_every=2)
    small(tensorboard_log=folder).learn(500, callback=callback)
    return folder / "DQN_1" / "interference.1.jsonl", callback


def test_the_record_holds_the_whole_history(run):
    file, callback = run
    for path in (file, file.parent, str(file)):
        record = read_record(path)
        for table in ("updates", "iterations", "windows"):
            assert_same_tables(getattr(record, table), getattr(callback.history, table))
        assert str(summarise(record)) == str(callback.summary())


@pytest.mark.parametrize(("signal", "last"), [("SIGKILL", 300), ("SIGINT", 348)])
def test_a_stopped_process(signal, last, tmp_path):
    command = [sys.executable, "-c", STOPPED_RUN, tmp_path, signal]
    assert subprocess.run(command, cwd=Path(__file__).parent, capture_output=True).returncode
    timesteps = read_record(tmp_path / "DQN_1").updates["timestep"]
    assert list(timesteps) == list(range(22, last + 1, 2))
    assert max(curve(tmp_path / "DQN_1", "interference/tail")) == last


def test_the_record_tells_tasks_apart_by_their_options():
    def task(**options):
        callback = InterferenceCallback()
        small(env=gymnasium.make("CartPole-v1", **options)).learn(1, callback=callback)
        return callback.history.info.setup["task"]

    assert task() == task(render_mode="rgb_array") != task(sutton_barto_reward=True)


def test_a_cut_at_any_byte_keeps_the_whole_windows(run, tmp_path):
    data, cut = run[0].read_bytes(), tmp_path / "cut.jsonl"
    for size in range(data.index(b"\n") + 1, len(data) - 1_000, 397):
        cut.write_bytes(data[:size])
        whole_lines = (data[: size + 1]).count(b"\n")
        assert len(read_record(cut).windows["timestep"]) == whole_lines - 1


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\n\n"),
    ],
)
def test_a_resaved_record_reads_the_same(run, resave, tmp_path):
    (tmp_path / "copy").write_bytes(resave(run[0].read_bytes()))
    assert_same_tables(read_record(tmp_path / "copy").updates, run[1].history.updates)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:60], "cut off in its first line"),
        (lambda data: b"step,value\n1,2\n", "not a run record"),
        (lambda data: b"\xff\xd8\xff\x00", "not a run record"),
        (lambda data: data.replace(b'"version": 1', b'"version": 2'), "Upgrade"),
        (lambda data: data.replace(b'{"updates"', b'{"upd', 1), "damaged at line 2"),
        (lambda data: data.replace(b'"updates": "', b'"updates": "AAAA', 1), "cannot be read"),
    ],
)
def test_an_unreadable_record_names_the_cause(run, damage, message, tmp_path):
    (tmp_path / "bad").write_bytes(damage(run[0].read_bytes()))
    with pytest.raises(ValueError, match=message):
        read_record(tmp_path / "bad")


def test_the_wrong_folder_points_to_the_records(run):
    with pytest.raises(FileNotFoundError, match="DQN_1: interference"):
        read_record(run[0].parent.parent)


def test_losing_the_folder_does_not_end_training(tmp_path):
    callback = InterferenceCallback.paper()
    remove = Every(150, lambda _: shutil.rmtree(tmp_path / "DQN_1"))
    model = small()
    model.set_logger(configure(str(tmp_path / "DQN_1"), ["csv"]))
    with pytest.warns(RuntimeWarning, match="Writing stopped"):
        model.learn(200, callback=[callback, remove])
    assert callback.summary().measured == 90


def test_a_record_has_the_live_runs_times(tmp_path):
    callback = InterferenceCallback()
    small(tensorboard_log=tmp_path).learn(100, callback=callback)
    stored, live = read_record(tmp_path / "DQN_1").info, callback.history.info
    assert stored.total_seconds == live.total_seconds > live.monitor_seconds > 0
    assert stored.monitor_seconds == live.monitor_seconds
