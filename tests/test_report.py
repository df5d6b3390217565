"""`interference-monitor report`, on the records of real runs."""

import csv
import json
import shutil
import sys
from functools import partial
from html.parser import HTMLParser

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from browser import chromium, is_on_screen, page_at
from interference_monitor import read_record
from interference_monitor.cli import main
from interference_monitor.diagnosis import overview, summarise
from interference_monitor.diagnosis.runs import group_seeds, load_runs
from interference_sb3 import ForgettingCallback, InterferenceCallback
from runs import Every, curve, small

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


def test_the_page_leads_with_the_runs_and_holds_everything(root, tmp_path):
    report(root, "-o", tmp_path / "new" / "page.html")
    page = Page(tmp_path / "new" / "page.html")
    order = [
        "Likely cause",
        "Worst updates",
        "What to try",
        "Curves over timesteps",
        "At matched steps",
        "Layers over time",
    ]
    assert sorted(order, key=page.text.index) == order
    assert all(
        text in page.text for text in ("Greedy return", "timesteps 320 to 400", "DQN, 2 seeds")
    )
    assert "script" not in page.tags
    assert f"{NASTY}_1" in page.text
    assert NASTY in page.texts  # the block, as a label of the heat map
    assert all(link.startswith(("#", "data:")) for link in page.links)


@pytest.fixture(scope="module")
def fifty(root, tmp_path_factory):
    """50 runs, of which the last one has diverged, and a way to open their report."""
    folder = tmp_path_factory.mktemp("fifty")
    shutil.copytree(root / f"{NASTY}_1", folder / ("z" * 90))
    for number in range(49):
        shutil.copytree(root / f"DQN_{number % 2 + 1}", folder / f"setting{number:02}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overview, "MAX_CHARTED", 3)
        report(folder, "-o", folder / "page.html")
    with chromium() as browser:
        yield folder, partial(page_at, browser, (folder / "page.html").as_uri())


@pytest.mark.parametrize(
    ("width", "height", "rows"), [(390, 844, 3), (800, 900, 6), (1920, 1080, 12)]
)
def test_fifty_runs_read_well_in_a_browser(fifty, width, height, rows):
    folder, open_page = fifty
    expected = sorted(load_runs([folder])[0], key=lambda run: -run.summary.severity)
    sick = expected[0].summary
    with open_page(width, height) as page:
        runs = page.locator("details.run > summary")
        assert runs.locator(".name").all_inner_texts() == [run.label for run in expected]
        assert is_on_screen(runs.nth(rows - 1))
        for part, text in [
            (".verdict", sick.verdict.partition(" Likely")[0]),
            (".cause", sick.cause),
        ]:
            assert is_on_screen(runs.first.locator(part))
            assert text in runs.first.locator(part).inner_text()
        assert is_on_screen(runs.first.locator("svg polyline"))
        runs.first.click()
        assert page.locator("details.run pre").first.inner_text() == str(sick.findings[0].change)
        assert page.locator("details.run").first.locator(".charts > svg").count() == 4

        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        too_wide = """[...document.querySelectorAll('body, body *:not(svg *)')].filter(
            each => each.getBoundingClientRect().right > innerWidth
                || each.scrollWidth > each.clientWidth + 1 && each.clientWidth).length"""
        assert page.evaluate(too_wide) == 0
        label_heights = """[...document.querySelectorAll('svg text')].map(
            text => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a)"""
        assert min(page.evaluate(label_heights)) >= 10
        assert "For this one's, name its folder" in page.locator("details.run").last.inner_text()


def test_the_numbers_are_those_of_the_summary_and_of_tensorboard(root, fifty):
    folder = root / "DQN_1"
    summary = summarise(read_record(folder), read_record(folder, "forgetting"))
    with fifty[1](1_920, 1_080) as page:
        run = page.locator("details.run", has=page.locator(".name", has_text="setting00"))
        labels, texts = (run.locator(name).all_text_contents() for name in ("dt", "dd"))
        shown = run.locator(".return > span").inner_text()
        drawn = run.locator("polyline").get_attribute("points")
    assert [*zip(labels, texts, strict=True)] == [
        (a, b.replace("`", "")) for a, b in summary.rows()
    ]
    steps, returns = np.transpose([*curve(folder, "forgetting/return").items()])
    assert shown == f"{returns[0]:.4g} → {returns.max():.4g} → {returns[-1]:.4g}"
    xs, ys = np.array([point.split(",") for point in drawn.split()], dtype=float).T
    assert np.corrcoef(xs, steps)[0, 1] > 0.999
    assert (np.diff(ys[np.argsort(returns)]) <= 0).all()  # The higher, the nearer to the top.
    assert f"{curve(folder, '0_interference/3_mean_q')[400]:.4g}" in " ".join(texts)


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
    assert "no update was measured" in Page(tmp_path / "5.html").text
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
    for module in ("report", "page", "plots", "drawing"):
        monkeypatch.delitem(sys.modules, f"interference_monitor.diagnosis.{module}", raising=False)
        monkeypatch.delattr(f"interference_monitor.diagnosis.{module}", raising=False)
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
    report(tmp_path, "-o", tmp_path / "page.html")
    assert all(text in Page(tmp_path / "page.html").text for text in ("Left out", "steps repeat"))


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
def test_runs_of_different_tasks_are_not_seeds(vec_env, tmp_path, monkeypatch):
    for seed, task in enumerate(["CartPole-v1", "CartPole-v0", "CartPole-v1"]):
        env = make_vec_env(task, vec_env_cls=vec_env)
        small(env=env, seed=seed, tensorboard_log=tmp_path).learn(30, InterferenceCallback())
        env.close()
    seeds, other = group_seeds(load_runs([tmp_path])[0])
    assert [run.label for run in seeds.runs] == ["DQN_1", "DQN_3"]
    assert "CartPole-v1" in seeds.label
    assert "CartPole-v0" in other.label
    monkeypatch.setattr("interference_monitor.diagnosis.page.MAX_NAMED", 1)
    report(tmp_path, "-o", tmp_path / "page.html")
    assert {"CartPole-v0", "CartPole-v1"} < set(Page(tmp_path / "page.html").texts)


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
