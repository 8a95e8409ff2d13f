"""What the entries add up to. Memory grows with the silos, and by one number a round."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.chain import BrokenBooks, Row, digest
from fmfl_flower.ledger.keys import message
from fmfl_flower.ledger.records import (
    Adjustment,
    Bill,
    Closing,
    Enrolment,
    Line,
    Opening,
    Round,
    Settlement,
    SiloRecord,
    Status,
)
from fmfl_flower.mechanism.settlement import Credit


@dataclass(slots=True)
class Account:
    """One silo's standing and money. It follows from that silo's own records alone."""

    digest: str  # of all those records, and of the hashes of the entries that hold them
    enrolment: Enrolment
    status: Status = Status.ACTIVE
    reason: str = ""
    paid: int = 0
    holds: dict[tuple[str, int], int] = field(default_factory=dict)  # (kind, round) -> amount
    size: float | None = None
    key: str | None = None
    entry: int = 0  # the last entry that concerns it
    round: int = 0  # the round of `line`
    line: Line | None = None
    bill: Bill | None = None  # of the latest settlement
    progress: float = 0.0  # of the best model that it got, if bills follow value
    unanswered: int = 0  # what a better one would cost, which was sent and never answered
    credited: int = 0  # the part of `paid` that is the operator's credits

    @classmethod
    def opened(cls, *, run: str, silo: str, opening: Opening) -> "Account":
        terms = [opening.mechanism, opening.terms, opening.observe]
        enrolment = opening.enrolments.get(silo) or Enrolment()
        account = cls(digest(message("account", run, silo, terms)), enrolment)
        account.size, account.key = enrolment.size, enrolment.key
        if enrolment.suspended_because:
            account.status, account.reason = Status.SUSPENDED, enrolment.suspended_because
        return account

    @property
    def held(self) -> int:
        return sum(self.holds.values()) + self.unanswered

    @property
    def credit(self) -> Credit | None:
        return self.line.credit if self.line else None

    @property
    def standing_credit(self) -> float:
        """Its credit as it counts: a suspended silo has none."""
        return self.credit.value if self.credit and self.status is not Status.SUSPENDED else 0.0

    @property
    def contribution(self) -> float:
        return self.line.contribution if self.line else 0.0

    def enter(
        self, record: SiloRecord, text: str, *, entry: int, entry_hash: str, round: int
    ) -> None:
        """Take in a record whose stored form is `text`."""
        self.digest = digest(f"{self.digest} {entry} {entry_hash} {round} {text}".encode())
        self.entry = entry
        if isinstance(record, Adjustment):
            self.paid += record.amount
            self.credited += record.amount
            if record.kind == "reinstatement":
                self.status = Status.ACTIVE
                self.reason = f"reinstated by the operator: {record.reason}"
            return
        self.progress, self.unanswered = record.progress, record.held
        if isinstance(record, Bill):
            self.bill = record
            self.paid += record.amount
            return
        self.line, self.round = record, round
        # A suspension keeps its reason through rounds that give none.
        if record.reason or not (record.status is self.status is Status.SUSPENDED):
            self.status, self.reason = record.status, record.reason
        self.size = record.size or self.size
        if self.key is None and record.answer and record.answer.signature:
            self.key = record.answer.key
        for posting in record.postings:
            if posting.held:
                self.holds[posting.kind, posting.round] = posting.amount
            else:
                self.holds.pop((posting.kind, posting.round), None)
                self.paid += posting.amount


class Accounts:
    """The state of a run after the entries taken in so far."""

    opening: Opening

    def __init__(self, run: str) -> None:
        self.run = run
        self.entries = 0
        self.silos: dict[str, Account] = {}
        self.rounds = 0
        self.cost = 0
        self.revenue = 0  # net of credits
        self.metrics: dict[str, float] = {}  # the latest that were measured
        self.measured_in_round: int | None = None
        self.adjustments: list[Adjustment] = []
        self.closing: Closing | None = None
        self.settlement: Settlement | None = None  # while nothing since has outdated it
        self.progress: list[float] = [0.0]  # of the model after each round, under a tariff
        self.checkpoint_hashes: dict[str, str] = {}

    def enter(self, row: Row) -> None:
        entry = row.entry
        if row.number == 0 and not isinstance(entry, Opening):
            raise BrokenBooks("Entry 0 does not state the terms.")
        match entry:
            case Opening():
                self.opening = entry
                if entry.tariff and not entry.observe:
                    self.cost = entry.tariff.operator_cost
                self.checkpoint_hashes["start"] = entry.start_hash
                for name, enrolment in entry.enrolments.items():
                    account = self.account(name)
                    account.enrolment, account.key = enrolment, enrolment.key or account.key
            case Round() if entry.round != self.rounds + 1:
                raise BrokenBooks(
                    f"Entry {row.number} (round {entry.round}): it follows round {self.rounds}."
                )
            case Round():
                self.rounds, self.closing, self.settlement = entry.round, None, None
                if entry.progress is not None:
                    self.progress.append(entry.progress)
                self.cost += entry.cost
                self.revenue += entry.revenue
                self.checkpoint_hashes |= {"model": entry.model_hash, "state": row.state_hash}
                if entry.best_hash:
                    self.checkpoint_hashes["best"] = entry.best_hash
                if entry.metrics:
                    self.metrics, self.measured_in_round = entry.metrics, entry.round
            case Adjustment():
                self.adjustments.append(entry)
                self.revenue += entry.amount
                if entry.kind == "reinstatement":
                    self.settlement = None
            case Closing():
                self.closing, self.settlement = entry, None
            case Settlement():
                self.settlement = entry
                self.revenue += sum(bill.amount for bill in entry.lines)
        for record, text in silo_records(row):
            self.account(record.silo).enter(
                record, text, entry=row.number, entry_hash=row.hash, round=self.rounds
            )
        self.entries = row.number + 1

    def account(self, silo: str) -> Account:
        """Return the silo's account, opening one at its first mention."""
        if silo not in self.silos:
            self.silos[silo] = Account.opened(run=self.run, silo=silo, opening=self.opening)
        return self.silos[silo]

    def shares(self) -> dict[str, float]:
        """Return each silo's part of all credit; nothing under a price per round."""
        credits = {name: account.standing_credit for name, account in self.silos.items()}
        total = math.fsum(credits.values()) or 1.0
        return {name: credit / total for name, credit in credits.items() if self.opening.tariff}

    def known(self, silo: str) -> Account:
        """Return the account of a silo that a user named, or say that there is none."""
        if silo not in self.silos:
            nearest = ", ".join(map(repr, get_close_matches(silo, self.silos, n=5, cutoff=0)))
            raise FmflError(f"The ledger has no silo {silo!r}. The nearest names are: {nearest}.")
        return self.silos[silo]

    def check_checkpoint(self, stored: Mapping[str, bytes]) -> None:
        """Raise unless this is the checkpoint that the chain signs for, and nothing more."""
        hashes = {name: digest(data) for name, data in stored.items()}
        for name, _ in sorted(hashes.items() ^ self.checkpoint_hashes.items()):
            raise BrokenBooks(f"The checkpoint's {name} was edited, removed or added.")


def silo_records(row: Row) -> list[tuple[SiloRecord, str]]:
    """Return the records in `row` that each concern one silo, with their stored text."""
    if isinstance(row.entry, Round | Settlement):
        return list(zip(row.entry.lines, row.line_texts, strict=True))
    return [(row.entry, row.body)] if isinstance(row.entry, Adjustment) else []
