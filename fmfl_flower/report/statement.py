"""A silo's statement: what it gained, what it paid and why, and nothing of any other silo."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.accounts import silo_records
from fmfl_flower.ledger.extract import read_extract
from fmfl_flower.ledger.files import FileKind
from fmfl_flower.ledger.reading import Reading
from fmfl_flower.ledger.records import Adjustment, Closing, Event, Line, Offer, Opening
from fmfl_flower.ledger.summary import entitled
from fmfl_flower.report.benefit import own_gain
from fmfl_flower.report.wording import counted, exact, file_stem, inert

STATEMENT_FILE = FileKind("a statement", '\ufeff"silo","currency","round","written",'.encode())
DUE = ("price", "catch_up", "on_delivery", "credit", "paid")
AMOUNTS = (*DUE, "total_paid", "held")


class StatementRow(NamedTuple):
    """Amounts are minor units that fell due in the round. `held` is all that is held after it."""

    round: int
    written: str
    event: str
    status: str
    contribution: float | None
    price: int
    catch_up: int
    on_delivery: int
    credit: int
    paid: int
    total_paid: int
    held: int
    why: str


class Statement:
    def __init__(self, silo: str, opening: Opening) -> None:
        self.silo = silo
        self.currency = opening.currency
        self.observe = opening.observe
        self.rows: list[StatementRow] = []
        self.paid = self.held = 0
        self.decimals = 2
        self.answers: dict[str, str] = {}  # to a member's questions about the whole run
        self._offer: Offer | None = None

    def add(self, record: Line | Adjustment, *, round: int, written: str) -> None:
        due = {"price": 0, "catch-up": 0, "on delivery": 0, "credit": 0}
        facts: tuple[str, str, float | None]
        if isinstance(record, Adjustment):
            due["credit"] = record.amount
            facts, why = (record.kind, "", None), record.reason
        else:
            for posting in record.postings:
                if posting.held:
                    self.held += posting.amount
                else:
                    due[posting.kind] += posting.amount
                    self.held -= posting.amount if posting.round < round else 0
            facts = (record.event.value, record.status.value, record.contribution)
            why = "; ".join(filter(None, self._reasons(record, round)))
            self._offer = record.offer
        price, catch_up, on_delivery, credit = due.values()
        paid = price + catch_up + on_delivery + credit
        self.paid += paid
        amounts = (price, catch_up, on_delivery, credit, paid, self.paid, self.held)
        self.rows.append(StatementRow._make((round, written, *facts, *amounts, why)))

    def close(self, closing: Closing | None) -> None:
        if closing and (outcome := closing.outcome):
            gain = own_gain(outcome, self.silo, entitled=self.silo in entitled(closing))
            self.answers["What did you gain?"] = " ".join([*gain, *outcome.notes])

    def _reasons(self, line: Line, round: int) -> Iterable[str]:
        offer = self._offer
        for earlier in sorted({p.round for p in line.postings if p.round < round}):
            yield f"what was held since round {earlier} fell due"
        if offer and line.event is Event.SERVED:
            if self.observe:
                yield f"it would have paid {exact(offer.price + offer.on_delivery)}"
            yield offer.reason
            if offer.catch_up:
                yield f"catch-up fee for {counted(offer.missed, 'missed round')}"
            if offer.on_delivery and not self.observe:
                yield f"delivered {line.delivered:.0%}"
        if line.event in (Event.FIRST_CONTACT, Event.AUDITED):
            yield "free of charge"
        if any(posting.held for posting in line.postings):
            yield "the charge is held until it is heard from"
        if line.missed_fee:
            yield f"{exact(line.missed_fee)} is added to its next catch-up fee"
        yield line.reason

    def csv(self) -> str:
        """Return it for a spreadsheet, which needs the byte-order mark to read it as UTF-8."""
        text = io.StringIO()
        table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(["silo", "currency", *StatementRow._fields])
        for row in (*self.rows, *self._answer_rows()):
            cells = (
                exact(v, self.decimals) if k in AMOUNTS else v for k, v in row._asdict().items()
            )
            table.writerow(map(inert, (self.silo, self.currency, *cells)))
        return "\ufeff" + text.getvalue()

    def _answer_rows(self) -> Iterable[StatementRow]:
        """Return the answers as last rows, which add nothing to any sum."""
        nothing: dict[str, Any] = dict.fromkeys(DUE, 0)
        for last in self.rows[-1:]:
            for question, answer in self.answers.items():
                yield last._replace(event="note", why=f"{question} {answer}", **nothing)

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
    return list(statements.values())
