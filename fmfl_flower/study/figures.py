"""One figure a measure: a bar for each cell's mean, and a dot for each seed."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import matplotlib
from matplotlib.figure import Figure

from fmfl_flower.report.drawing import INK, STYLE, label
from fmfl_flower.study.measures import MEASURES
from fmfl_flower.study.tables import Row, by_cell


@matplotlib.rc_context(STYLE)
def draw(rows: Sequence[Row], measure: str, *, title: str, file: Path) -> None:
    """The grid's last axis gives the colours, and the others the groups of bars."""
    cells = by_cell(rows, measure)
    groups = list(dict.fromkeys(cell[:-1] for cell in cells))
    series = list(dict.fromkeys(cell[-1] for cell in cells))
    figure = Figure(figsize=(min(40, 4 + max(1.3 * len(groups), 0.2 * len(cells))), 3.6))
    axes = figure.subplots()
    width, legend = 0.8 / len(series), {}
    for (*group, last), values in cells.items():
        if values:
            colour = series.index(last)
            place = groups.index(tuple(group)) + width * (colour + 0.5) - 0.4
            legend[last] = axes.bar(place, fmean(values), 0.9 * width, color=f"C{colour}")
            axes.plot([place] * len(values), values, ".", color=INK, markersize=4)
    axes.set_xticks(range(len(groups)), ["\n".join(map(label, group)) for group in groups])
    axes.set(title=label(title, 90), ylabel=MEASURES[measure].heading)
    axes.legend(
        list(legend.values()),
        [label(name, 32) for name in legend],
        title=label(list(rows[0].labels)[-1]),
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )
    figure.savefig(file, dpi=150, bbox_inches="tight")
