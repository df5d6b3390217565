"""Quick trial functions for the tests of studies. Workers import them by name."""

import os
import time
from pathlib import Path

import numpy as np


def noted(*, seed, folder, diary: str, x: float = 1.0, seconds: float = 0.0, fate: str = "well"):
    """Notes each start in `diary`, and draws from the global generator."""
    with open(diary, "a") as file:
        print(x, seed, os.getpid(), file=file)
    np.random.seed(seed)
    time.sleep(seconds)
    if fate == "raises" and not Path(diary).with_suffix(".mended").exists():
        raise RuntimeError("<b>out of luck</b>")
    if fate == "crashes":
        os._exit(1)
    (folder / "inner").mkdir()
    (folder / "inner" / "where.txt").write_text(str(folder))
    return {"score": np.inf if fate == "diverges" else x + np.random.rand(), "absent": None}
