"""The built wheel, used away from the checkout."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

from interference_monitor import read_record

ROOT = Path(__file__).parent.parent


def test_the_readmes_snippet_runs_from_the_wheel(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    assert all(
        (tmp_path / name / "py.typed").exists()
        for name in ("interference_monitor", "interference_sb3")
    )

    snippet = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    code = snippet.replace("50_000", "1_000") + "import interference_sb3; print(interference_sb3)"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert "225 of 225 updates" in output
    assert str(tmp_path) in output
    assert read_record(tmp_path / "runs" / "DQN_1").info.updates == 225
