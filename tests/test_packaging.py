"""The project as pip installs it, used away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from interference_monitor import read_record

ROOT = Path(__file__).parent.parent
PACKAGES = "interference_monitor", "interference_sb3"


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def install(source, target):
    """Its dependencies are this environment's."""
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"
    run(sys.executable, "-m", "pip", "install", *offline, "--target", target, source)
    return target


def contents(site):
    files = (path for name in PACKAGES for path in (site / name).rglob("*.*"))
    return {path.relative_to(site): path.read_bytes() for path in files if path.suffix != ".pyc"}


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, ROOT)
    return install(next(folder.glob("*.whl")), folder / "site")


def test_the_readmes_snippet_and_inspect_run_from_the_wheel(from_wheel, tmp_path):
    assert all((from_wheel / name / "py.typed").exists() for name in PACKAGES)
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(from_wheel)}}
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    code = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1].replace("50_000", "1_000")
    code += "model.save('model'); import interference_sb3; print(interference_sb3)"
    output = run(sys.executable, "-c", code, **away)
    assert " of 225 updates" in output
    assert str(from_wheel) in output
    assert read_record(tmp_path / "runs" / "DQN_1").info.updates == 225

    command = from_wheel / "bin" / "interference-monitor"
    assert "of 128 trial updates" in run(
        command, "inspect", "model.zip", "--env=CartPole-v1", **away
    )


def test_a_git_url_installs_the_same_files(from_wheel, tmp_path):
    """From a repository of the working tree, whose changes may not be committed yet."""
    copy = tmp_path / "repository"
    for name in ("interference_monitor", "integrations"):
        shutil.copytree(ROOT / name, copy / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], [*author, "commit", "--message=All"]):
        run("git", *command, cwd=copy)
    from_git = install(f"git+{copy.as_uri()}", tmp_path / "site")
    assert contents(from_git) == contents(from_wheel)
    assert (from_git / "bin" / "interference-monitor").exists()
