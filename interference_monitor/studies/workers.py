"""Runs trials through Dask. Files come back with the result, so workers need no shared disk."""

import functools
import logging
import math
import pkgutil
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask
import torch
from dask.system import CPU_COUNT
from distributed import Client, KilledWorker, LocalCluster, as_completed

from interference_monitor.studies.folder import Result
from interference_monitor.studies.sources import digest_of_module, sources_of
from interference_monitor.studies.spec import Setting, nested

# Runs draw from their process's global generators, so two in one process would spoil each other.
_ONE_RUN_A_PROCESS = threading.Lock()
# A worker goes on with the code that it has loaded, whatever happens to the files.
_first_digest = functools.cache(digest_of_module)
_KILLED = "Every worker that took this run died, as from a crash or a lack of memory."
_QUIET_LOCAL_WORKERS = {
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "1h",
    "distributed.worker.profile.enabled": False,
    "distributed.worker.preload": ["import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"],
    "distributed.worker.daemon": False,  # so that a trial may start processes
    # Dask's default makes glibc hand every large tensor back to the system.
    "distributed.nanny.pre-spawn-environ": {
        "OMP_NUM_THREADS": 1,
        "MKL_NUM_THREADS": 1,
        "OPENBLAS_NUM_THREADS": 1,
        "MALLOC_TRIM_THRESHOLD_": None,
    },
}


def run_trial(trial: str, values: dict[str, Any], seed: int) -> tuple[Result, dict[str, bytes]]:
    """The result, and every file that the trial wrote, by its path inside the run's folder."""
    function = pkgutil.resolve_name(trial)
    with _ONE_RUN_A_PROCESS, tempfile.TemporaryDirectory() as name:
        torch.set_num_threads(1)
        named = [trial, *values.values()]
        sources_of(named, _first_digest)  # before the files can change during the run
        folder, began = Path(name), time.thread_time()
        try:
            figures = dict(function(seed=seed, folder=folder, **nested(values)))
            diverged = figures.pop("diverged", False)
            numbers = {str(key): float(x) for key, x in figures.items() if x is not None}
            finite = {key: number for key, number in numbers.items() if math.isfinite(number)}
            diverged = diverged or len(finite) < len(numbers)
            seconds, sources = time.thread_time() - began, sources_of(named, _first_digest)
            result = Result("diverged" if diverged else "finished", finite, seconds, None, sources)
        except (Exception, SystemExit) as error:
            story = f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}"
            result = Result("failed", {}, time.thread_time() - began, story)
        files = (file for file in folder.rglob("*") if file.is_file())
        return result, {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def run_all(
    trial: str, runs: Sequence[tuple[Setting, int]], scheduler: str | None, workers: int | None
) -> Generator[tuple[Setting, int, Result, dict[str, bytes]]]:
    """Yields runs as they end. Earlier ones start first."""
    with _client(scheduler, min(workers or CPU_COUNT, len(runs))) as client:
        suspects = []
        for run, outcome in _gather(client, trial, runs):
            if outcome is None:
                suspects.append(run)
            else:
                yield *run, *outcome
        # Dask blames every run that was waiting on a worker when it died. Try each one alone.
        for suspect in suspects:
            for run, outcome in _gather(client, trial, [suspect]):
                yield *run, *(outcome or (Result("failed", error=_KILLED), {}))


def _gather(
    client: Any, trial: str, runs: Sequence[tuple[Setting, int]]
) -> Iterator[tuple[tuple[Setting, int], tuple[Result, dict[str, bytes]] | None]]:
    """None stands for a run whose workers kept dying."""
    waiting = {
        client.submit(run_trial, trial, run[0].values, run[1], pure=False, priority=-order): run
        for order, run in enumerate(runs)
    }
    for future in as_completed(list(waiting)):  # type: ignore[no-untyped-call]
        try:
            outcome = future.result()
        except KilledWorker:
            outcome = None
        except Exception as error:  # No run's own fault, so no run is recorded as failed.
            raise ConnectionError(
                f"The cluster could not run the study: {error!r}. Every worker needs the same "
                "packages as this machine. The same command resumes."
            ) from error
        yield waiting.pop(future), outcome
        future.release()


@contextmanager
def _client(scheduler: str | None, workers: int) -> Iterator[Any]:
    with ExitStack() as stack:
        cluster: Any = scheduler
        if scheduler is None:
            stack.enter_context(dask.config.set(_QUIET_LOCAL_WORKERS))
            cluster = stack.enter_context(
                LocalCluster(  # type: ignore[no-untyped-call]
                    n_workers=workers,
                    threads_per_worker=1,
                    host="127.0.0.1",
                    dashboard_address="127.0.0.1:0",
                    scheduler_kwargs={"dashboard": False},
                    memory_limit=None,
                    silence_logs=logging.CRITICAL,
                )
            )
        client = stack.enter_context(Client(cluster, timeout=10))  # type: ignore[no-untyped-call]
        threads = client.nthreads()
        if not threads:
            warnings.warn("The scheduler has no workers yet. Waiting for them.", stacklevel=1)
        elif max(threads.values()) > 1:
            warnings.warn(
                "A worker takes one run at a time, whatever its threads. To use every core, "
                "start `dask worker` with `--nworkers -1 --nthreads 1`.",
                stacklevel=1,
            )
        yield client
