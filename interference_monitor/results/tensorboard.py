"""Windows as TensorBoard events."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tensorboard.compat.proto import summary_pb2
from torch.utils.tensorboard import SummaryWriter

from interference_monitor.results.curves import STDERR
from interference_monitor.results.windows import Window

_BUCKETS = 32
_CURVES = ("tail", "mean", "max", "squared_td_error", "q", "nonfinite_updates")


def write_window(writer: SummaryWriter, name: str, blocks: Sequence[str], window: Window) -> None:
    """Write every curve point that is a number, and histograms of the window's worst update."""
    columns = dict(window.columns)
    step, _, nonfinite = (columns.pop(key) for key in ("timestep", "updates", "nonfinite"))
    if nonfinite:
        columns["nonfinite_updates"] = nonfinite
    summary = _scalars({_tag(name, column): value for column, value in columns.items()})
    if window.worst is not None:
        for block, changes in zip(blocks, window.worst.changes, strict=True):
            histogram = _histogram(changes, window.worst.weights)
            summary.value.add(tag=f"{name}/accuracy_change/{block}", histo=histogram)
    _write(writer, summary, int(step))


def write_points(writer: SummaryWriter, step: int, points: Mapping[str, float]) -> None:
    """Write a value for each tag, but no NaN."""
    _write(writer, _scalars(points), step)


def write_text(writer: SummaryWriter, tag: str, text: str, step: int) -> None:
    writer.add_text(tag, textwrap.indent(text, "    "), step)  # Markdown leaves a code block be.
    writer.flush()


def _tag(name: str, column: str) -> str:
    """Errors and companions get groups of their own, which keeps the curves on one screen."""
    if column.startswith(STDERR):
        return f"{name}_{column}"
    is_curve = column in _CURVES or column.startswith("block/")
    return f"{name}/{column}" if is_curve else f"{name}_companions/{column}"


def _scalars(points: Mapping[str, float]) -> Any:
    summary = summary_pb2.Summary()
    for tag, value in points.items():
        if not math.isnan(value):
            summary.value.add(tag=tag, simple_value=value)
    return summary


def _write(writer: SummaryWriter, summary: Any, step: int) -> None:
    """One event for all tags: the writer opens its file anew for each event."""
    writer._get_file_writer().add_summary(summary, step)
    writer.flush()


def _histogram(values: np.ndarray, weights: np.ndarray) -> Any:
    """Buckets follow the quantiles, so a few huge values do not flatten the rest into one."""
    order = np.argsort(values)
    values, percent = values[order], weights[order] * (100 / weights.sum())
    cumulative = np.cumsum(percent)
    marks = np.searchsorted(cumulative, np.linspace(0, cumulative[-1], _BUCKETS + 1))
    limits = np.array(sorted(set(values[marks].tolist())))
    below = cumulative[np.searchsorted(values, limits, side="right") - 1]
    return summary_pb2.HistogramProto(
        min=values[0],
        max=values[-1],
        num=100,
        sum=percent @ values,
        sum_squares=percent @ values**2,
        bucket_limit=limits.tolist(),
        bucket=np.diff(below, prepend=0).tolist(),
    )
