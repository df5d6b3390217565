import runpy
import sys

import pytest
import torch
from hypothesis import settings

from interference_sb3.inspection import trial
from runs import EXAMPLES
from study_files import Study

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture
def example(tmp_path, monkeypatch):
    def run(name, steps):
        monkeypatch.setattr(sys, "argv", [name, "--steps", str(steps), "--logs", str(tmp_path)])
        monkeypatch.syspath_prepend(EXAMPLES)
        return runpy.run_path(str(EXAMPLES / f"{name}.py"))

    return run


@pytest.fixture(autouse=True)
def _no_failure_of_the_monitor(caplog):
    """Here its warnings are errors, so it logs a failure that no test expects."""
    yield
    errors = [record for record in caplog.get_records("call") if record.levelname == "ERROR"]
    assert not [record.getMessage() for record in errors if record.name == "interference_monitor"]


@pytest.fixture(autouse=True)
def _private_minari_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path)


@pytest.fixture
def _short_inspections(monkeypatch, tmp_path):
    for name, value in {"GATHERED": 120, "_UPDATES": 8, "_PLAYED_STEPS": 100}.items():
        monkeypatch.setattr(trial, name, value)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
