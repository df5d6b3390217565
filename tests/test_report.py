"""`interference-monitor report`, on the records of real runs."""

import csv
import json
import shutil
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from interference_monitor import read_record
from interference_monitor.cli import main
from interference_monitor.diagnosis.runs import group_seeds, load_runs
from interference_sb3 import ForgettingCallback, InterferenceCallback
from runs import Every, small

NASTY = "=<script>$x^$&é"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for seed, rate, steps in [(0, 1e-3, 400), (1, 1e-3, 500), (0, 1e-2, 600)]:
        callbacks = [
            InterferenceCallback(window=50),
            ForgettingCallback("CartPole-v1", eval_freq=75),
        ]
        small(seed=seed, learning_rate=rate, tensorboard_log=root).learn(steps, callback=callbacks)
    poison = Every(451, lambda model: model.q_net.q_net[0].bias.data.fill_(np.nan))
    callbacks = [InterferenceCallback(blocks={NASTY: "q_net.0"}), poison]
    small(tensorboard_log=root).learn(600, callback=callbacks, tb_log_name=NASTY)
    return root


def report(*arguments):
    main(["report", *map(str, arguments)])


def test_the_page_leads_with_findings_and_holds_everything(root, tmp_path):
    report(root, "-o", tmp_path / "new" / "page.html")
    page = Page(tmp_path / "new" / "page.html")
    order = [
        "Findings",
        "Divergence",
        "Curves",
        "At matched steps",
        "Layers over time",
        "Worst updates",
    ]
    assert sorted(order, key=page.text.index) == order
    assert all(
        text in page.text for text in ("Greedy return", "timesteps 320 to 400", "DQN, 2 seeds")
    )
    assert "script" not in page.tags
    assert f"{NASTY}_1" in page.text
    assert NASTY in page.texts  # the block, as a label of the heat map
    assert all(link.startswith(("#", "data:")) for link in page.links)


def test_seeds_are_grouped_only_if_their_settings_agree(root):
    _, seeds, other = group_seeds(load_runs([root, root / "DQN_1"])[0])
    assert seeds.label == "DQN, 2 seeds (learning_rate=0.001)"
    assert other.label == "DQN_3 (learning_rate=0.01)"
    steps, values = seeds.curve("q")
    assert list(steps) == list(range(50, 501, 50))
    np.testing.assert_array_equal(
        values[0], [*read_record(root / "DQN_1").windows["q"], np.nan, np.nan]
    )


def test_csv(root, tmp_path):
    report(root, "-o", tmp_path / "page.html", "--csv", tmp_path / "points.csv")
    with (tmp_path / "points.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    first = [row for row in rows if row["run"] == "DQN_1"]
    tails = [float(row["tail"]) for row in first if row["tail"]]
    assert tails == list(read_record(root / "DQN_1").windows["tail"])
    assert [int(row["timestep"]) for row in first if row["greedy/return"]] == [
        0,
        75,
        150,
        225,
        300,
        375,
    ]
    assert rows[0]["run"] == f"'{NASTY}_1"
    assert [row["tail"] for row in rows if row["nonfinite"] not in ("", "0")] == [""] * 3


def test_a_run_that_is_still_going_or_measured_nothing(tmp_path):
    peek = Every(
        5,
        lambda model: (
            model.num_timesteps in (5, 150)
            and report(tmp_path, "-o", tmp_path / f"{model.num_timesteps}.html")
        ),
    )
    small(tensorboard_log=tmp_path).learn(200, callback=[InterferenceCallback(), peek])
    assert "No update was measured in: DQN_1" in Page(tmp_path / "5.html").text
    assert "Curves" in Page(tmp_path / "150.html").text


@pytest.mark.parametrize(
    ("damage", "message", "alone_fails"),
    [
        (lambda data: b"", "is empty", True),
        (lambda data: data.replace(b'"version": 1', b'"version": 7'), "version 7", True),
        (lambda data: data[:-900], "cut off", False),
    ],
)
def test_a_bad_record_gets_a_message(root, tmp_path, capsys, damage, message, alone_fails):
    (tmp_path / "bad").mkdir()
    record = (root / "DQN_1" / "interference.1.jsonl").read_bytes()
    (tmp_path / "bad" / "interference.1.jsonl").write_bytes(damage(record))
    if alone_fails:
        with pytest.raises(SystemExit, match="1"):
            report(tmp_path, "-o", tmp_path / "page.html")
        assert message in capsys.readouterr().err
    shutil.copytree(root / "DQN_2", tmp_path / "good")
    report(tmp_path, "-o", tmp_path / "page.html")
    assert message in capsys.readouterr().err
    assert message in Page(tmp_path / "page.html").text


def test_other_mistakes(root, tmp_path, capsys, monkeypatch):
    def assert_fails(message, *arguments):
        with pytest.raises(SystemExit, match="1"):
            report(*arguments)
        assert message in capsys.readouterr().err

    assert_fails("is no folder", tmp_path / "missing")
    assert_fails("holds no run record", tmp_path)
    assert_fails("overwrite", root, "-o", root / "DQN_1" / "interference.1.jsonl")
    for module in ("report", "page", "plots"):
        monkeypatch.delitem(sys.modules, f"interference_monitor.diagnosis.{module}")
    monkeypatch.delattr("interference_monitor.diagnosis.plots")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert_fails("`report` extra", root)


def test_a_resumed_checkpoint_is_plotted_in_place_of_the_abandoned_branch(tmp_path):
    save = Every(100, lambda model: model.save(tmp_path / str(model.num_timesteps)))
    model = small(tensorboard_log=tmp_path).learn(
        300, callback=[InterferenceCallback(window=50), save]
    )
    resumed = InterferenceCallback(window=50)
    type(model).load(tmp_path / "100", model.env).learn(100, resumed, reset_num_timesteps=False)
    (tmp_path / "DQN_1" / "interference.3.jsonl").write_text('{"format": "interference-mon')
    (run,), _ = load_runs([tmp_path])
    steps, values = run.curve("q")
    assert list(steps) == [50, 100, 150, 200]
    assert list(values[2:]) == list(resumed.history.windows["q"])
    assert ["Left out" in run.notes[-2], "repeat" in run.notes[-1]] == [True, True]


def test_runs_that_differ_out_of_sight_are_not_seeds(tmp_path):
    def schedule(start):
        return lambda left: start * left

    for seed, start in [(0, 1e-3), (1, 1e-3), (2, 1e-1), (2, 1e-1)]:
        model = small(seed=seed, learning_rate=schedule(start), tensorboard_log=tmp_path / "real")
        model.learn(30, callback=InterferenceCallback())
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "all").symlink_to(tmp_path / "real")
    groups = group_seeds(load_runs([tmp_path / "links"])[0])
    assert [len(group.runs) for group in groups] == [2, 1, 1]


