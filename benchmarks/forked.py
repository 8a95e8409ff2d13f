"""Runs `fmfl` in real processes that are forked after the slow imports, and so start at once."""

import multiprocessing
import os
import signal
import sys
import tempfile
from typing import NamedTuple

from fmfl_flower import cli

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        "benchmarks.forked",
        "fmfl_flower.simulation.local",
        "fmfl_flower.training.trainer",
        "fmfl_flower.report.pages",
        "sklearn.datasets",
        "transformers.models.vit.modeling_vit",
    ]
)


class Ending(NamedTuple):
    status: int | None  # negative for the signal that ended it
    output: str


class Command:
    """`fmfl ARGUMENTS`, started."""

    def __init__(self, *arguments: object) -> None:
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115 (`wait` closes it)
        call = (list(map(str, arguments)), dict(os.environ), self._log.name)
        self.process = PROCESSES.Process(target=_main, args=call, daemon=True)
        self.process.start()

    def wait(self) -> Ending:
        self.process.join()
        with self._log:
            return Ending(self.process.exitcode, self._log.read())


def finish(*arguments: object) -> str:
    """Return the output of a command that has to succeed."""
    status, output = Command(*arguments).wait()
    if status:
        raise RuntimeError(f"fmfl {arguments[0]} exited with {status}:\n{output}")
    return output


def _main(arguments: list[str], environment: dict[str, str], log: str) -> None:
    os.environ.update(environment)
    sink = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(sink, 1)
    os.dup2(sink, 2)
    # A shell's background job inherits "ignore", where a terminal's gets Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["fmfl", *arguments]
    cli.main()
