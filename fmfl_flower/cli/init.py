"""`fmfl init`."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from fmfl_flower.errors import FmflError
from fmfl_flower.terminal import printable

commands = typer.Typer()


@commands.command()
def init(
    data: Annotated[
        list[str] | None,
        typer.Argument(help="One data set to share among simulated silos, or one for each silo."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Write this setting too. Can be repeated."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The settings file, or a folder for it.")] = Path(),
) -> None:
    """Check your data, and write a commented settings file for it."""
    from fmfl_flower.settings.sources import anchored, merged, parse_overrides, validated
    from fmfl_flower.settings.template import commented_toml
    from fmfl_flower.simulation.cohort import assemble
    from fmfl_flower.training.corpus import load_corpus

    file = out if out.suffix == ".toml" else out / "fmfl.toml"
    if file.exists():
        raise FmflError(f"{file} exists already. Choose another with --out")
    given = merged({"data": _sources(data or [])}, parse_overrides(overrides or ()))
    settings = validated(anchored(given, Path.cwd()))
    corpus = load_corpus(settings.data)
    typer.echo(corpus.inventory)
    cohort = assemble(settings, corpus)
    typer.echo(cohort.shares)
    if quote := settings.mechanism.quote(len(cohort.members)):
        typer.echo(printable(f"{quote} Set your own prices under [mechanism]."))

    # Paths are written from the file's folder, so that the project can be moved as a whole.
    def relative(path: Path) -> str:
        return os.path.relpath(path, file.parent.resolve())

    typed = _only(settings.model_dump(mode="json"), given)
    typed = merged({"mechanism": settings.mechanism.prices()}, typed)
    terms = type(settings.mechanism.build().terms).model_fields
    command = f"fmfl run {shlex.quote(str(file))}"
    heading = f"Remove the # before a setting to change it, then: fmfl run {printable(file.name)}"
    file.parent.mkdir(parents=True, exist_ok=True)
    text = commented_toml(
        anchored(typed, Path.cwd(), written=relative), terms=terms, heading=heading
    )
    file.write_text(text, encoding="utf-8")
    typer.echo(printable(f"Wrote {file}. Next: {command}"))


def _sources(paths: list[str]) -> dict[str, Any]:
    if len(paths) < 2:
        return {"path": paths[0]} if paths else {}
    # north.csv and south.csv are named by their files; north/data.csv and south/data.csv by folder.
    from fmfl_flower.training.tables import stem_of

    for name_of in (stem_of, lambda path: path.parent.name):
        silos = {name_of(Path(path).absolute()): path for path in paths}
        if len(silos) == len(paths):
            return {"silos": silos}
    raise FmflError("the silos' files need different names, or use --set data.silos.NAME=PATH")


def _only(values: Any, given: Any) -> Any:
    """Return the checked values of the settings that the user gave."""
    if not isinstance(given, dict):
        return values
    return {key: _only(values[key], inner) for key, inner in given.items()}
