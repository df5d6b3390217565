"""The charts of TensorBoard's Custom Scalars tab, in which several curves share one scale."""

import os
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from tensorboard.util.tensor_util import make_tensor_proto
from torch.utils.tensorboard import SummaryWriter

from interference_monitor.results.tags import tag_of

# A column that ends in "/" stands for every block or layer.
_CHARTS = {
    "Interference by layer (higher is worse)": ("block/",),
    "Mean Q and the range that rewards allow": ("q", "q_low", "q_high"),
    "Interference: mean, worst tenth and worst": ("mean", "tail", "max"),
    "Dormant units by layer (1 is dead)": ("dormant/",),
}
_RECORD_HEAD = struct.Struct("<Q4x")  # the length of an event, and a checksum of that
_CHECKSUM_BYTES = 4


def layout_value(writer: SummaryWriter, name: str) -> Any:
    """Only a run's last layout is shown, so this keeps the user's charts and other monitors'."""
    writer.flush()
    categories = [c for c in _last_layout(Path(writer.get_logdir())).category if c.title != name]
    ours = layout_pb2.Category(title=name)
    for title, columns in _CHARTS.items():
        patterns = (re.escape(tag_of(name, c)) + ("" if c.endswith("/") else "$") for c in columns)
        ours.chart.add(title=title).multiline.tag.extend(patterns)
    layout = layout_pb2.Layout(category=[*categories, ours])
    value = summary_pb2.Summary.Value(tag=metadata.CONFIG_SUMMARY_TAG)
    value.metadata.CopyFrom(metadata.create_summary_metadata())
    value.tensor.CopyFrom(make_tensor_proto(layout.SerializeToString()))
    return value


def _last_layout(folder: Path) -> Any:
    """From the newest event file. TensorBoard's own reader takes about a second a megabyte."""
    layout, tag = layout_pb2.Layout(), metadata.CONFIG_SUMMARY_TAG
    newest = max(folder.glob("*tfevents*"), key=os.path.getmtime, default=None)
    if newest is None:
        return layout
    with newest.open("rb") as file, suppress(struct.error, DecodeError):  # The file ends there.
        while True:
            (length,) = _RECORD_HEAD.unpack(file.read(_RECORD_HEAD.size))
            event = file.read(length + _CHECKSUM_BYTES)[:length]
            if tag.encode() in event:
                for value in event_pb2.Event.FromString(event).summary.value:
                    if value.tag == tag:
                        layout.ParseFromString(value.tensor.string_val[0])
    return layout
