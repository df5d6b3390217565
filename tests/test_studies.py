"""`interference-monitor study`, on real processes and a real Dask cluster."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest

from interference_monitor.cli import main
from interference_monitor.studies import read_spec, sources
from interference_monitor.studies import study as study_module
from interference_monitor.studies.folder import Result, open_folder
from interference_monitor.studies.report import read_results, write_table
from interference_monitor.studies.workers import run_trial

BIN = Path(sys.executable).parent
WITH_TRIALS = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}


@pytest.fixture
def start():
    processes = []

    def run(command, *arguments, **options):
        line = [BIN / command, *map(str, arguments)]
        processes.append(subprocess.Popen(line, env=WITH_TRIALS, **options))
        return processes[-1]

    yield run
    for process in processes:
        process.kill()
        process.wait()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_after_a_kill_no_finished_run_is_repeated(study, start):
    study.write(4, "seconds = 0.4\n[grid]\nx = [1, 2]")
    command = start("interference-monitor", *study.arguments, "--workers", 1)
    wait_for(lambda: len(study.finished()) >= 3)
    workers = psutil.Process(command.pid).children(recursive=True)
    command.send_signal(signal.SIGKILL)
    command.wait()
    wait_for(lambda: not any(w.is_running() and w.status() != "zombie" for w in workers))
    before, started = study.finished(), len(study.starts())
    assert len(before) < 8

    main(study.arguments)
    assert before.items() <= study.finished().items()
    assert len(study.starts()) - started == 8 - len(before)
    expected = [x + np.random.RandomState(seed).rand() for x in (1, 2) for seed in range(4)]
    assert [float(row["score"]) for row in study.rows()] == pytest.approx(expected, rel=1e-5)


def test_a_real_cluster_survives_the_loss_of_a_worker(study, start, tmp_path):
    contact, local = tmp_path / "scheduler.json", ["--host", "127.0.0.1", "--no-dashboard"]
    local += ["--dashboard-address", "127.0.0.1:0"]
    start("dask", "scheduler", *local, "--port", 0, "--scheduler-file", contact)
    wait_for(lambda: contact.exists() and contact.read_text().endswith("}"))
    address = json.loads(contact.read_text())["address"]
    # Two threads each: runs in one process must still not share the global generator.
    workers = [
        start("dask", "worker", address, *local, "--no-nanny", "--nthreads", 2) for _ in "ab"
    ]
    study.write(6, "seconds = 0.5\n[grid]\nx = [1, 2]")
    command = start("interference-monitor", *study.arguments, "--scheduler", address)
    wait_for(lambda: any(pid == workers[0].pid for *_, pid in study.starts()))
    workers[0].kill()
    assert command.wait(120) == 0

    expected = [x + np.random.RandomState(seed).rand() for x in (1, 2) for seed in range(6)]
    assert [float(row["score"]) for row in study.rows()] == pytest.approx(expected, rel=1e-5)
    assert workers[1].pid in {pid for *_, pid in study.starts()}
    places = [Path(file.read_text()) for file in study.out.glob("runs/*/*/inner/where.txt")]
    assert len(places) == 12
    assert not any(place.is_relative_to(study.out) for place in places)


def test_failed_and_diverged_runs_are_counted_and_can_be_retried(study, capsys):
    study.write(1, "[grid]\nfate = ['well', 'raises', 'diverges']\n[[cases]]\nlabel = '=<i>'")
    for _ in range(2):
        with pytest.raises(SystemExit, match="3"):
            main([*study.arguments, "--workers", "1"])
        assert "1 finished, 1 diverged, 1 failed" in capsys.readouterr().out
    assert len(study.starts()) == 3
    rows = study.rows()
    assert [(row["status"], bool(row["score"])) for row in rows] == [
        ("finished", True),
        ("failed", False),
        ("diverged", False),
    ]
    assert rows[0]["setting"] == "'=<i>, fate=well"
    page = (study.out / "report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("1 (1 failed)", "not measured", "&lt;b&gt;out of luck"))
    assert "<i>" not in page

    study.diary.with_suffix(".mended").touch()
    main([*study.arguments, "--retry-failed"])
    assert "2 finished, 1 diverged, 0 failed" in capsys.readouterr().out
    assert len(study.starts()) == 4


def test_a_run_that_kills_its_worker_fails_alone(study):
    study.write(1, "[grid]\nfate = ['crashes', 'well', 'diverges']")
    no_retry = dask.config.set(
        # With no retry, a run that waits on the dying worker would fail too.
        {
            "distributed.scheduler.allowed-failures": 0,
            "distributed.scheduler.worker-saturation": 1.0,
        }
    )
    with no_retry, pytest.raises(SystemExit, match="3"):
        main([*study.arguments, "--workers", "1"])
    assert [row["status"] for row in study.rows()] == ["failed", "finished", "diverged"]


def stored(study, seeds, rest):
    """Opens the folder, and fills in any missing run."""
    study.write(seeds, rest)
    spec, new = read_spec(study.spec, ""), 0
    with open_folder(study.out, spec) as folder:
        for setting in spec.settings:
            for seed in setting.seeds:
                if folder.result(setting, seed) is None:
                    folder.store(setting, seed, Result("finished"), {})
                    new += 1
    return new


def test_a_spec_may_grow_but_not_change(study):
    assert stored(study, 2, "x = 1") == 2
    assert stored(study, 3, "[grid]\nx = [2, 1.0]") == 4
    before = study.finished()
    for seeds, rest, message in [
        (3, "seconds = 1\n[grid]\nx = [2, 1]", "`seconds` was not set"),
        (3, "[grid]\nx = [2, 3]", "`x` was 1.0"),
        (2, "[grid]\nx = [2, 1]", r"seeds \[2\]"),
    ]:
        with pytest.raises(ValueError, match=f"another spec: .*{message}"):
            stored(study, seeds, rest)
    assert study.finished() == before
    assert stored(study, 3, "[grid]\nx = [1, 2]") == 0


def test_a_folder_of_format_1_opens(study):
    run = study.out / "runs" / "1-old" / "seed-0"
    run.mkdir(parents=True)
    (run / "result.json").write_text(
        '{"status": "finished", "figures": {"return": 7.5}, "cpu_seconds": 1.0, "error": null}'
    )
    (study.out / "study.json").write_text(
        '{"format": "interference-monitor study", "version": 1, "code": null, "settings": '
        '[{"folder": "1-old", "values": {"env": "CartPole-v1", "timesteps": 100}, "seeds": [0]}], '
        '"trial": "interference_sb3.studies:train"}'
    )
    study.spec.write_text("seeds = 1\n[settings]\ntimesteps = 100\nenv = 'CartPole-v1'")
    main(study.arguments)
    assert [(row["return"], row["cpu_seconds"]) for row in study.rows()] == [("7.5", "1.0")]


def test_runs_that_have_no_result_bind_nobody(study):
    stored(study, 1, "x = 1")
    study.write(30, "[grid]\nx = [1, 30]")
    spec = read_spec(study.spec, "")
    with open_folder(study.out, spec) as folder:
        folder.store(spec.settings[1], 0, Result("failed", error="No."), {})
    assert stored(study, 1, "[grid]\nx = [1, 3]") == 1


def test_an_edited_trial_does_not_mix_with_its_old_results(study, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    study.spec.write_text("trial = 'edited:run'\nseeds = 1\n[settings]\nstatus = 'on'")

    def spec_with(body):
        (tmp_path / "edited.py").write_text(f"def run(seed, folder, **settings):\n    {body}\n")
        return read_spec(study.spec, "")

    spec = spec_with("return {'status': 1234567}")
    with open_folder(study.out, spec) as folder:
        folder.store(spec.settings[0], 0, *run_trial(spec.trial, spec.settings[0].values, 0))
        write_table(read_results(spec, folder), folder)
    cells = [study.rows()[0][name] for name in ("status", "settings/status", "result/status")]
    assert cells == ["finished", "on", "1234567.0"]
    assert spec_with("return {'status': 1234567}  # a comment") == spec
    with pytest.raises(ValueError, match="other code"), open_folder(study.out, spec_with("pass")):
        pass


@pytest.fixture
def own_algorithm(study, tmp_path, monkeypatch):
    """Runs a study of a user's class in this process, which is quicker than starting workers."""

    def run_all(trial, runs, *_):
        for setting, seed in runs:
            yield setting, seed, *run_trial(trial, setting.values, seed)

    def write(seeds, body):
        (tmp_path / "my_dqn.py").write_text(f"from interference_sb3 import DQN\n{body}\n")
        settings = "env = 'CartPole-v1'\ntimesteps = 100\nevaluation.eval_freq = 100"
        study.spec.write_text(f"seeds = {seeds}\n[settings]\nalgorithm = 'my_dqn:DQN'\n{settings}")

    monkeypatch.setattr(study_module, "run_all", run_all)
    monkeypatch.setattr(study_module, "write_page", lambda *_: Path("report.html"))
    first_digest = functools.cache(sources.digest_of_module)
    monkeypatch.setattr("interference_monitor.studies.workers._first_digest", first_digest)
    monkeypatch.syspath_prepend(tmp_path)
    yield write
    sys.modules.pop("my_dqn", None)


