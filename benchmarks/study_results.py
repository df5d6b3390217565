"""Copies the tables of two studies from studies/ to the evidence, with figures from their records.

The records are too large to keep, and the claims need to know how a run changed over time.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.claims import EVIDENCE, QUARTERS
from interference_monitor import History, measures, read_record
from interference_monitor.diagnosis import summarise

STUDIES = Path("studies")


def run(_workloads: list[str], _scale: float) -> None:
    for name in ("remedies", "stability"):
        runs = pd.read_csv(STUDIES / name / "results.csv", dtype=str)
        settings = json.loads((STUDIES / name / "study.json").read_text())["settings"]
        folders = [
            STUDIES / name / "runs" / setting["folder"] / f"seed-{seed}"
            for setting in settings
            for seed in setting["seeds"]
        ]
        ended = filter(Path.exists, folders)  # in the order of the table
        figures = [_figures(*run) for run in zip(ended, runs["timesteps"].map(int), strict=True)]
        runs.join(pd.DataFrame(figures)).to_csv(EVIDENCE / "results" / f"{name}.csv", index=False)


def _figures(folder: Path, timesteps: int) -> dict[str, float | None]:
    history = read_record(folder)
    late = read_record(folder, "forgetting").since(timesteps // 2).evaluations
    figures = {
        "lowest_q": history.windows["q"].min(),
        "highest_q": history.windows["q"].max(),
        "late/return": late["return"].mean(),
        "late/forgetting": measures.tail_mean(late["forgetting"]),
        "late/interference": summarise(history.since(timesteps // 2)).interference,
    }
    for number, name in enumerate(QUARTERS):
        figures[name] = _heads_share(history, number * timesteps / 4, (number + 1) * timesteps / 4)
    return figures


def _heads_share(history: History, start: float, stop: float) -> float | None:
    updates = history.updates
    within = (start < updates["timestep"]) & (updates["timestep"] <= stop)
    within &= np.isfinite(updates["accuracy_change"])
    changes = {
        block: (updates[f"accuracy_change/{block}"] * updates["one_in"])[within]
        for block in history.info.blocks
    }
    return measures.block_percentages(changes).get("head")
