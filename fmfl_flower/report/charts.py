"""The charts. Each returns the `src` of an image."""

import io
from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.image import imsave
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from fmfl_flower.ledger.records import Status
from fmfl_flower.report.drawing import AMBER, BLUE, MUTED, RED, by_round, chart, data_url, label
from fmfl_flower.report.history import Cell, History

MOST_NAMED_ROWS = 50
MOST_NAMED_DOTS = 12
MOST_OFFER_DOTS = 4000
STATUS_MARKS = {Status.ACTIVE: (BLUE, "o"), Status.LEFT: (AMBER, "s"), Status.SUSPENDED: (RED, "X")}
DASHES = ("-", "--", ":", "-.")


@chart
def quality(axes: Axes, runs: Mapping[str, History], measure: str) -> None:
    curves = {name: history.metrics.get(measure, {}) for name, history in runs.items()}
    _curves(axes, curves)
    axes.set_ylabel(measure.capitalize())
    if measure == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, 0), min(high, 1.005) if low < 1 else high)


@chart
def balance(axes: Axes, history: History) -> None:
    axes.plot(_major(history.revenues, history), color=BLUE, label="net revenue")
    axes.plot(_major(history.costs, history), color=RED, linestyle="--", label="cost")
    axes.set_ylabel(f"Total so far, {label(history.opening.currency)}")
    _legend_above(axes)
    by_round(axes)


@chart
def progress(axes: Axes, history: History) -> None:
    _curves(axes, {"": dict(enumerate(history.accounts.progress))})
    axes.set_ylabel("Progress")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(0, 1.02)


@chart
def surplus(axes: Axes, runs: Mapping[str, History]) -> None:
    axes.axhline(0, color=MUTED, linewidth=0.8)
    _curves(
        axes,
        {
            name: dict(enumerate(_major(np.subtract(history.revenues, history.costs), history)))
            for name, history in runs.items()
        },
    )
    currencies = sorted({history.opening.currency for history in runs.values()})
    axes.set_ylabel(f"Revenue less cost, {label(' or '.join(currencies))}")


@chart
def prices(axes: Axes, history: History) -> None:
    amounts = defaultdict(list)
    for silo in history.silos:
        for offer in silo.offers:
            amounts[offer.round].append(offer.amount)
    rounds = sorted(amounts)
    quantiles = [np.percentile(_major(amounts[number], history), (0, 50, 100)) for number in rounds]
    low, middle, high = np.transpose(quantiles)
    axes.fill_between(rounds, low, high, color=BLUE, alpha=0.16, lw=0, label="lowest to highest")
    axes.plot(rounds, middle, color=BLUE, marker="." if len(rounds) < 40 else "", label="median")
    axes.set_ylabel(f"Price, {label(history.opening.currency)}")
    _legend_above(axes)
    by_round(axes)


@chart
def contribution_against_price(axes: Axes, history: History) -> None:
    offers = {
        silo.name: np.array(valued) / (1, 10**history.decimals)
        for silo in history.silos
        if (valued := silo.valued_offers)
    }
    quoted = [silo for silo in history.silos if silo.name in offers]
    means = {name: tuple(points.mean(axis=0)) for name, points in offers.items()}
    every = np.concatenate([np.empty((0, 2)), *offers.values()])
    given, asked = np.random.default_rng(0).permutation(every)[:MOST_OFFER_DOTS].T
    axes.scatter(given, asked, s=8, c="#c9d0d8", lw=0, rasterized=True, label="one offer")
    size = 44 if len(quoted) <= MOST_NAMED_ROWS else 16
    for status, (colour, marker) in STATUS_MARKS.items():
        if points := [means[silo.name] for silo in quoted if silo.account.status is status]:
            x, y = np.transpose(points)
            axes.scatter(x, y, size, colour, marker=marker, ec="white", lw=0.4, label=status.value)
    axes.margins(0.1)
    if len(quoted) <= MOST_NAMED_DOTS:
        _name_dots(axes, means)
    axes.set_xlabel("Contribution when the offer was made")
    axes.set_ylabel(f"Price, {label(history.opening.currency)}")
    _legend_above(axes)


