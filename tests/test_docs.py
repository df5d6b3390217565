"""The README and every page under docs/: their snippets run, and their links lead somewhere.

The Python snippets of a page run in order, in one namespace and an empty folder. Each `learn()` is
cut short. What a page takes for granted comes from its function in before_snippets.py.
"""

import logging
import re
import textwrap
from pathlib import Path

import pytest
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

import before_snippets
from interference_monitor.studies import read_spec

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TIMESTEPS = 256
ROLLOUT = 128
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def snippets(page, *languages):
    """Each is padded, so that a traceback names its line in the page."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, fence.start(2)) + textwrap.dedent(fence[2])
        for fence in _FENCE.finditer(text)
        if fence[1] in languages
    ]


def for_each(pages):
    pages = list(pages)
    return pytest.mark.parametrize("page", pages, ids=[str(p.relative_to(ROOT)) for p in pages])


@pytest.fixture
def _short_runs(monkeypatch):
    setup_learn, setup_model = BaseAlgorithm._setup_learn, OnPolicyAlgorithm._setup_model

    def learn_briefly(model, timesteps, *args, **kwargs):
        return setup_learn(model, min(timesteps, TIMESTEPS), *args, **kwargs)

    def with_short_rollouts(model):
        model.n_steps = min(model.n_steps, ROLLOUT)
        setup_model(model)

    monkeypatch.setattr(BaseAlgorithm, "_setup_learn", learn_briefly)
    monkeypatch.setattr(OnPolicyAlgorithm, "_setup_model", with_short_rollouts)


@for_each(page for page in PAGES if snippets(page, "python", "py"))
@pytest.mark.usefixtures("_short_runs")
def test_the_python_snippets_run(page, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    prepare = getattr(before_snippets, page.stem.lower().replace("-", "_"), dict)
    names = {"__name__": "__main__"} | (prepare() or {})
    for snippet in snippets(page, "python", "py"):
        capsys.readouterr()
        exec(compile(snippet, page, "exec"), names)
        if re.search(r"^print\(", snippet, re.MULTILINE):
            assert capsys.readouterr().out.strip()
    # A monitor that fails says so in the log, and lets training go on.
    assert not [entry.message for entry in caplog.records if entry.levelno >= logging.ERROR]


def test_the_readme_has_a_snippet_to_run():
    assert "InterferenceCallback" in snippets(ROOT / "README.md", "python")[0]


def test_the_manuals_study_specs_are_valid(tmp_path):
    specs = snippets(ROOT / "docs" / "studies.md", "toml")
    assert specs
    for text in specs:
        (tmp_path / "spec.toml").write_text(text, encoding="utf-8")
        assert len(read_spec(tmp_path / "spec.toml", "interference_sb3.studies:train").settings) > 1


def prose(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub names them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@for_each([*PAGES, ROOT / "CHANGELOG.md"])
def test_links_within_the_project_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
