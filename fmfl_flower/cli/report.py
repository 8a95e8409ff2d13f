"""Commands that draw pages from ledgers."""

from pathlib import Path
from typing import Annotated

import typer

from fmfl_flower.cli.books import PANEL, Folder
from fmfl_flower.errors import FmflError
from fmfl_flower.terminal import printable

commands = typer.Typer()


@commands.command(rich_help_panel=PANEL)
def report(folder: Folder) -> None:
    """Rebuild a run's report.html from its ledger. The run may be going."""
    from fmfl_flower.report import write_report

    typer.echo(f"Wrote {write_report(folder)}")


@commands.command(rich_help_panel=PANEL)
def compare(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="The runs' folders.")],
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("comparison.html"),
) -> None:
    """Put several runs side by side, on screen and as one page."""
    from rich.console import Console
    from rich.table import Column, Table

    from fmfl_flower.report import write_comparison

    if out.suffix.lower() != ".html":
        raise FmflError(f"Give --out an .html file, not {out}.")
    outcomes = write_comparison(folders, out)
    runs = (Column(printable(name), justify="right", overflow="fold") for name in outcomes)
    table = Table("", *runs, box=None)
    for row in next(iter(outcomes.values())):
        table.add_row(row, *(printable(cells[row]) for cells in outcomes.values()))
    Console(markup=False, emoji=False, highlight=False).print(table)
    typer.echo(f"Wrote {out}")
