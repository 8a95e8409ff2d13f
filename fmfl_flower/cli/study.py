"""`fmfl study`."""

import logging
from pathlib import Path
from typing import Annotated, Literal

import typer

from fmfl_flower.cli.run import INTERRUPTED
from fmfl_flower.errors import FmflError

commands = typer.Typer()


@commands.command()
def study(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Study files, in TOML.")],
    size: Annotated[
        Literal["small", "full"], typer.Option(help="small suits two cores; full needs a GPU.")
    ] = "small",
    out: Annotated[Path, typer.Option(help="Each study gets a folder in this one.")] = Path(
        "runs", "studies"
    ),
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting in every run."),
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=PATH", help="Read a data set that the file names from PATH."),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="LABEL", help="Keep only these labels of an axis.")
    ] = None,
    seeds: Annotated[
        list[int] | None, typer.Option("--seed", help="Use these seeds in place of the file's.")
    ] = None,
) -> None:
    """Run a grid of settings and seeds to tables and figures. Run it again to resume."""
    from fmfl_flower.study.design import load_study

    if bad := [pair for pair in data or () if "=" not in pair]:
        raise FmflError(f"--data {bad[0]!r} is not NAME=PATH, such as ylecun/mnist=data/mnist")
    if len({file.stem for file in files}) < len(files):
        raise FmflError("two of the study files have the same name, and would share a folder")
    paths = dict(pair.split("=", 1) for pair in data or ())
    studies = {
        out / f"{file.stem}-{size}": load_study(
            file,
            size=size,
            overrides=overrides or (),
            data=paths,
            only=only or (),
            seeds=seeds or (),
        )
        for file in files
    }

    from fmfl_flower.study.results import require_room, write_results
    from fmfl_flower.study.runner import Workshop, run_study

    for folder, loaded in studies.items():
        require_room(loaded, folder)  # before the trials, which may take hours
    logging.getLogger("flwr").setLevel(logging.WARNING)
    workshop = Workshop(out / "features")
    for folder, loaded in studies.items():
        try:
            rows = run_study(loaded, folder, workshop, lambda line: typer.echo(line, err=True))
        except KeyboardInterrupt:
            typer.echo("Interrupted. The same command goes on from here.", err=True)
            raise typer.Exit(INTERRUPTED) from None
        table = write_results(loaded, rows, folder)
        typer.echo(f"{table}\nTables, figures and ledgers are in {folder}\n")
