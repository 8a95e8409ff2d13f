"""A study's results as a spreadsheet of runs, and as a table with the spread over seeds."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from fmfl_flower.report.wording import inert
from fmfl_flower.study.design import Study
from fmfl_flower.study.measures import MEASURES


class Row(NamedTuple):
    labels: Mapping[str, str]
    seed: int
    run: Path
    measures: Mapping[str, float | None]


def by_cell(rows: Sequence[Row], measure: str) -> dict[tuple[str, ...], list[float]]:
    """Return each cell's values over the seeds, less those that a run does not have."""
    cells: dict[tuple[str, ...], list[float]] = {}
    for row in rows:
        values = cells.setdefault(tuple(row.labels.values()), [])
        if (value := row.measures[measure]) is not None:
            values.append(value)
    return cells


def spreadsheet(rows: Sequence[Row]) -> str:
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(map(inert, [*rows[0].labels, "seed", *rows[0].measures, "run"]))
    for row in rows:
        cells = [*row.labels.values(), row.seed, *row.measures.values(), row.run.as_posix()]
        table.writerow(map(inert, cells))
    return "\ufeff" + text.getvalue()  # or a spreadsheet misreads the Greek letters


def markdown(study: Study, rows: Sequence[Row]) -> str:
    measures = study.design.measures
    columns = [by_cell(rows, measure) for measure in measures]
    headings = [*map(_plain, rows[0].labels), *(MEASURES[name].heading for name in measures)]
    table = [headings, ["---"] * len(headings)]
    table += [[*map(_plain, cell), *(_spread(c[cell]) for c in columns)] for cell in columns[0]]
    seeds = ", ".join(map(str, dict.fromkeys(row.seed for row in rows)))
    return (
        f"# {_plain(study.design.title)}\n\n"
        f"The {study.size} size. Mean ± standard deviation over the seeds {seeds}.\n\n"
    ) + "".join(f"| {' | '.join(line)} |\n" for line in table)


def _spread(values: Sequence[float]) -> str:
    if not values:
        return "–"
    mean = fmean(values)
    places = 2 if abs(mean) < 10 else 1
    deviation = f" ± {stdev(values):.{places}f}" if len(values) > 1 else ""
    return f"{mean:.{places}f}{deviation}"


def _plain(text: str) -> str:
    """Keep a label from being read as Markdown or HTML."""
    return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", " ".join(text.split()))