def test_an_edited_algorithm_adds_no_runs(study, own_algorithm, capsys):
    own_algorithm(1, "RATE = 1")
    main(study.arguments)
    own_algorithm(2, "RATE = 2")
    with pytest.raises(SystemExit, match="1"):
        main(study.arguments)
    assert "made with other code in my_dqn," in capsys.readouterr().err
    assert len(study.rows()) == 1
    own_algorithm(2, "RATE = 1  # as it was")
    main(study.arguments)
    assert len(study.rows()) == 2


def test_a_worker_that_still_has_the_old_code_adds_no_runs(study, own_algorithm, capsys):
    own_algorithm(1, "RATE = 1")
    main(study.arguments)
    shutil.rmtree(study.out)
    own_algorithm(1, "RATE = 2")
    with pytest.raises(SystemExit, match="1"):
        main(study.arguments)
    assert "A worker has other code in my_dqn " in capsys.readouterr().err
    assert not study.finished()


@pytest.mark.parametrize(
    "file",
    [
        "interference_sb3/value_based/algorithms.py",
        "interference_monitor/results/iterations.py",
        "stable_baselines3/dqn/dqn.py",
    ],
)
def test_a_change_to_a_built_in_algorithm_or_figure_is_noticed(file, monkeypatch):
    before, read = sources.sources_of([]), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda p: read(p) + b"x = 1" * p.match(file))
    assert sources.differences(before, sources.sources_of([])) == [file.partition("/")[0]]


def test_other_peoples_files_and_a_running_study_are_left_alone(study, tmp_path):
    study.write(1, "")
    spec = read_spec(study.spec, "")
    (tmp_path / "report.html").touch()
    with pytest.raises(ValueError, match="is no study"), open_folder(tmp_path, spec):
        pass
    with open_folder(study.out, spec), pytest.raises(ValueError, match="Another command"):
        stored(study, 1, "")
    (study.out / "study.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match="Upgrade"):
        stored(study, 1, "")
