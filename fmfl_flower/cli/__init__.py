"""The `fmfl` command. Commands import their heavy libraries only when they run."""

import gc
import io
import os
import pkgutil
import sys
from importlib import import_module

import typer

from fmfl_flower.errors import FmflError
from fmfl_flower.privacy import NO_CALLS_HOME
from fmfl_flower.terminal import printable_lines

app = typer.Typer(
    help="Fair federated fine-tuning: screen silos, measure what each gives, price the model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in pkgutil.iter_modules(__path__, prefix=f"{__name__}."):
    if hasattr(found := import_module(module.name), "commands"):
        app.add_typer(found.commands)


def main() -> None:
    os.environ.update(NO_CALLS_HOME)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Output that Windows redirects to a file has no minus sign, nor most letters of names.
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    # torch's imports and a large ledger are many lasting objects, not worth searching for cycles.
    gc.set_threshold(20_000)
    try:
        app()
    except (FmflError, OSError) as error:
        typer.secho(printable_lines(f"Error: {error}"), fg=typer.colors.RED, err=True)
        sys.exit(1)
