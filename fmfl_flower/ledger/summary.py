"""summary.json: a run at a glance. Amounts are in currency units."""

import re
from pathlib import Path

from fmfl_flower.frozen import Frozen
from fmfl_flower.ledger.accounts import Accounts
from fmfl_flower.ledger.chain import FORMAT
from fmfl_flower.ledger.files import FileKind, replace_file
from fmfl_flower.ledger.reading import read_accounts
from fmfl_flower.ledger.records import Status
from fmfl_flower.mechanism.terms import to_major

FILE_NAME = "summary.json"
SUMMARY_FILE = FileKind("a run's summary", rb'{\s*"format": \d+,\s*"run": "\w+",\s*"entries":')


class SiloSummary(Frozen):
    name: str
    behaviour: str | None  # known only in simulation
    status: Status
    paid: float  # negative where the server pays
    held: float  # for a model that was sent and never answered; not owed yet
    contribution: float
    reason: str


class Summary(Frozen):
    format: int = FORMAT
    run: str
    entries: int  # how much of the ledger this sums up
    mechanism: str
    observe: bool
    rounds_completed: int
    accuracy: float | None
    loss: float | None
    measured_in_round: int | None
    stopped_because: str | None  # None while the run is going, or if it was killed
    currency: str
    cost: float
    revenue: float  # net of credits and of what the server paid out
    deficit: float  # the cost that revenue leaves uncovered
    silos: tuple[SiloSummary, ...]


def natural_order(name: str) -> list[str]:
    """Sort key that puts silo-2 before silo-10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(24), name), name]


def summary_of(accounts: Accounts) -> Summary:
    silos = [(name, accounts.silos[name]) for name in sorted(accounts.silos, key=natural_order)]
    return Summary(
        run=accounts.run,
        entries=accounts.entries,
        mechanism=accounts.opening.mechanism,
        observe=accounts.opening.observe,
        rounds_completed=accounts.rounds,
        accuracy=accounts.metrics.get("accuracy"),
        loss=accounts.metrics.get("loss"),
        measured_in_round=accounts.measured_in_round,
        stopped_because=accounts.closing.stopped_because if accounts.closing else None,
        currency=accounts.opening.currency,
        cost=to_major(accounts.cost),
        revenue=to_major(accounts.revenue),
        deficit=to_major(max(accounts.cost - accounts.revenue, 0)),
        silos=tuple(
            SiloSummary(
                name=name,
                behaviour=account.enrolment.behaviour,
                status=account.status,
                paid=to_major(account.paid),
                held=to_major(account.held),
                contribution=account.contribution,
                reason=account.reason,
            )
            for name, account in silos
        ),
    )


def summarise(folder: str | Path) -> Summary:
    """Sum up the ledger in `folder`."""
    return summary_of(read_accounts(folder))


def write_summary(folder: Path, accounts: Accounts) -> None:
    replace_file(folder / FILE_NAME, summary_of(accounts).model_dump_json(indent=2) + "\n")
