"""A silo's statement: what it gained, what it paid and why, and nothing of any other silo."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.accounts import Account, silo_records
from fmfl_flower.ledger.extract import read_extract
from fmfl_flower.ledger.files import FileKind
from fmfl_flower.ledger.reading import Reading
from fmfl_flower.ledger.records import (
    Adjustment,
    Bill,
    Closing,
    Enrolment,
    Event,
    Line,
    Offer,
    Opening,
    SiloRecord,
)
from fmfl_flower.ledger.summary import entitled, natural_order
from fmfl_flower.report.benefit import own_gain
from fmfl_flower.report.billing import NOT_SETTLED, bill_parts, own_bill
from fmfl_flower.report.share import ShareExplanation
from fmfl_flower.report.wording import counted, exact, file_stem, inert, money, percent

STATEMENT_FILE = FileKind("a statement", '\ufeff"silo","currency","round","written",'.encode())
COLUMNS = {  # by the kind of amount
    "price": "price",
    "progress": "price",
    "catch-up": "catch_up",
    "on delivery": "on_delivery",
    "credit": "credit",
    "discount": "discount",
    "refund": "refund",
}
ONLY_OBSERVED = "Nothing. This run only observed, so nobody was charged."
AMOUNTS = {*COLUMNS.values(), "paid", "total_paid", "held"}


class StatementRow(NamedTuple):
    """Amounts are minor units that fell due in the round. `held` is all that is held after it."""

    round: int
    written: str
    event: str
    status: str = ""
    contribution: float | None = None
    price: int = 0
    catch_up: int = 0
    on_delivery: int = 0
    credit: int = 0
    paid: int = 0
    total_paid: int = 0
    held: int = 0
    why: str = ""
    discount: int = 0
    refund: int = 0


class Statement:
    def __init__(self, silo: str, opening: Opening) -> None:
        self.silo, self.opening = silo, opening
        self.currency, self.decimals = opening.currency, opening.decimals
        self.rows: list[StatementRow] = []
        self.answers: dict[str, str] = {}  # to a member's questions about the whole run
        self._account = Account("", Enrolment())
        self._totals = Counter[str]()  # by the kind of amount
        self._bill: Bill | None = None  # unless a later round has outdated it

    @property
    def paid(self) -> int:
        return self._totals.total()

    @property
    def held(self) -> int:
        return self._account.held

    def add(self, record: SiloRecord, *, round: int, written: str) -> None:
        last = self._account.line
        # A statement needs the account's standing and money, and not its digest.
        self._account.enter(record, "", entry=0, entry_hash="", round=round)
        row = StatementRow(round, written, "")
        if isinstance(record, Adjustment):
            self._post(
                row._replace(event=record.kind, why=record.reason), {"credit": record.amount}
            )
        elif isinstance(record, Bill):
            self._settle(row, record)
        else:
            due = Counter[str]()
            for posting in record.postings:
                due[posting.kind] += 0 if posting.held else posting.amount
            row = row._replace(
                event=record.event.value,
                status=record.status.value,
                contribution=record.contribution,
                why="; ".join(filter(None, self._reasons(record, last, round))),
            )
            self._post(row, due)
            self._bill = None

    def close(self, closing: Closing | None) -> None:
        account, opening = self._account, self.opening
        if closing and (outcome := closing.outcome):
            gain = own_gain(outcome, self.silo, entitled=self.silo in entitled(closing))
            self.answers["What did you gain?"] = " ".join(gain)
        if closing and self._bill:
            told = own_bill(self._bill, opening, credited=account.credited)
            self.answers["What do you pay?"] = " ".join(told)
            self.answers |= ShareExplanation(self._bill, account, opening).answers()
        elif opening.tariff and account.line:
            self.answers["What do you pay?"] = ONLY_OBSERVED if opening.observe else NOT_SETTLED
        if closing and closing.outcome and closing.outcome.notes:
            self.answers["What else bears on the scores?"] = " ".join(closing.outcome.notes)

    def _post(self, row: StatementRow, due: Mapping[str, int]) -> None:
        self._totals.update(due)
        cells: dict[str, Any] = {COLUMNS[kind]: amount for kind, amount in due.items()}
        cells |= {"paid": sum(due.values()), "total_paid": self.paid, "held": self.held}
        self.rows.append(row._replace(**cells))

    def _settle(self, row: StatementRow, bill: Bill) -> None:
        """Add a row for each part of the bill that differs from what has been posted."""
        share = f"for a share of {percent(bill.share)}"
        told = {
            "progress": ("final model", f"its progress is {bill.progress:.1%}"),
            "discount": ("discount", share),
            "refund": ("refund", f"of the takings beyond the operator's cost, {share}"),
        }
        for kind, total in bill_parts(bill).items():
            event, why = told[kind]
            if kind != "progress" and self._totals[kind]:
                why = f"settled again: {money(-total, self.decimals)} in all, {share}"
            if change := total - self._totals[kind]:
                self._post(row._replace(event=event, why=why), {kind: change})
        self._bill = bill

    def _reasons(self, line: Line, last: Line | None, round: int) -> Iterable[str]:
        if self.opening.tariff:
            yield from self._by_value(line)
        else:
            yield from self._per_round(line, last.offer if last else None, round)
        if line.event.sends_start and all(posting.round < round for posting in line.postings):
            yield "free of charge"
        if any(posting.held for posting in line.postings):
            yield "the charge is held until it is heard from"
        yield line.reason

    def _by_value(self, line: Line) -> Iterable[str]:
        if line.replaced:
            yield "it is back under another name, which takes over its charges"
        elif line.postings:
            yield f"the model's progress rose to {line.progress:.1%}"
        elif line.held and line.sent is not None:
            yield f"{money(line.held, self.decimals)} is held, as an unanswered model is not owed"
        elif line.event is Event.SERVED and not self.opening.observe:
            yield "no new progress to pay for"

    def _per_round(self, line: Line, offer: Offer | None, round: int) -> Iterable[str]:
        for earlier in sorted({p.round for p in line.postings if p.round < round}):
            yield f"what was held since round {earlier} fell due"
        if offer and line.event is Event.SERVED:
            if self.opening.observe:
                yield f"it would have paid {self._exact(offer.price + offer.on_delivery)}"
            yield offer.reason
            if offer.catch_up:
                yield f"catch-up fee for {counted(offer.missed, 'missed round')}"
            if offer.on_delivery and not self.opening.observe:
                yield f"delivered {line.delivered:.0%}"
        if line.missed_fee:
            yield f"{self._exact(line.missed_fee)} is added to its next catch-up fee"

    def _exact(self, minor: int) -> Decimal:
        return exact(minor, self.decimals)

    def csv(self) -> str:
        """Return it for a spreadsheet, which needs the byte-order mark to read it as UTF-8."""
        text = io.StringIO()
        table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(["silo", "currency", *StatementRow._fields])
        for row in (*self.rows, *self._answer_rows()):
            cells = (self._exact(v) if k in AMOUNTS else v for k, v in row._asdict().items())
            table.writerow(map(inert, (self.silo, self.currency, *cells)))
        return "\ufeff" + text.getvalue()

    def _answer_rows(self) -> Iterable[StatementRow]:
        """Return the answers as last rows, which add nothing to any sum."""
        for last in self.rows[-1:]:
            note = StatementRow(
                last.round, last.written, "note", total_paid=self.paid, held=self.held
            )
            for question, answer in self.answers.items():
                yield note._replace(why=f"{question} {answer}")

    @property
    def file_name(self) -> str:
        return f"statement-{file_stem(self.silo)}.csv"


def read_statements(source: str | Path, silo: str | None = None) -> list[Statement]:
    """Return one silo's statement, or every silo's, from a run's folder or from an extract."""
    if Path(source).is_file():
        extract = read_extract(source)
        if silo not in (None, extract.silo):
            raise FmflError(f"{source} is the extract of {extract.silo!r}, not of {silo!r}.")
        statement = Statement(extract.silo, extract.opening)
        for item in extract.items:
            statement.add(item.record, round=item.round, written=item.written)
        statement.close(extract.closing)
        return [statement]

    reading = Reading(source)
    accounts, statements = reading.accounts, dict[str, Statement]()
    for row in reading:
        for name in accounts.silos.keys() - statements.keys():
            if silo in (None, name):
                statements[name] = Statement(name, accounts.opening)
        for record, _ in silo_records(row):
            if record.silo in statements:
                statements[record.silo].add(record, round=accounts.rounds, written=row.written)
    if silo is not None:
        accounts.known(silo)
    for statement in statements.values():
        statement.close(accounts.closing)
    return [statements[name] for name in sorted(statements, key=natural_order)]
