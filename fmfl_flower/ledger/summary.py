"""summary.json: a run at a glance. Amounts are in currency units."""

import re
from pathlib import Path
from typing import Any, NamedTuple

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


class Share(NamedTuple):
    part: float
    error: float | None  # one standard error


class SiloSummary(Frozen):
    name: str
    behaviour: str | None  # known only in simulation
    status: Status
    paid: float  # the net bill, once the run is settled; negative where the server pays
    held: float  # for a model that was sent and never answered; not owed yet
    contribution: float
    reason: str
    share: float | None  # its part of all the credit; None under a price per round
    share_error: float | None  # one standard error; None where it could not be measured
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
    # `verify` reads a key that an earlier release did not write as None.
    # These four are None under a price per round, and the last two until the run is settled.
    list_price: float | None = None
    decimals: int | None = None
    refunds: float | None = None
    shortfall: float | None = None  # the deficit before the operator's own credits
    # From here to `notes` None, unless the run's closing has an outcome.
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


def shares(accounts: Accounts) -> dict[str, Share]:
    """Return each silo's share as settled, or else as it stands. A price per round has none."""
    found = {}
    for name, part in accounts.shares().items():
        bill, credit = accounts.silos[name].bill, accounts.silos[name].credit
        if accounts.settlement and bill:
            found[name] = Share(bill.share, bill.share_error)
        elif part and credit and credit.error is not None:
            found[name] = Share(part, part * credit.error / credit.value)
        else:
            found[name] = Share(part, None)
    return found


def summary_of(accounts: Accounts) -> Summary:
    closing = accounts.closing
    outcome = closing.outcome if closing else None
    scores = outcome.metrics if outcome else accounts.metrics
    owners = entitled(closing)
    gained = {name: gain for name, gain in gains(outcome).items() if name in owners}
    alone = outcome.alone if outcome else {}
    decimals, shared = accounts.opening.decimals, shares(accounts)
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
        cost=to_major(accounts.cost, decimals),
        revenue=to_major(accounts.revenue, decimals),
        deficit=to_major(max(accounts.cost - accounts.revenue, 0), decimals),
        **_of_the_tariff(accounts),
        **(_of_the_model(outcome) if outcome else {}),
        silos=tuple(
            _of_a_silo(name, accounts, alone.get(name), gained.get(name), shared.get(name))
            for name in sorted(accounts.silos, key=natural_order)
        ),
    )


def _of_the_tariff(accounts: Accounts) -> dict[str, Any]:
    tariff, settlement = accounts.opening.tariff, accounts.settlement
    if tariff is None:
        return {}
    amounts = {"list_price": tariff.list_price}
    if settlement:
        amounts |= {"refunds": tariff.surplus(settlement.pool), "shortfall": settlement.shortfall}
    major = {key: to_major(amount, tariff.decimals) for key, amount in amounts.items()}
    return major | {"decimals": tariff.decimals}


def _of_the_model(outcome: Outcome) -> dict[str, Any]:
    recall = {"recall": outcome.recall} if outcome.recall else {}
    as_recorded = {"headline", "test_rows", "untuned", "earlier", "pooled", "notes"}
    return outcome.model_dump(include=as_recorded) | {"metrics": outcome.metrics | recall}


def _of_a_silo(
    name: str,
    accounts: Accounts,
    alone: dict[str, float] | None,
    gain: Gain | None,
    share: Share | None,
) -> SiloSummary:
    account, decimals = accounts.silos[name], accounts.opening.decimals
    return SiloSummary(
        name=name,
        behaviour=account.enrolment.behaviour,
        status=account.status,
        paid=to_major(account.paid, decimals),
        held=to_major(account.held, decimals),
        contribution=account.contribution,
        reason=account.reason,
        share=share.part if share else None,
        share_error=share.error if share else None,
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
