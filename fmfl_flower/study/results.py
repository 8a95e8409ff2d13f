"""The files in which a study ends. They replace only those of an earlier pass of a study."""

from collections.abc import Sequence
from pathlib import Path

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.files import FileKind
from fmfl_flower.study import figures, tables
from fmfl_flower.study.design import Study

TABLE, SPREADSHEET = "table.md", "results.csv"
TABLE_FILE = FileKind("a study's table", rb"# [^\n]*\n\nThe \w+ size\. Mean ")
SPREADSHEET_FILE = FileKind("a study's results", rb"\xef\xbb\xbf[^\r]*seed,[^\r]*run\r\n")
FIGURE_FILE = FileKind("a study's figure", rb"\x89PNG.{,100}Matplotlib")


def require_room(study: Study, folder: Path) -> None:
    TABLE_FILE.require_replaceable(folder / TABLE)
    SPREADSHEET_FILE.require_replaceable(folder / SPREADSHEET)
    for measure in study.design.measures:
        figure = folder / f"{measure}.png"
        FIGURE_FILE.require_replaceable(figure)
        # Anyone's chart may come from matplotlib, but ours are written after the table.
        if figure.exists() and not (folder / TABLE).exists():
            raise FmflError(f"{figure} is in the way. Move it, or choose another --out.")


def write_results(study: Study, rows: Sequence[tables.Row], folder: Path) -> str:
    """Write the table, the spreadsheet and the figures, and return the table."""
    require_room(study, folder)
    table = tables.markdown(study, rows)
    TABLE_FILE.write(folder / TABLE, table)
    SPREADSHEET_FILE.write(folder / SPREADSHEET, tables.spreadsheet(rows))
    for measure in study.design.measures:
        figures.draw(rows, measure, title=study.design.title, file=folder / f"{measure}.png")
    return table
