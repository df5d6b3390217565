"""Keeps SB3's `Monitor` from writing. Building one with a file name would empty the run's log."""

import io
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import SubprocVecEnv


@contextmanager
def without_monitor_files() -> Iterator[None]:
    """In this thread, and in the workers of a `SubprocVecEnv` that it starts.

    SB3 has no switch for this, and the user's function names the file, so its classes are patched.
    """
    thread, start_workers = threading.get_ident(), SubprocVecEnv.__init__

    def start_quiet_workers(self: Any, env_fns: Any, *args: Any, **kwargs: Any) -> None:
        start_workers(self, [partial(_built_quietly, make) for make in env_fns], *args, **kwargs)

    def in_this_thread(ours: Callable[..., None], real: Callable[..., None]) -> Any:
        return lambda *args, **kwargs: (ours if threading.get_ident() == thread else real)(
            *args, **kwargs
        )

    with ExitStack() as patches:
        for owner, name, ours in (
            (ResultsWriter, "__init__", _open_nothing),
            (ResultsWriter, "write_row", _write_nothing),
            (SubprocVecEnv, "__init__", start_quiet_workers),
        ):
            method = in_this_thread(ours, getattr(owner, name))
            patches.enter_context(patch.object(owner, name, method))
        yield


def _built_quietly(make: Callable[[], Any]) -> Any:
    with without_monitor_files():
        return make()


def _open_nothing(writer: Any, *_: Any, **__: Any) -> None:
    writer.file_handler, writer.write_row = io.StringIO(), _write_nothing


def _write_nothing(*_: Any) -> None:
    pass
