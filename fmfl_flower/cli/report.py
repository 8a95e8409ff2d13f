"""Commands that turn ledgers into reports and statements."""

from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fmfl_flower.cli.books import PANEL, Folder
from fmfl_flower.errors import FmflError
from fmfl_flower.terminal import printable

if TYPE_CHECKING:
    from fmfl_flower.report.statement import Statement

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


@commands.command(rich_help_panel=PANEL)
def statement(
    source: Annotated[Path, typer.Argument(help="A run's folder, or an extract.")],
    silo: Annotated[str | None, typer.Argument(help="The silo; by default each in turn.")] = None,
    csv: Annotated[
        Path | None,
        typer.Option(help="Write CSV here: a .csv file for one silo, or a folder for a file each."),
    ] = None,
) -> None:
    """Show what a silo gained, what it pays, and why its share is high or low."""
    from fmfl_flower.report.statement import STATEMENT_FILE, read_statements
    from fmfl_flower.report.wording import counted

    statements = read_statements(source, silo)
    if csv is None:
        for each in statements:
            _show(each)
        return
    one_file = csv.suffix.lower() == ".csv"
    if one_file and len(statements) != 1:
        raise FmflError("A statement is for one silo. Name the silo, or give --csv a folder.")
    files = {csv if one_file else csv / each.file_name: each for each in statements}
    for file in files:
        STATEMENT_FILE.require_replaceable(file)  # so that a refusal comes before any is written
    for file, each in files.items():
        STATEMENT_FILE.write(file, each.csv())
    typer.echo(printable(f"Wrote {counted(len(statements), 'statement')} to {csv}"))


def _show(statement: "Statement") -> None:
    from rich.console import Console
    from rich.table import Column, Table

    from fmfl_flower.report.wording import grounds, money

    def amount(minor: int) -> str:
        return money(minor, statement.decimals)

    amounts = (Column(name, justify="right", no_wrap=True) for name in ("Paid", "Total"))
    table = Table(
        Column("Round", justify="right", no_wrap=True),
        Column("Event", no_wrap=True),
        *amounts,
        Column("Why", overflow="fold"),
        box=None,
    )
    told = ""  # the grounds of a suspension, which every later line repeats
    # Rounds in a row with the same event, reason and total share a line.
    for _, alike in groupby(statement.rows, lambda row: (row.event, row.why, row.total_paid)):
        row, *others = alike
        rounds = f"{row.round}–{others[-1].round}" if others else str(row.round)
        why = row.why.replace(told, "still suspended") if told else row.why
        told = grounds(row.why) if row.status == "suspended" else ""
        table.add_row(rounds, row.event, amount(row.paid), amount(row.total_paid), printable(why))
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(
        printable(f"Statement for {statement.silo}, in {statement.currency}"), style="bold"
    )
    console.print(table)
    verb = "paid" if statement.paid >= 0 else "was paid"
    held = f", and {amount(statement.held)} is held" if statement.held else ""
    console.print(f"In all it {verb} {amount(abs(statement.paid))}{held}.\n")
    for question, answer in statement.answers.items():
        console.print(question, style="bold")
        console.print(f"{printable(answer)}\n")
