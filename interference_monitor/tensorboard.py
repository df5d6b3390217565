"""Windows as TensorBoard events."""

from collections.abc import Sequence

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from interference_monitor.windows import STDERR, Window

_LARGEST = float(np.finfo(np.float32).max)  # Scalars are stored as float32.
_BUCKETS = 32


def write_window(writer: SummaryWriter, name: str, blocks: Sequence[str], window: Window) -> None:
    """Write every finite curve point, and the histograms of the window's worst update."""
    columns = dict(window.columns)
    step, _, nonfinite = (columns.pop(key) for key in ("timestep", "updates", "nonfinite"))
    if nonfinite:
        columns["nonfinite_updates"] = nonfinite
    for column, value in columns.items():
        if not np.isnan(value):
            # Errors get a group of their own, which keeps the curves on one screen.
            tag = f"{name}_{column}" if column.startswith(STDERR) else f"{name}/{column}"
            writer.add_scalar(tag, value if abs(value) <= _LARGEST else value * np.inf, step)
    if window.worst is not None:
        for block, changes in zip(blocks, window.worst.changes, strict=True):
            tag = f"{name}/accuracy_change/{block}"
            _write_histogram(writer, tag, int(step), changes, window.worst.weights)
    writer.flush()


def _write_histogram(
    writer: SummaryWriter, tag: str, step: int, values: np.ndarray, weights: np.ndarray
) -> None:
    """Buckets follow the quantiles, so a few huge values do not flatten the rest into one."""
    order = np.argsort(values)
    values, percent = values[order], weights[order] * (100 / weights.sum())
    cumulative = np.cumsum(percent)
    marks = np.searchsorted(cumulative, np.linspace(0, cumulative[-1], _BUCKETS + 1))
    limits = np.array(sorted(set(values[marks].tolist())))
    below = cumulative[np.searchsorted(values, limits, side="right") - 1]
    writer.add_histogram_raw(
        tag,
        min=values[0],
        max=values[-1],
        num=100,
        sum=percent @ values,
        sum_squares=percent @ values**2,
        bucket_limits=limits.tolist(),
        bucket_counts=np.diff(below, prepend=0).tolist(),
        global_step=step,
    )
