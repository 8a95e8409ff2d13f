"""Commands that put a run's model to use."""

import csv
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from fmfl_flower.errors import FmflError
from fmfl_flower.terminal import printable

commands = typer.Typer()

PANEL = "The model"
# Tabs and line breaks are part of a text. The other control characters steer a terminal.
CONTROLS = re.compile(r"(?![\t\n]|\r\n)[\x00-\x1f\x7f-\x9f]")
Run = Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder, or an adapter's.")]


@commands.command(rich_help_panel=PANEL)
def export(
    folder: Run,
    out: Annotated[Path | None, typer.Option(help="A new folder. By default DIR/model.")] = None,
) -> None:
    """Merge a run's adapter into its model, for `transformers.pipeline`."""
    from fmfl_flower.training.saving import find_adapter

    find_adapter(folder)
    from fmfl_flower.training.export import export

    out = out or folder / "model"
    export(folder, out)
    typer.echo(f"Wrote {out}")


@commands.command(rich_help_panel=PANEL)
def predict(
    folder: Run,
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Images; tables such as CSV, Excel or JSON Lines; or folders of these."
        ),
    ] = None,
    text: Annotated[list[str] | None, typer.Option(help="A text or prompt. Repeatable.")] = None,
    column: Annotated[str | None, typer.Option(help="The column that holds the inputs.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer to a prompt.")] = 256,
) -> None:
    """Label new images or texts, or answer prompts. Prints CSV."""
    from fmfl_flower.report.wording import inert
    from fmfl_flower.training.saving import find_adapter

    task = find_adapter(folder)[1].task
    if not files and not text:
        raise FmflError("Name the files to read, or give --text.")
    if any(not typed.strip() for typed in text or ()):
        raise FmflError("--text is empty.")
    from fmfl_flower.training import prediction
    from fmfl_flower.training.unlabelled import unlabelled_rows

    sources = unlabelled_rows(files or (), text or (), task, column=column)
    table = csv.writer(sys.stdout, lineterminator="\n")
    rows: Iterable[tuple[object, ...]]
    if task.classes:
        labelled = prediction.classify(folder, sources)
        rows = ((source, label, round(probability, 4)) for source, label, probability in labelled)
        header = ["input", "label", "probability"]
    else:
        rows = prediction.answer(folder, sources, max_tokens=max_tokens)
        header = ["prompt", "response"]
    for number, row in enumerate(rows):
        cells = [inert(_without_controls(cell)) for cell in row]
        # The header waits for the first row, so that a failure prints nothing but its message.
        table.writerows([cells] if number else [header, cells])


def _without_controls(cell: object) -> object:
    return CONTROLS.sub(lambda found: printable(found[0]), cell) if isinstance(cell, str) else cell
