"""Figures that compare runs, as SVG."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup

from interference_monitor.diagnosis import drawing
from interference_monitor.diagnosis.markup import charts
from interference_monitor.diagnosis.runs import Group

_HEAT_COLUMNS = 200
_HEAT_ROWS_NAMED = 12
_LONGEST_NAME = 18
_DASHES = ("solid", "dashed", "dotted")


class Panel(NamedTuple):
    column: str
    title: str
    scale: str = "linear"


class LineStyle(NamedTuple):
    colour: str
    dashes: str = "solid"
    width: float = 1.3


PANELS = (
    Panel("return", "Training return"),
    Panel("greedy/return", "Greedy return"),
    Panel("tail", "Interference of the worst tenth of updates", "log"),
    Panel("q", "Mean value (dotted: what rewards allow)"),
    Panel("policy_churn", "Greedy actions changed by an update", "share"),
    Panel("harmful_share", "Updates that did harm", "share"),
    Panel("actor/entropy", "Entropy of the policy"),
    Panel("actor/saturation", "Actions at a bound", "share"),
    Panel("squared_td_error/other", "Squared TD error: other transitions", "log"),
    Panel("squared_td_error/terminal", "Squared TD error: terminal transitions", "log"),
    Panel("dormant", "Dormant units in the worst layer", "share"),
    Panel("srank", "srank of the last hidden layer"),
    Panel("effective_rank", "Effective rank of the last hidden layer"),
    Panel("greedy/forgetting", "Forgetting: the fall from the best so far"),
    Panel("gradient_cosine", "Cosine of a step with the error's gradient"),
)


def line_style(index: int) -> LineStyle:
    """That of the group with this index."""
    return LineStyle(drawing.colour(index), _DASHES[index // 10 % len(_DASHES)])


def curves(groups: Sequence[Group], styles: Sequence[LineStyle]) -> list[Markup]:
    """One time axis for all: the mean of each group's seeds, and the band that they span."""
    data = {panel: [group.curve(panel.column) for group in groups] for panel in PANELS}
    end = max((steps[-1] for each in data.values() for steps, _ in each if len(steps)), default=0)

    def draw(panel: Panel, axis: Any) -> None:
        drawing.over_timesteps(axis, panel.title, end)
        for (steps, values), style in zip(data[panel], styles, strict=True):
            _draw_group(axis, steps, values, style, is_log=panel.scale == "log")
        if panel.scale == "share":
            axis.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
        elif panel.scale == "log":
            drawing.use_log_scale(axis)
        elif panel.column == "q":
            _draw_bounds(axis, groups, styles)

    shown = (panel for panel in PANELS if any(len(steps) for steps, _ in data[panel]))
    return [drawing.panel(partial(draw, panel)) for panel in shown]


def heat_maps(group: Group) -> list[Markup]:
    """Each block's share of the harm, and each layer's dormant units, over time."""
    first = group.runs[0]
    blocks = [f"block/{name}" for name in first.summary.info.blocks]
    layers = [name for name in first.windows if name.startswith("dormant/")]
    steps = group.curve("tail")[0]
    if not len(steps):
        return []
    parts = np.array_split(np.arange(len(steps)), min(len(steps), _HEAT_COLUMNS))
    start = max(0, 2 * steps[0] - steps[1]) if len(steps) > 1 else 0
    edges = np.append(start, steps[[part[-1] for part in parts]])

    def draw(columns: list[str], title: str, axis: Any) -> None:
        values = np.array([_mean_on(steps, group, column) for column in columns])
        values = values / values.sum(axis=0) if columns is blocks else values
        cells = np.array([np.nanmean(values[:, part], axis=1) for part in parts]).T
        rows, every = np.arange(len(columns) + 1), -(-len(columns) // _HEAT_ROWS_NAMED)
        mesh = axis.pcolormesh(edges, rows, cells, vmin=0, vmax=1, rasterized=True)
        drawing.over_timesteps(axis, title, steps[-1])
        names = [drawing.shortened(name.partition("/")[2], _LONGEST_NAME) for name in columns]
        axis.set_yticks(rows[1::every] - 0.5, names[::every])
        axis.invert_yaxis()
        axis.grid(False)
        axis.figure.colorbar(mesh, ax=axis, format="{x:.0%}", ticks=[0, 0.5, 1])

    maps = (blocks, "Share of the harm"), (layers, "Dormant units")
    return [drawing.panel(partial(draw, *each), fits_labels=True) for each in maps if each[0]]


def scatter(tasks: Mapping[str, Sequence[Sequence[float]]]) -> Markup:
    """Forgetting against interference, with a panel for each task."""

    def draw(task: str, axis: Any) -> None:
        interference, forgetting = tasks[task]
        axis.scatter(interference, forgetting, s=16)
        axis.set(title=task, xlabel="Interference", ylabel="Forgetting")
        if min(interference) > 0:
            drawing.use_log_scale(axis, "x")
        axis.grid(alpha=0.25)

    return charts(drawing.panel(partial(draw, task), fits_labels=True) for task in tasks)


def _draw_group(
    axis: Any, steps: np.ndarray, values: np.ndarray, style: LineStyle, is_log: bool
) -> None:
    # The line needs every seed: one that diverged or stopped must not silently drop out of it.
    mean, low, high = (f(values, axis=0) for f in (np.mean, np.nanmin, np.nanmax))
    low = np.where(low > 0, low, mean) if is_log else low
    looks = {"color": style.colour, "linestyle": style.dashes, "linewidth": style.width}
    drawing.line(axis, steps, mean, **looks, markersize=3 * style.width)
    if len(values) > 1:
        axis.fill_between(steps, low, high, color=style.colour, alpha=0.2, linewidth=0.8)


def _draw_bounds(axis: Any, groups: Sequence[Group], styles: Sequence[LineStyle]) -> None:
    extent, bounds = tuple(axis.dataLim.intervaly), []
    for group, style in zip(groups, styles, strict=True):
        for column, widest in (("q_low", np.nanmin), ("q_high", np.nanmax)):
            steps, values = group.curve(column)
            bound = widest(values, axis=0)
            axis.plot(steps, bound, color=style.colour, linestyle=":", linewidth=0.8)
            bounds += bound[np.isfinite(bound)].tolist()
    if bounds and np.isfinite(extent).all():
        drawing.fit_to_bounds(axis, extent, min(bounds), max(bounds))


def _mean_on(steps: np.ndarray, group: Group, column: str) -> np.ndarray:
    own_steps, values = group.curve(column)
    if not len(own_steps):
        return np.full(len(steps), np.nan)
    return np.asarray(np.interp(steps, own_steps, np.nanmean(values, axis=0)))
