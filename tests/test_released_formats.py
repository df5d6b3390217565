"""What version 0.2.0 stored must open whole, with the values that 0.2.0 itself read from it."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import interference_sb3
from interference_monitor import Transitions, read_record
from interference_monitor.cli import main
from interference_sb3 import InterferenceCallback
from released.write import (
    MODELS,
    cart_pole,
    describe_model,
    describe_record,
    describe_transitions,
    plain,
)
from runs import changed, small, weights

ARCHIVE = Path(__file__).parent / "released" / "0.2.0.tar.xz"
RUNS = ["resumed", "sampled", "diverged", "ppo"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(ARCHIVE, folder)
    return folder


@pytest.fixture(scope="module")
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def assert_holds(found, old, where="file"):
    """All that was read then is read now. A later version may add columns and fields."""
    if isinstance(old, dict):
        for name, part in old.items():
            assert name in found, f"{where} lacks {name}"
            assert_holds(found[name], part, f"{where}: {name}")
    elif isinstance(old, list) and any(isinstance(part, dict) for part in old):
        for found_part, part in zip(found, old, strict=True):
            assert_holds(found_part, part, where)
    else:
        assert json.dumps(found) == json.dumps(old), where  # in which NaN equals NaN


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("algorithm", ["DQN", "FQI", "API"])
def test_a_model_loads_and_goes_on_learning(stored, expected, algorithm, kind):
    name = f"models/{algorithm}-{kind}.zip"
    model = getattr(interference_sb3, algorithm).load(stored / name, cart_pole(kind), device="cpu")
    found = plain(describe_model(model, kind))
    assert_holds(found["exact"], expected[name]["exact"])
    np.testing.assert_allclose(found["q"], expected[name]["q"], rtol=1e-4, atol=1e-5)

    before, updates = weights(model.q_net), model._n_updates
    model.learn(8, reset_num_timesteps=False)
    assert model.num_timesteps == 24
    assert model._n_updates > updates
    if algorithm == "API":
        assert (model.paper, model.value_range, model.target_steps) == (True, None, 1)
    assert "q_net.2.bias" in changed(before, model.q_net)
    assert all(parameter.isfinite().all() for parameter in model.q_net.parameters())


def test_every_record_opens_with_its_tables(stored, expected):
    names = [name for name in expected if name.endswith(".jsonl")]
    assert len(names) == 9
    for name in names:
        history = read_record((stored / name).parent, Path(name).name.partition(".")[0])
        assert_holds(plain(describe_record(history)), expected[name], name)


def test_the_records_make_a_report(stored, tmp_path, capsys):
    main(["report", str(stored / "records"), "-o", str(tmp_path / "page.html")])
    assert not capsys.readouterr().err
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert all(f"<b>{run}</b>" in page for run in RUNS)
    assert "Greedy return" in page


@pytest.mark.parametrize("run", RUNS)
def test_transitions_load(stored, expected, run):
    name = f"transitions/{run}.npz"
    assert plain(describe_transitions(Transitions.load(stored / name))) == expected[name]


def test_transitions_serve_as_an_eval_set(stored):
    callback = InterferenceCallback(eval_set=stored / "transitions" / "resumed.npz")
    small().learn(40, callback)
    assert callback.history.updates["accuracy_change"].any()


def test_a_study_opens_whole_but_gains_no_runs(stored, tmp_path, capsys):
    def table():
        with (study / "results.csv").open(encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    def assert_is_whole():
        assert_holds(table(), old_table)
        assert {f: f.read_bytes() for f in study.glob("runs/*/*/*")} == old_files
        assert "Greedy return" in (study / "report.html").read_text(encoding="utf-8")
        (study / "report.html").unlink()

    study, spec = shutil.copytree(stored / "study", tmp_path / "study"), tmp_path / "study.toml"
    old_table, old_files = table(), {f: f.read_bytes() for f in study.glob("runs/*/*/*")}
    spec.write_text((stored / "study.toml").read_text().replace("seeds = 1", "seeds = 2"))
    with pytest.raises(SystemExit, match="1"):
        main(["study", str(spec), "--out", str(study)])
    assert "made with other code in interference_monitor" in capsys.readouterr().err
    assert_is_whole()
    main(["study", str(stored / "study.toml"), "--out", str(study)])
    assert_is_whole()