@chart
def attendance(axes: Axes, history: History) -> None:
    count, rounds = len(history.silos), history.accounts.rounds
    named = count <= MOST_NAMED_ROWS
    height = 0.55 + count * (0.24 if count <= 20 else 0.17) if named else 6.5
    axes.figure.set_figwidth(11)  # type: ignore[union-attr]
    axes.figure.set_figheight(height)  # type: ignore[union-attr]
    extent = (0.5, rounds + 0.5, count - 0.5, -0.5)
    axes.imshow(_pixels(history), aspect="auto", interpolation="none", extent=extent)
    axes.grid(False)
    axes.spines[:].set_visible(False)
    by_round(axes)
    if named:
        axes.set_yticks(range(count), [label(silo.name) for silo in history.silos])
        axes.hlines(np.arange(count - 1) + 0.5, *extent[:2], color="white", linewidth=1.6)
        if rounds <= 80:
            axes.vlines(np.arange(1, rounds) + 0.5, *extent[2:], color="white", linewidth=1)
        return
    ticks: dict[float, str] = {}
    top = -0.5
    for status, group in groupby(silo.account.status for silo in history.silos):
        size = len(list(group))
        # Keep the labels of two thin groups apart.
        place = max(top + size / 2, max(ticks, default=-count) + count / 36)
        ticks[place], top = f"{size} {status}", top + size
        axes.axhline(top, color="white", linewidth=1)
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set_ylim(extent[2:])


def attendance_strips(history: History) -> str:
    """Return the map at one pixel a cell. The page shows each silo its own row of it."""
    png = io.BytesIO()
    imsave(png, _pixels(history), format="png")
    return data_url("image/png", png.getvalue())


def _pixels(history: History) -> NDArray[np.uint8]:
    places = {cell: place for place, cell in enumerate(Cell)}
    grid = np.full((len(history.silos), history.accounts.rounds + 1), places[Cell.UNKNOWN])
    for row, silo in zip(grid, history.silos, strict=True):
        row[list(silo.cells)] = [places[cell] for cell in silo.cells.values()]
    palette = np.round(255 * np.array([to_rgb(cell.colour) for cell in Cell])).astype(np.uint8)
    return palette[grid[:, 1:]]


def _curves(axes: Axes, curves: Mapping[str, Mapping[int, float]]) -> None:
    """Draw a line a run. A run keeps its colour from chart to chart."""
    drawn = {}
    for place, (name, curve) in enumerate(curves.items()):
        if curve:
            (drawn[name],) = axes.plot(
                list(curve),
                list(curve.values()),
                color=f"C{place % 10}" if place else BLUE,
                linestyle=DASHES[place // 10 % len(DASHES)],
                marker="." if len(curve) < 40 else "",
            )
    if len(curves) > 1:
        axes.legend(drawn.values(), map(label, drawn), ncols=1 + len(drawn) // 8, fontsize=8)
    by_round(axes)


def _name_dots(axes: Axes, dots: Mapping[str, tuple[float, float]]) -> None:
    """Name each dot on its right, or else on its left, if the name covers no dot or name."""
    axes.autoscale_view()
    places = [axes.transLimits.transform(dot) for dot in dots.values()]
    taken = [(place, 0.01) for place in places]  # centres and half widths, as shares of the axes
    for name, place in zip(dots, places, strict=True):
        text = label(name, 16)
        half = 0.0065 * len(text)
        for side in (1, -1):
            centre = place + np.array([side * (half + 0.02), 0])
            clear = all((abs(centre - at) > (half + reach, 0.05)).any() for at, reach in taken)
            if clear and half < centre[0] < 1 - half:
                axes.annotate(
                    text, centre, xycoords="axes fraction", size=8, ha="center", va="center"
                )
                taken.append((centre, half))
                break


def _legend_above(axes: Axes) -> None:
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, borderpad=0, handletextpad=0.4)


def _major(minor: object, history: History) -> NDArray[np.floating]:
    return np.asarray(minor, dtype=float) / 10**history.decimals
