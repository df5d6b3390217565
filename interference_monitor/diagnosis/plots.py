"""The report's figures, as SVG."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from interference_monitor.diagnosis.runs import Group

try:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, FuncFormatter, NullLocator, PercentFormatter
except ImportError as error:
    raise ImportError("The report needs matplotlib. Install the `report` extra.") from error

_WIDTH_INCHES = 11
_HEAT_COLUMNS = 200
_DASHES = ("solid", "dashed", "dotted")
_STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "font.size": 9,
    "svg.fonttype": "none",
    "text.parse_math": False,
}


class Panel(NamedTuple):
    column: str
    title: str
    scale: str = "linear"


PANELS = (
    Panel("return", "Training return"),
    Panel("greedy/return", "Greedy return"),
    Panel("tail", "Interference: mean of the worst 10% of updates", "log"),
    Panel("harmful_share", "Updates that did harm", "share"),
    Panel("q", "Mean Q"),
    Panel("policy_churn", "Greedy actions changed by an update", "share"),
    Panel("squared_td_error/other", "Squared TD error: other transitions", "log"),
    Panel("squared_td_error/terminal", "Squared TD error: terminal transitions", "log"),
    Panel("dormant", "Dormant units in the worst layer", "share"),
    Panel("srank", "srank of the last hidden layer"),
    Panel("effective_rank", "Effective rank of the last hidden layer"),
    Panel("greedy/forgetting", "Forgetting: best earlier greedy return minus this one"),
    Panel("gradient_cosine", "Cosine of an update with the error's gradient"),
)


def line_style(index: int) -> tuple[str, str]:
    """The colour and dashes of the group with this index."""
    colours: Any = matplotlib.colormaps["tab10"]
    return matplotlib.colors.to_hex(colours(index % 10)), _DASHES[index // 10 % len(_DASHES)]


def curves(groups: Sequence[Group]) -> str | None:
    """One time axis for all: the mean of each group's seeds, and the band that they span."""
    data = {panel: [group.curve(panel.column) for group in groups] for panel in PANELS}
    panels = [panel for panel in PANELS if any(len(steps) for steps, _ in data[panel])]
    if not panels:
        return None
    with _drawing():
        rows = (len(panels) + 1) // 2
        figure, axes = _figure(rows, 1.9)
        for panel, axis in zip(panels, axes, strict=False):
            for index, (steps, values) in enumerate(data[panel]):
                _draw_group(axis, steps, values, index, is_log=panel.scale == "log")
            _label(axis, panel)
            if panel.column == "q":
                _draw_bounds(axis, groups)
        for unused in axes[len(panels) :]:
            unused.set_visible(False)
        return _svg(figure)


def heat_maps(group: Group) -> str | None:
    """Each block's share of the harm, and each layer's dormant units, over time."""
    first = group.runs[0]
    blocks = [f"block/{name}" for name in first.summary.info.blocks]
    layers = [name for name in first.windows if name.startswith("dormant/")]
    steps = group.curve("tail")[0]
    if not len(steps):
        return None
    with _drawing():
        figure, axes = _figure(1, 1.0 + 0.25 * max(len(blocks), len(layers)))
        parts = np.array_split(np.arange(len(steps)), min(len(steps), _HEAT_COLUMNS))
        start = max(0, 2 * steps[0] - steps[1]) if len(steps) > 1 else 0
        edges = np.append(start, steps[[part[-1] for part in parts]])
        titles = "Share of the harm", "Dormant units"
        for axis, columns, title in zip(axes, (blocks, layers), titles, strict=True):
            axis.set_visible(bool(columns))
            if columns:
                values = np.array([_mean_on(steps, group, column) for column in columns])
                values = values / values.sum(axis=0) if columns is blocks else values
                cells = np.array([np.nanmean(values[:, part], axis=1) for part in parts]).T
                rows = np.arange(len(columns) + 1)
                mesh = axis.pcolormesh(edges, rows, cells, vmin=0, vmax=1, rasterized=True)
                axis.set_yticks(rows[1:] - 0.5, [name.partition("/")[2] for name in columns])
                axis.invert_yaxis()
                axis.set_title(title)
                figure.colorbar(
                    mesh, ax=axis, format=PercentFormatter(1), ticks=[0, 0.5, 1], aspect=8
                )
        return _svg(figure)