def matched_steps(folder):
    report(folder, "-o", folder / "page.html")
    texts = [text for text in Page(folder / "page.html").texts if text.strip()]
    return texts[texts.index("At matched steps") + 1 : texts.index("Layers over time")]


def test_a_resumed_run_has_figures_at_matched_steps(tmp_path):
    def learn(model, name, steps, **options):
        model.tensorboard_log = tmp_path / name
        callback = InterferenceCallback(window=50, companions=False)
        model.learn(steps, callback, **options)
        windows = read_record(model.logger.dir).windows
        return dict(zip(windows["timestep"], windows["tail"], strict=True))

    model = small()
    first = learn(model, "first", 200)
    resumed = learn(model, "resumed", 300, reset_num_timesteps=False)
    cells = matched_steps(tmp_path)
    assert "no point here" not in cells
    assert f"{first[200]:.3g}" in cells
    assert f"{np.mean([resumed[step] for step in (400, 450, 500)]):.3g}" in cells

    whole = learn(small(seed=1), "whole", 600)
    cells = matched_steps(tmp_path)
    second = cells.index("Means over timesteps 400 to 500, the latest that these runs share.")
    labels = [[c for c in part if "/DQN" in c] for part in (cells[:second], cells[second:])]
    assert labels == [["first/DQN_1", "whole/DQN_1"], ["resumed/DQN_0", "whole/DQN_1"]]
    assert f"{np.mean([whole[step] for step in (400, 450, 500)]):.3g}" in cells[second:]


@pytest.mark.parametrize("vec_env", [DummyVecEnv, SubprocVecEnv])
def test_runs_of_different_tasks_are_not_seeds(vec_env, tmp_path):
    for seed, task in enumerate(["CartPole-v1", "CartPole-v0", "CartPole-v1"]):
        env = make_vec_env(task, vec_env_cls=vec_env)
        small(env=env, seed=seed, tensorboard_log=tmp_path).learn(30, InterferenceCallback())
        env.close()
    seeds, other = group_seeds(load_runs([tmp_path])[0])
    assert [run.label for run in seeds.runs] == ["DQN_1", "DQN_3"]
    assert "CartPole-v1" in seeds.label
    assert "CartPole-v0" in other.label


@pytest.mark.parametrize(("name", "sizes"), [("DQN_{}", [1, 1]), ("seed_{}", [2])])
def test_runs_of_an_unknown_task_are_seeds_only_by_name(root, tmp_path, name, sizes):
    for number in (1, 2):
        header, rest = (root / f"DQN_{number}/interference.1.jsonl").read_text().split("\n", 1)
        header = json.loads(header)
        header["info"]["setup"]["task"] = "Box(-inf, inf, (4,), float32)"  # as 0.2.0 could write
        (folder := tmp_path / name.format(number)).mkdir()
        (folder / "interference.1.jsonl").write_text(f"{json.dumps(header)}\n{rest}")
    assert [len(group.runs) for group in group_seeds(load_runs([tmp_path])[0])] == sizes
    report(tmp_path, "-o", tmp_path / "page.html")
    assert ("do not name their task" in Page(tmp_path / "page.html").text) == (len(sizes) > 1)
