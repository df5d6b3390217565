"""Points, histograms and text as TensorBoard events."""

import math
import textwrap
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from tensorboard.compat.proto import summary_pb2
from tensorboard.plugins.histogram import metadata as histograms
from tensorboard.plugins.scalar import metadata as scalars
from tensorboard.plugins.text import metadata as texts
from tensorboard.util.tensor_util import make_tensor_proto
from torch.utils.tensorboard import SummaryWriter

from interference_monitor.evaluation.changes import WorstUpdate
from interference_monitor.results.shared_charts import layout_value
from interference_monitor.results.tags import Point, described, first_screen

_BUCKETS = 32
_TEXT_WIDTH = 100
_HARM = described(
    "How the window's worst update changed the squared TD error of each past transition. Right of "
    "0 it did harm, and left of 0 it helped. The axis is logarithmic, so that the tails show: ±1 "
    "is a change of the median size, ±2 is ten times that, and ±3 a hundred times.",
    "a right side that reaches much further.",
    "the left side.",
)
_RAW_HARM = described(
    "This block's part of how the window's worst update changed the squared TD error of each past "
    "transition, in the error's own units. Positive means harm. The Distributions tab shows it "
    "best, and `6_positive_is_harm` shows the tails.",
    "positive.",
    "the other blocks.",
)
SUMMARY = described(
    "The run in a few lines, as it was when training ended.",
    "any finding.",
    "the curves at the timesteps that it names.",
)
FINDING = described(
    "What went wrong and what to try, written when it was first seen.",
    "any entry.",
    "the summary, which judges the whole run.",
)

# TensorBoard reads a tag's description from its first event, so later ones are spared the bytes.
_introduced: weakref.WeakKeyDictionary[SummaryWriter, set[str]] = weakref.WeakKeyDictionary()


def write_points(writer: SummaryWriter, step: int, points: Iterable[Point]) -> None:
    """Write a value for each tag, but no NaN."""
    _write(writer, _scalars(writer, points), step)


def write_window(
    writer: SummaryWriter,
    name: str,
    step: int,
    points: Iterable[Point],
    blocks: Sequence[str],
    worst: WorstUpdate | None,
) -> None:
    """Write a window's points, and histograms of its worst update."""
    values = _scalars(writer, points)
    if worst is not None:
        whole = _signed_decades(worst.changes.sum(axis=0, dtype=np.float64), worst.weights)
        tag, histogram = first_screen(name, "6_positive_is_harm"), _histogram(whole, worst.weights)
        values.append(_value(writer, tag, histograms, _HARM, histo=histogram))
        for block, changes in zip(blocks, worst.changes, strict=True):
            tag = f"{name}/accuracy_change/{block}"
            histogram = _histogram(changes, worst.weights, by_quantile=True)
            values.append(_value(writer, tag, histograms, _RAW_HARM, histo=histogram))
    if _is_new(writer, name):
        values.append(layout_value(writer, name))
    _write(writer, values, step)


def write_text(writer: SummaryWriter, tag: str, description: str, text: str, step: int) -> None:
    """As a code block, which Markdown leaves be and does not wrap. Later lines may be code."""
    first, *others = text.split("\n")
    lines = [*textwrap.wrap(first, _TEXT_WIDTH), *others]
    block = make_tensor_proto([textwrap.indent("\n".join(lines), "    ")])
    _write(writer, [_value(writer, f"{tag}/text_summary", texts, description, tensor=block)], step)


def _scalars(writer: SummaryWriter, points: Iterable[Point]) -> list[Any]:
    return [
        _value(writer, tag, scalars, description, simple_value=value)
        for tag, value, description in points
        if not math.isnan(value)
    ]


def _value(writer: SummaryWriter, tag: str, plugin: Any, description: str, **content: Any) -> Any:
    value = summary_pb2.Summary.Value(tag=tag, **content)
    # Readers that stream the events, as W&B does, know a tensor only by its own metadata.
    if _is_new(writer, tag) or plugin is texts:
        value.metadata.CopyFrom(plugin.create_summary_metadata(None, description))
        # Without a class, TensorBoard's fast loader replaces the metadata with its own.
        value.metadata.data_class = (
            summary_pb2.DATA_CLASS_SCALAR if plugin is scalars else summary_pb2.DATA_CLASS_TENSOR
        )
    return value


def _is_new(writer: SummaryWriter, key: str) -> bool:
    known = _introduced.setdefault(writer, set())
    is_new = key not in known
    known.add(key)
    return is_new


def _write(writer: SummaryWriter, values: list[Any], step: int) -> None:
    """One event for all tags: the writer opens its file anew for each event."""
    writer._get_file_writer().add_summary(summary_pb2.Summary(value=values), step)
    writer.flush()


def _signed_decades(changes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """TensorBoard draws 30 equal bins over all windows, which makes one spike of raw changes.

    >>> _signed_decades(np.array([-1.0, 0.0, 1.0, 1.0, 100.0]), np.ones(5)).round(1)
    array([-1.,  0.,  1.,  1.,  3.])
    """
    sizes = np.abs(changes)
    order = np.argsort(sizes)[np.count_nonzero(sizes == 0) :]
    if not len(order):
        return changes
    mass = np.cumsum(weights[order])
    median = sizes[order[np.searchsorted(mass, mass[-1] / 2)]]
    decades: np.ndarray = np.sign(changes) * np.log10(1 + 10 * sizes / median)
    return decades


def _histogram(values: np.ndarray, weights: np.ndarray, by_quantile: bool = False) -> Any:
    """Buckets of equal width, or of equal weight, which a few huge values cannot flatten."""
    order = np.argsort(values)
    values, percent = values[order], weights[order] * (100 / weights.sum())
    cumulative = np.cumsum(percent)
    if by_quantile:
        edges = values[np.searchsorted(cumulative, np.linspace(0, cumulative[-1], _BUCKETS + 1))]
    else:
        edges = np.linspace(values[0], values[-1], _BUCKETS + 1)[1:]
    limits = np.array(sorted(set(edges.tolist())))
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
