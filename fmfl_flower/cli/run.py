"""`fmfl run`."""

import logging
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fmfl_flower.terminal import printable_lines

commands = typer.Typer()

ROUND_LINE = re.compile(r"Round (\d+)/\d+: (.*)")
INTERRUPTED = 130


class Engine(StrEnum):
    LOCAL = "local"
    FLOWER = "flower"


@commands.command()
def run(
    source: Annotated[
        str | None,
        typer.Argument(metavar="[PRESET|FILE]", help="A preset or a TOML file; none is the demo."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change one setting. Can be repeated."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run's folder. By default a new one under runs/.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the last whole round in --out.")
    ] = False,
    engine: Annotated[
        Engine, typer.Option(help="local trains all silos in one batch; flower runs them on Ray.")
    ] = Engine.LOCAL,
) -> None:
    """Simulate a federation: screen, train, price, and write the books and the adapter."""
    from rich.console import Console

    from fmfl_flower.app.display import print_summary
    from fmfl_flower.app.folder import SETTINGS, choose_folder
    from fmfl_flower.settings import load_settings

    folder = choose_folder(out, resume=resume)
    if resume and source is None and (folder / SETTINGS).exists():
        source = str(folder / SETTINGS)
    settings = load_settings(source, overrides or ())

    from fmfl_flower.simulation.local import run_local

    logging.getLogger("flwr").setLevel(logging.WARNING)
    try:
        with _interruptible(), _progress(settings.rounds) as note:
            if engine is Engine.FLOWER:
                from fmfl_flower.simulation.flower_engine import run_on_flower

                summary = run_on_flower(settings, folder, resume=resume, on_note=note)
            else:
                summary = run_local(settings, folder, resume=resume, on_note=note)
    except KeyboardInterrupt:
        hint = (
            f" To go on: fmfl run --resume --out {folder}" if (folder / SETTINGS).exists() else ""
        )
        typer.echo(printable_lines(f"Interrupted.{hint}"), err=True)
        raise typer.Exit(INTERRUPTED) from None
    terminal = Console()
    print_summary(summary, folder, terminal if terminal.is_terminal else Console(width=140))


@contextmanager
def _interruptible() -> Iterator[None]:
    """After Ctrl-C or SIGTERM, end in KeyboardInterrupt, whatever a library turned that into."""
    caught = []

    def interrupt(number: int, frame: object) -> None:
        caught.append(number)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except Exception as error:
        if caught:
            raise KeyboardInterrupt from error
        raise


@contextmanager
def _progress(rounds: int) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows a line. On a terminal, rounds move a bar instead."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = (bars.BarColumn(24), bars.MofNCompleteColumn(), bars.TimeRemainingColumn())
    text = bars.TextColumn("{task.description}", markup=False)
    with bars.Progress(*columns, text, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("loading", total=rounds)

        def note(line: str) -> None:
            if console.is_terminal and (found := ROUND_LINE.fullmatch(line)):
                bar.update(task, completed=int(found[1]), description=found[2])
            else:
                console.print(printable_lines(line))

        yield note
