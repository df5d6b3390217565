"""What all figures share: their style, their scales, and their way into a page or a notebook."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from markupsafe import Markup

try:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullLocator
except ImportError as error:
    raise ImportError("Drawing needs matplotlib. Install the `report` extra.") from error

PANEL_INCHES = 3.7, 2.3
"""At its natural size, a panel just fits a phone. Pages put as many in a row as there is room."""

_MARGINS = {"left": 0.155, "right": 0.97, "bottom": 0.12, "top": 0.88}
_MOST_MARKERS = 40
_MOST_DECADES = 200
_STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titley": 1.0,
    "font.size": 9,
    "legend.borderpad": 0.2,
    "legend.edgecolor": "none",
    "legend.fontsize": 8.5,
    "legend.framealpha": 0.7,
    "legend.handlelength": 1.2,
    "legend.labelspacing": 0.15,
    "svg.fonttype": "none",
    "text.parse_math": False,
}


class ShownFigure(Figure):
    """A notebook shows a plain `Figure` only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Stretches with no number are meant to stay blank.
        yield


def colour(index: int) -> str:
    colours: Any = matplotlib.colormaps["tab10"]
    return matplotlib.colors.to_hex(colours(index % 10))


def panel(draw: Callable[[Any], None], fits_labels: bool = False) -> Markup:
    """One small chart as SVG. Fitting the margins to its labels doubles the time."""
    with styled():
        figure = Figure(figsize=PANEL_INCHES, layout="constrained" if fits_labels else None)
        draw(figure.subplots(gridspec_kw=None if fits_labels else _MARGINS))
        text, unsigned = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=unsigned)
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def line(axis: Any, steps: np.ndarray, values: np.ndarray, **style: Any) -> None:
    """A few points get markers, so that a lone one shows."""
    marker = "." if len(steps) < _MOST_MARKERS else None
    axis.plot(steps, values, **{"linewidth": 1.3, "marker": marker, "markersize": 4} | style)


def over_timesteps(axis: Any, title: str, end: float) -> None:
    axis.set_title(title)
    axis.set_xlim(0, 1.02 * max(end, 1))
    axis.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axis.xaxis.set_major_formatter(EngFormatter(sep=""))
    axis.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axis.yaxis.set_major_formatter(FuncFormatter(_short))
    axis.grid(alpha=0.25)


def use_log_scale(axis: Any, side: str = "y") -> None:
    """Of whole decades, if there is a positive value. Zeros lie below its lower edge."""
    low, high = (getattr(axis.dataLim, name + side) for name in ("minpos", "interval"))
    if np.isfinite(low):
        decades = np.floor(np.log10(low)), np.floor(np.log10(high[1])) + 1
        getattr(axis, f"set_{side}scale")("log", nonpositive="clip")
        axis.set(**{f"{side}lim": 10 ** np.clip(decades, -_MOST_DECADES, _MOST_DECADES)})
        _plain_ticks(getattr(axis, f"{side}axis"))
    else:
        axis.set(**{f"{side}lim": (-0.05, 1)})


def fit_to_bounds(axis: Any, extent: tuple[float, float], low: float, high: float) -> None:
    """Scale an axis to values and their bounds, so that neither flattens the other."""
    bottom, top = extent
    size, allowed = max(-bottom, top), max(-low, high)
    if size > 10 * allowed > 0:
        linear = 10 ** np.ceil(np.log10(allowed))
        axis.set_yscale("symlog", linthresh=linear, linscale=max(1, np.log10(size / linear) / 4))
        _plain_ticks(axis.yaxis)
        axis.set_ylim(min(2 * bottom, low), max(2 * top, high))
    else:
        near = [bottom, top, *(bound for bound in (low, high) if abs(bound) <= 5 * size)]
        margin = 0.05 * (max(near) - min(near)) or 1
        axis.set_ylim(min(near) - margin, max(near) + margin)


def shortened(name: str, length: int) -> str:
    """Layers differ in the ends of their names."""
    return name if len(name) <= length else f"…{name[1 - length :]}"


def _plain_ticks(side: Any) -> None:
    side.get_major_locator().set_params(numticks=6)
    side.set_major_formatter(FuncFormatter(_short))
    side.set_minor_locator(NullLocator())


def _short(value: float, _place: int) -> str:
    """
    >>> [_short(value, 0) for value in (0.001, 1e-5, -2500.0, 2e7)]
    ['0.001', '1e-5', '-2500', '2e7']
    """
    digits, _, power = f"{value:.4g}".partition("e")
    return f"{digits}e{int(power)}" if power else digits
