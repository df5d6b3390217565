"""`interference-monitor study`: what is missing is run, and then all is reported."""

from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from interference_monitor.studies.folder import Result, StudyFolder, open_folder
from interference_monitor.studies.report import read_results, write_page, write_table
from interference_monitor.studies.sources import differences, sources_of
from interference_monitor.studies.spec import Setting, Spec
from interference_monitor.studies.workers import run_all


@dataclass(frozen=True)
class Outcome:
    page: Path
    counts: Counter[str]
    """The runs of each status."""

    def __str__(self) -> str:
        counts = (
            f"{self.counts[status]} {status}" for status in ("finished", "diverged", "failed")
        )
        return f"{', '.join(counts)}. Wrote {self.page}"


def run_study(
    spec: Spec,
    out: Path,
    *,
    scheduler: str | None = None,
    workers: int | None = None,
    retry_failed: bool = False,
) -> Outcome:
    """Run on `workers` local processes, by default one a core, or on a Dask `scheduler`."""
    with open_folder(out, spec) as folder:
        runs = _seed_by_seed(spec)
        results = [folder.result(*run) for run in runs]
        missing = [
            run
            for run, result in zip(runs, results, strict=True)
            if result is None or (retry_failed and result.status == "failed")
        ]
        sources = sources_of([spec.trial, *(x for s in spec.settings for x in s.values.values())])
        kept = [result for result in results if result and result.status != "failed"]
        changed = sorted({name for run in kept for name in differences(run.sources, sources)})
        try:
            if missing and not changed:
                with closing(run_all(spec.trial, missing, scheduler, workers)) as arriving:
                    _store(arriving, folder, sources, _bar(spec, len(runs), len(missing)))
        finally:  # An interrupted study has a table too.
            ended = read_results(spec, folder)
            write_table(ended, folder)
        statuses: Counter[str] = Counter(
            result.status for _, runs in ended for result in runs.values()
        )
        page = write_page(spec, ended, folder)
        if missing and changed:
            raise ValueError(
                f"The runs in {out} were made with other code in {', '.join(changed)}, so the "
                f"{len(missing)} missing ones might not be comparable. Choose another --out, or "
                f"go back to that code. {page} shows the stored runs."
            )
        return Outcome(page, statuses)


def _seed_by_seed(spec: Spec) -> list[tuple[Setting, int]]:
    """In this order, a study that is stopped early has treated all settings alike."""
    rounds = range(max(len(setting.seeds) for setting in spec.settings))
    return [(s, s.seeds[n]) for n in rounds for s in spec.settings if n < len(s.seeds)]


def _bar(spec: Spec, total: int, missing: int) -> tqdm:
    # Runs differ in length, so the estimate of the time left uses the mean of all so far.
    return tqdm(desc=spec.title, total=total, initial=total - missing, unit="run", smoothing=0)


def _store(
    arriving: Iterable[tuple[Setting, int, Result, dict[str, bytes]]],
    folder: StudyFolder,
    sources: dict[str, str],
    bar: tqdm,
) -> None:
    with bar:
        for setting, seed, result, files in arriving:
            if result.status != "failed" and (changed := differences(result.sources, sources)):
                raise ValueError(
                    f"A worker has other code in {', '.join(changed)} than this command, so its "
                    "run was not kept. Give both the same code, and restart the workers."
                )
            folder.store(setting, seed, result, files)
            if result.status != "finished":
                cause = f": {result.error.splitlines()[0]}" if result.error else ""
                bar.write(f"{setting.label}, seed {seed} {result.status}{cause}")
            bar.update()
