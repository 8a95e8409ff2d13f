"""The look of every chart, and how a chart gets into a page."""

import io
import warnings
from base64 import b64encode
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fmfl_flower.terminal import printable

Given = ParamSpec("Given")
INK, MUTED, BLUE, RED, AMBER = "#1c2530", "#5b6672", "#2470b3", "#cf4a2e", "#c9921a"
STYLE: Any = {
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica Neue", "Arial", "Liberation Sans", "DejaVu Sans"],
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "fmfl",  # the same ledger gives the same page
    "text.parse_math": False,  # a $ in a name is a dollar sign
    "text.color": INK,
    "axes.edgecolor": "#c4cbd3",
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceff2",
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "lines.linewidth": 1.8,
}


def chart(draw: Callable[Concatenate[Axes, Given], None]) -> Callable[Given, str]:
    """Turn a function that draws on axes into one that returns an image's `src`.

    As an image rather than as markup, an SVG can run no script and clash with no other.
    """

    @wraps(draw)
    def source(*args: Given.args, **kwargs: Given.kwargs) -> str:
        with matplotlib.rc_context(), warnings.catch_warnings():
            matplotlib.rcdefaults()
            matplotlib.rcParams.update(STYLE)
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
            figure = Figure(figsize=(5.2, 2.9), layout="constrained")
            draw(figure.subplots(), *args, **kwargs)
            svg = io.BytesIO()
            figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
        return data_url("image/svg+xml", svg.getvalue())

    return source


def data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{b64encode(data).decode()}"


def by_round(axes: Axes) -> None:
    axes.set_xlabel("Round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def label(name: str, longest: int = 24) -> str:
    """Shorten a name in the middle: names tend to differ at their ends."""
    name = printable(name)
    half = longest // 2
    return name if len(name) <= longest else f"{name[:half]}…{name[1 - half :]}"
