"""One run in four panels, for `plot` and for the report."""

import textwrap
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from markupsafe import Markup

from interference_monitor.diagnosis import drawing
from interference_monitor.diagnosis.markup import COLOURS
from interference_monitor.diagnosis.runs import Run

_NAMED_LAYERS = 5
_LONGEST_NAME = 28
_TITLE_CHARACTERS_PER_INCH = 11


def draw(run: Run, figure: Any = None) -> Any:
    """Into `figure`, or a new one."""
    with drawing.styled():
        if figure is None:
            figure = drawing.ShownFigure(figsize=(9, 5.6), layout="constrained")
        for axis, part in zip(figure.subplots(2, 2).flat, _PARTS, strict=True):
            _draw_part(part, run, axis)
        width = round(figure.bbox.width / figure.dpi * _TITLE_CHARACTERS_PER_INCH)
        figure.suptitle(textwrap.fill(run.summary.verdict, width), fontsize=11)
        figure.supxlabel("Timestep", fontsize=9)
    return figure


def panels(run: Run) -> list[Markup]:
    """The same, each as an SVG of its own."""
    return [drawing.panel(partial(_draw_part, part, run)) for part in _PARTS]


def _draw_part(part: Callable[[Any, Run], None], run: Run, axis: Any) -> None:
    findings = run.summary.findings
    end = max(run.summary.info.timestep, run.span[1] if run.span else 0)
    drawing.over_timesteps(axis, _PARTS[part], max([end, *(f.timestep for f in findings)]))
    part(axis, run)
    if not axis.lines:
        axis.text(0.5, 0.5, "Not measured", ha="center", color="grey", transform=axis.transAxes)
        axis.set_yticks([])
    elif part is not _value:
        axis.legend()
    for finding in findings:
        axis.axvline(finding.timestep, color=COLOURS["sick"], linestyle="--", linewidth=0.9)


def _lines(axis: Any, run: Run, styles: dict[str, dict[str, Any]]) -> None:
    for column, style in styles.items():
        steps, values = run.curve(column)
        if np.isfinite(values).any():
            drawing.line(axis, steps, values, **style)


def _returns(axis: Any, run: Run) -> None:
    training = {"label": "training", "color": drawing.colour(0)}
    _lines(axis, run, {"return": training, "greedy/return": {"label": "greedy", "color": "k"}})
    findings = run.summary.findings
    bottom, top = axis.get_ylim()
    axis.set_ylim(bottom, top + 0.11 * len(findings) * (top - bottom))  # room for their names
    for row, finding in enumerate(findings):
        side = -1 if finding.timestep > 0.6 * axis.get_xlim()[1] else 1
        axis.annotate(
            finding.title,
            (finding.timestep, 1),
            (3 * side, -10.5 * row),
            xycoords=("data", "axes fraction"),
            textcoords="offset points",
            ha="left" if side > 0 else "right",
            va="top",
            color=COLOURS["sick"],
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5},
        )


def _interference(axis: Any, run: Run) -> None:
    styles: dict[str, dict[str, Any]] = {
        "max": {"label": "worst update", "color": "darkgrey", "linewidth": 0.8, "marker": None},
        "tail": {"label": "worst tenth", "color": drawing.colour(0)},
        "mean": {"label": "mean", "color": drawing.colour(9), "linewidth": 0.8, "marker": None},
    }
    _lines(axis, run, styles)
    drawing.use_log_scale(axis)


def _value(axis: Any, run: Run) -> None:
    _lines(axis, run, {"q": {"color": drawing.colour(0)}})
    (steps, low), (_, high) = run.curve("q_low"), run.curve("q_high")
    if axis.lines and (known := np.isfinite(low + high)).any():
        steps, low, high = steps[known], low[known], high[known]
        extent = tuple(axis.dataLim.intervaly)
        label = f"rewards allow {low[-1]:.3g} to {high[-1]:.3g}"
        band = np.append(0, steps), np.append(low[0], low), np.append(high[0], high)
        axis.fill_between(*band, color=COLOURS["healthy"], alpha=0.14, linewidth=0, label=label)
        drawing.fit_to_bounds(axis, extent, low.min(), high.max())
        # Matplotlib's own choice of place would avoid the band, and not the line.
        last = run.curve("q")[1][-1]
        height = (axis.transScale + axis.transLimits).transform((0, last))[1]
        axis.legend(loc="upper right" if height < 0.5 else "lower right")


def _layers(axis: Any, run: Run) -> None:
    """Those that did most of the harm are named."""
    shares, blocks = run.summary.block_percentages, run.summary.info.blocks
    named = sorted(blocks, key=lambda block: -shares.get(block, 0))[:_NAMED_LAYERS]
    styles: dict[str, dict[str, Any]] = {
        f"block/{block}": {"color": "lightgrey", "zorder": 1} for block in blocks
    }
    for index, block in enumerate(block for block in blocks if block in named):
        name = drawing.shortened(block, _LONGEST_NAME)
        # Matplotlib leaves out a label that starts with "_".
        label = f" {name}: {shares[block]:.0f}% of the harm" if block in shares else f" {name}"
        styles[f"block/{block}"] = {"label": label, "color": drawing.colour((4, 1, 2, 5, 9)[index])}
    _lines(axis, run, styles)
    drawing.use_log_scale(axis)


_PARTS: dict[Callable[[Any, Run], None], str] = {
    _returns: "Return",
    _interference: "Interference (higher is worse)",
    _value: "Mean value, Q or V",
    _layers: "Interference by layer",
}
