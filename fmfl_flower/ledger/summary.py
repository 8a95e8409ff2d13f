"""summary.json: a run at a glance. Amounts are in currency units."""

import re
from pathlib import Path
from typing import Any

from fmfl_flower.frozen import Frozen
from fmfl_flower.ledger.accounts import Accounts
from fmfl_flower.ledger.chain import FORMAT
from fmfl_flower.ledger.files import FileKind, replace_file
from fmfl_flower.ledger.gain import Gain, gains
from fmfl_flower.ledger.outcome import Outcome
from fmfl_flower.ledger.reading import read_accounts
from fmfl_flower.ledger.records import Closing, Status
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
    # From here on None, unless the run's closing has an outcome.
    alone: float | None  # the accuracy of a model trained on its data only, or else its loss
    alone_metrics: dict[str, float] | None
    gain: float | None  # in the headline measure; None for a silo without the final model
    gain_margin: float | None  # a gain no larger than this may be noise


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
    # From here to `notes` None, unless the run's closing has an outcome. `verify` reads a key
    # that an earlier release did not write as None, too.
    headline: str | None = None
    test_rows: int | None = None
    metrics: dict[str, Any] | None = None  # the scores, and `recall` by class
    untuned: dict[str, float] | None = None
    earlier: dict[str, float] | None = None
    pooled: dict[str, float] | None = None
    notes: tuple[str, ...] | None = None
    silos: tuple[SiloSummary, ...]


def natural_order(name: str) -> list[str]:
    """Sort key that puts silo-2 before silo-10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(24), name), name]


def entitled(closing: Closing | None) -> set[str]:
    """Return the silos that are due the final model, whether or not it reached them."""
    return {*closing.delivered_to, *closing.undelivered} if closing else set()


def summary_of(accounts: Accounts) -> Summary:
    closing = accounts.closing
    outcome = closing.outcome if closing else None
    scores = outcome.metrics if outcome else accounts.metrics
    owners = entitled(closing)
    gained = {name: gain for name, gain in gains(outcome).items() if name in owners}
    alone = outcome.alone if outcome else {}
    return Summary(
        run=accounts.run,
        entries=accounts.entries,
        mechanism=accounts.opening.mechanism,
        observe=accounts.opening.observe,
        rounds_completed=accounts.rounds,
        accuracy=scores.get("accuracy"),
        loss=scores.get("loss"),
        measured_in_round=outcome.round if outcome else accounts.measured_in_round,
        stopped_because=closing.stopped_because if closing else None,
        currency=accounts.opening.currency,
        cost=to_major(accounts.cost),
        revenue=to_major(accounts.revenue),
        deficit=to_major(max(accounts.cost - accounts.revenue, 0)),
        **(_of_the_model(outcome) if outcome else {}),
        silos=tuple(
            _of_a_silo(name, accounts, alone.get(name), gained.get(name))
            for name in sorted(accounts.silos, key=natural_order)
        ),
    )


def _of_the_model(outcome: Outcome) -> dict[str, Any]:
    recall = {"recall": outcome.recall} if outcome.recall else {}
    as_recorded = {"headline", "test_rows", "untuned", "earlier", "pooled", "notes"}
    return outcome.model_dump(include=as_recorded) | {"metrics": outcome.metrics | recall}


def _of_a_silo(
    name: str, accounts: Accounts, alone: dict[str, float] | None, gain: Gain | None
) -> SiloSummary:
    account = accounts.silos[name]
    return SiloSummary(
        name=name,
        behaviour=account.enrolment.behaviour,
        status=account.status,
        paid=to_major(account.paid),
        held=to_major(account.held),
        contribution=account.contribution,
        reason=account.reason,
        alone=alone.get("accuracy", alone.get("loss")) if alone else None,
        alone_metrics=alone,
        gain=gain.amount if gain else None,
        gain_margin=gain.margin if gain else None,
    )


def summarise(folder: str | Path) -> Summary:
    """Sum up the ledger in `folder`."""
    return summary_of(read_accounts(folder))


def write_summary(folder: Path, accounts: Accounts) -> None:
    replace_file(folder / FILE_NAME, summary_of(accounts).model_dump_json(indent=2) + "\n")
