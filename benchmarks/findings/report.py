"""The tables of docs/evidence/findings.md."""

import csv
from collections.abc import Iterable, Sequence

import numpy as np

from benchmarks import tables
from benchmarks.findings import truth, warning
from benchmarks.findings.scoring import FOLDER, SICK, Judged, folder_of, greedy_returns, judged
from benchmarks.findings.setups import FULL_LENGTH, HELD_OUT, SETUPS, TUNING
from benchmarks.parallel import on_all_cores

SEEDS = (0, 1, 2)
CLEAR_GAIN = 0.05


def run(_workloads: list[str], _scale: float) -> None:
    tuning, held_out = _runs(TUNING, SEEDS), _runs(HELD_OUT, SEEDS)
    _counts("The held-out half", held_out)
    _counts("The tuning half", tuning)
    _mistakes(held_out)
    late = _advice(held_out)
    warning.report(tuning, held_out)
    tables.header("Full-length runs", "Set-up", "Seed", "Truth", "Findings", "Evidence")
    for long in _runs(FULL_LENGTH, SEEDS[:1]):
        evidence = long.summary.findings[-1].evidence if long.is_found else ""
        tables.row(long.name, long.seed, long.outcome, long.kinds, evidence)
    with (FOLDER / "findings.csv").open("w", newline="") as file:
        rows = [_row(run, late) for run in (*held_out, *tuning)]
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def _runs(names: Iterable[str], seeds: Sequence[int]) -> list[Judged]:
    cases = [(name, seed) for name in names for seed in seeds]
    _train([(*case, "") for case in cases])
    return [judged(*case) for case in cases]


def _train(cases: Iterable[tuple[str, int, str]]) -> None:
    if missing := [case for case in cases if not (folder_of(*case) / "greedy.json").exists()]:
        list(on_all_cores(greedy_returns, missing))


def _share(flags: Sequence[bool]) -> str:
    return f"{sum(flags)} ({np.mean(flags):.0%})" if flags else ""


def _counts(title: str, runs: Sequence[Judged]) -> None:
    columns = "Truth", "Runs", "A finding", "Falls as falls", "Right cause", "Given evaluations"
    tables.header(title, *columns)
    for label, outcomes in {
        "sick": SICK,
        **{o: (o,) for o in (*SICK, "borderline", "healthy")},
    }.items():
        chosen = [run for run in runs if run.outcome in outcomes]
        found = [run.is_found if run.outcome in SICK else run.has_alarmed for run in chosen]
        right = [run.has_right_cause for run in chosen if run.outcome in SICK]
        helped = [run.is_found_with_evaluations for run in chosen]
        named = [run.is_named for run in chosen if run.outcome in SICK]
        tables.row(label, len(chosen), *map(_share, (found, named, right, helped)))


def _mistakes(runs: Sequence[Judged]) -> None:
    tables.header("Mistakes", "Set-up", "Seed", "Truth", "Findings", "Cause", "Raised in training")
    for run in runs:
        is_missed = run.outcome in SICK and not run.has_right_cause
        if is_missed or (run.outcome == "healthy" and run.has_alarmed):
            raised = " ".join(run.summary.info.raised)
            tables.row(run.name, run.seed, run.outcome, run.kinds, run.summary.cause or "", raised)


def _advice(runs: Sequence[Judged]) -> dict[tuple[str, str], list[float]]:
    """The mean late return over all seeds without and with a change, by set-up and change."""
    advised = [run for run in runs if run.outcome in SICK and run.change]
    pairs = list(dict.fromkeys((run.name, run.change) for run in advised))
    _train((name, seed, change) for name, change in pairs for seed in SEEDS)
    late = {
        (name, change): [
            float(np.mean([truth.late_return(greedy_returns((name, s, code))) for s in SEEDS]))
            for code in ("", change)
        ]
        for name, change in pairs
    }
    gains = [np.diff(truth.gains_of(SETUPS[r.name], late[r.name, r.change]))[0] for r in advised]
    title = (
        f"Of {sum(run.outcome in SICK for run in runs)} sick runs, {len(advised)} got advice. It "
        f"raised the late return for {sum(gain > 0 for gain in gains)}, and for "
        f"{sum(gain > CLEAR_GAIN for gain in gains)} by over {CLEAR_GAIN:.0%} of the task's range"
    )
    tables.header(title, "Set-up", "Sick seeds", "Change", "Late greedy return")
    for (name, change), (before, after) in late.items():
        count = sum((run.name, run.change) == (name, change) for run in advised)
        code = "; ".join(
            line for line in change.splitlines() if "steady" in line or "import" not in line
        )
        tables.row(name, count, f"`{code}`", f"{before:.3g} → {after:.3g}")
    return late


def _row(run: Judged, late: dict[tuple[str, str], list[float]]) -> dict[str, object]:
    before, after = [f"{mean:.4g}" for mean in late.get((run.name, run.change), [])] or ["", ""]
    return {
        "setup": run.name,
        "half": "held-out" if run.name in HELD_OUT else "tuning",
        "seed": run.seed,
        "truth": run.outcome,
        "findings": run.kinds,
        "cause": run.summary.cause or "",
        "late_return_of_3_seeds": before,
        "with_the_advice": after,
        "greedy_returns": " ".join(f"{value:.3g}" for value in run.returns),
    }