def scatter(tasks: Mapping[str, Sequence[Sequence[float]]]) -> str:
    """Forgetting against interference, with a panel for each task."""
    with _drawing():
        rows = (len(tasks) + 1) // 2
        figure = Figure(figsize=(_WIDTH_INCHES, rows * 3), layout="constrained")
        for index, (task, (interference, forgetting)) in enumerate(tasks.items()):
            axis = figure.add_subplot(rows, 2, index + 1)
            axis.scatter(interference, forgetting, s=16)
            axis.set(title=task, xlabel="Interference", ylabel="Forgetting")
            if min(interference) > 0:
                axis.set_xscale("log")
                axis.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
                axis.xaxis.set_minor_locator(NullLocator())
                low, high = np.log10(axis.get_xlim())
                axis.set_xlim(10 ** np.floor(low), 10 ** np.ceil(high))
            axis.grid(alpha=0.25)
        return _svg(figure)


@contextmanager
def _drawing() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Stretches with no number are meant to stay blank.
        yield


def _figure(rows: int, row_inches: float) -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(_WIDTH_INCHES, rows * row_inches), layout="constrained")
    axes = list(figure.subplots(rows, 2, sharex=True, squeeze=False).flat)
    for axis in axes:
        axis.xaxis.set_major_formatter(EngFormatter(sep=""))
        axis.tick_params(labelbottom=True)
    figure.supxlabel("Timestep", fontsize=9)
    return figure, axes


def _draw_group(axis: Any, steps: np.ndarray, values: np.ndarray, index: int, is_log: bool) -> None:
    colour, dashes = line_style(index)
    # The line needs every seed: one that diverged or stopped must not silently drop out of it.
    mean, low, high = (f(values, axis=0) for f in (np.mean, np.nanmin, np.nanmax))
    if is_log:
        mean, low = np.where(mean > 0, mean, np.nan), np.where(low > 0, low, mean)
    marker = "." if len(steps) < 40 else None
    axis.plot(
        steps, mean, color=colour, linestyle=dashes, linewidth=1.2, marker=marker, markersize=4
    )
    if len(values) > 1:
        axis.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0.8)


def _draw_bounds(axis: Any, groups: Sequence[Group]) -> None:
    """Only those that fall inside the plot, so that a far bound does not flatten the curves."""
    bottom, top = axis.get_ylim()
    for index, group in enumerate(groups):
        for column, widest in (("q_low", np.nanmin), ("q_high", np.nanmax)):
            steps, values = group.curve(column)
            axis.plot(steps, widest(values, axis=0), color=line_style(index)[0], ls=":", lw=0.8)
    bounds = [
        np.nanmax(np.abs(v))
        for g in groups
        for c in ("q_low", "q_high")
        if (v := g.curve(c)[1]).size
    ]
    if bounds and max(-bottom, top) > 10 * max(bounds):
        axis.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(max(bounds))))
        axis.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        bottom, top = max(bottom, axis.dataLim.ymin), 2 * top
    axis.set_ylim(bottom, top)
    axis.set_title("Mean Q (dotted: the range that rewards and γ allow)")


def _label(axis: Any, panel: Panel) -> None:
    axis.set_title(panel.title)
    axis.grid(alpha=0.25)
    if panel.scale == "share":
        axis.yaxis.set_major_formatter(PercentFormatter(1))
    elif panel.scale == "log" and axis.dataLim.ymax > 0:
        axis.set_yscale("log")
        low, high = axis.get_ylim()
        axis.set_ylim(10 ** np.floor(np.log10(low)), 10 ** np.ceil(np.log10(high)))
        axis.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.yaxis.set_minor_locator(NullLocator())


def _mean_on(steps: np.ndarray, group: Group, column: str) -> np.ndarray:
    own_steps, values = group.curve(column)
    if not len(own_steps):
        return np.full(len(steps), np.nan)
    return np.asarray(np.interp(steps, own_steps, np.nanmean(values, axis=0)))


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return text.getvalue()[text.getvalue().index("<svg") :]
