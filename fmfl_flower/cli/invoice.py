"""The command that bills a run's members."""

from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fmfl_flower.cli.books import PANEL, Folder, Key
from fmfl_flower.terminal import printable

if TYPE_CHECKING:
    from fmfl_flower.invoicing.documents import Document

commands = typer.Typer()
DEFAULT_SETTINGS = Path("billing.toml")


@commands.command(rich_help_panel=PANEL)
def invoice(
    folder: Folder,
    settings: Annotated[
        Path | None,
        typer.Option(help="The parties, tax and time to pay.", show_default=str(DEFAULT_SETTINGS)),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder to write to.", show_default="DIR/invoices")
    ] = None,
    draft: Annotated[
        bool, typer.Option("--draft", help="Write previews, which use up no number.")
    ] = False,
    dated: Annotated[
        datetime | None,
        typer.Option(
            "--date", formats=["%Y-%m-%d"], help="New documents' date.", show_default="today"
        ),
    ] = None,
    reissue: Annotated[
        list[str] | None,
        typer.Option(metavar="SILO", help="Cancel this member's documents, and bill it again."),
    ] = None,
    key: Key = None,
) -> None:
    """Write a numbered invoice or credit note for each member, and a CSV for accounting."""
    from fmfl_flower.invoicing.bills import Books
    from fmfl_flower.invoicing.issue import issue
    from fmfl_flower.invoicing.settings import read_settings, starter_settings
    from fmfl_flower.ledger.files import replace_file
    from fmfl_flower.report.wording import counted

    books = Books(folder, operator_key=key)
    if settings is None and not DEFAULT_SETTINGS.exists():
        replace_file(DEFAULT_SETTINGS, starter_settings(books.bills))
        typer.echo(f"Wrote {DEFAULT_SETTINGS}, for the names, addresses and tax on your invoices.")
    settings, out = settings or DEFAULT_SETTINGS, out or folder / "invoices"
    billing = read_settings(settings)
    drafting = draft or not billing.operator.name
    today = dated.date() if dated else date.today()
    done = issue(books, billing, out=out, today=today, draft=drafting, reissue=reissue or ())

    if not done.new:
        lines = [f"Nothing new to bill: the books agree with {counted(done.earlier, 'document')}."]
        lines += [f"They are in {out}."] * (not drafting)
    elif drafting:
        lines = [f"Wrote {counted(len(done.new), 'draft')} to {out}. Nothing was issued."]
    else:
        lines = [f"Issued {counted(len(done.new), 'document')}. They and the CSV are in {out}."]
    if not billing.operator.name:
        lines.append(f"To issue documents, give operator.name in {settings} and run this again.")
    if done.new:
        _list(done.new)
    for line in (*lines, *done.notes):
        typer.echo(printable(line))


def _list(documents: "list[Document]") -> None:
    from rich.console import Console
    from rich.table import Column, Table

    from fmfl_flower.report.wording import money

    total = printable(f"Total, {documents[0].currency}")
    amounts = (Column(name, justify="right", no_wrap=True) for name in ("Net", "Tax", total))
    words = (Column(name, overflow="fold") for name in ("Number", "Kind", "Member"))
    table = Table(*words, *amounts, box=None, pad_edge=False)
    for each in documents:
        figures = (money(minor, each.decimals) for minor in (each.net, each.tax, each.total))
        table.add_row(printable(each.number), each.title, printable(each.silo), *figures)
    Console(markup=False, emoji=False, highlight=False).print(table)
