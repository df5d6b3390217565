"""A summary as HTML, for a notebook and for the report. It needs no matplotlib."""

from typing import TYPE_CHECKING

import numpy as np
from markupsafe import Markup

from interference_monitor.diagnosis.markup import COLOURS, prose, tag

if TYPE_CHECKING:
    from interference_monitor.diagnosis.summary import Summary

# It sets no colour of text or ground, so that it suits a dark notebook too.
STYLE = """
.im-head { display: flex; flex-wrap: wrap; gap: .3em 1em; align-items: center;
  max-width: 62em; margin-top: .5em }
.im-head > b { flex: 1 1 16em }
.im-status { color: #fff; font-size: .85em; font-weight: 600; border-radius: 1em;
  padding: .1em .7em; white-space: nowrap }
.im-curve { display: block; width: 160px; height: 36px }
dl.im-rows { display: block; margin: .6em 0; max-width: 62em }
dl.im-rows > div { display: flex; flex-wrap: wrap; gap: 0 1em; padding: .2em 0;
  border-top: 1px solid #8883 }
dl.im-rows dt { flex: 0 0 7.5em; float: none; padding: 0; font-weight: 600 }
dl.im-rows dd { flex: 1 1 18em; float: none; padding: 0; margin: 0; min-width: 0 }
pre.im-change { white-space: pre-wrap; overflow-wrap: anywhere; margin: .2em 0 !important;
  padding: .5em .7em !important; background: #8882 !important; border-radius: .3em;
  font-family: monospace !important }
"""
_WIDTH, _HEIGHT, _EDGE = 160, 36, 2


def notebook(summary: Summary) -> str:
    head = [status(summary), tag("b", prose(summary.verdict)), return_curve(summary)]
    return tag(
        "div", [tag("style", Markup(STYLE)), tag("div", head, 'class="im-head"'), rows(summary)]
    )


def status(summary: Summary) -> Markup:
    colour = COLOURS[summary.status]
    return tag("span", summary.status, f'class="im-status" style="background:{colour}"')


def rows(summary: Summary) -> Markup:
    """The lines of the printed summary."""
    pairs = (
        [tag("dt", label), tag("dd", change(text) if label == "Change" else prose(text))]
        for label, text in summary.rows()
    )
    return tag("dl", (tag("div", pair) for pair in pairs), 'class="im-rows"')


def change(code: str) -> Markup:
    return tag("pre", code, 'class="im-change"')


def return_curve(summary: Summary) -> Markup:
    """Its scale includes 0, so that noise stays small. Dashed lines are where findings begin."""
    if (returns := summary.returns) is None:
        return Markup()
    found = [finding.timestep for finding in summary.findings]
    end = max(summary.info.timestep, returns.timesteps[-1], *found, 1)
    values = np.append(returns.values, 0)
    low, spread = values.min(), np.ptp(values)
    heights = (returns.values - low) / spread if spread else np.full(len(returns.values), 0.5)
    places = _EDGE + (_WIDTH - 2 * _EDGE) * np.append(returns.timesteps, found) / end
    xs, marks = np.split(places, [len(heights)])
    ys = _HEIGHT - _EDGE - (_HEIGHT - 2 * _EDGE) * heights
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
    dashes = "".join(f"M{x:.1f} 0v{_HEIGHT}" for x in marks)
    colour = COLOURS[summary.status]
    parts = [
        tag("title", f"The {returns.source} return over {end:,.0f} timesteps"),
        tag("path", "", f'd="{dashes}" stroke="#888" stroke-dasharray="2 2"'),
        tag("polyline", "", f'points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"'),
        tag("circle", "", f'cx="{xs[-1]:.1f}" cy="{ys[-1]:.1f}" r="2" fill="{colour}"'),
    ]
    return tag("svg", parts, f'class="im-curve" role="img" viewBox="0 0 {_WIDTH} {_HEIGHT}"')
