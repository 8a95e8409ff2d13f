"""A run in the terminal: a line for each round, and the closing table."""

from collections import Counter
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fmfl_flower.ledger.records import Event, Round, Status
from fmfl_flower.ledger.summary import Summary

COLOURS = {Status.ACTIVE: "green", Status.SUSPENDED: "red", Status.LEFT: "yellow"}


def describe(entry: Round) -> str:
    """Return a round in a few words, such as "5 served, 1 audited, accuracy 94.2%"."""
    counts = Counter(line.event for line in entry.lines)
    parts = [f"{counts[event]} {event}" for event in Event if counts[event]]
    return ", ".join(filter(None, [*parts, _quality(**entry.metrics)]))


def print_summary(summary: Summary, folder: Path, console: Console) -> None:
    simulated = any(silo.behaviour for silo in summary.silos)
    table = Table(
        Column("Silo", overflow="fold"),
        *([Column("Behaviour", no_wrap=True)] if simulated else []),
        Column("Status", no_wrap=True),
        Column("Contribution", justify="right", no_wrap=True),
        Column("Paid", justify="right", no_wrap=True),
        Column("Reason", overflow="fold"),
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    for silo in summary.silos:
        table.add_row(
            Text(silo.name),
            *([Text(silo.behaviour or "")] if simulated else []),
            Text(silo.status, style=COLOURS[silo.status]),
            f"{silo.contribution:.3f}",
            f"{silo.paid:,.2f}",
            Text(silo.reason),
        )
    console.print(table)
    lines = [
        f"Stopped: {summary.stopped_because}.",
        f"On held-out data after round {summary.measured_in_round}: "
        f"{_quality(accuracy=summary.accuracy, loss=summary.loss)}.",
        f"The server {'took' if summary.revenue >= 0 else 'paid out'} {abs(summary.revenue):,.2f} "
        f"{summary.currency}. Its own costs were {summary.cost:,.2f}.",
        f"The report, the ledger and the adapter are in {folder}",
    ]
    console.print("\n".join(lines), markup=False, highlight=False, soft_wrap=True)


def _quality(accuracy: float | None = None, loss: float | None = None) -> str:
    if accuracy is not None:
        return f"accuracy {accuracy:.1%}"
    return "" if loss is None else f"loss {loss:.3f}"
