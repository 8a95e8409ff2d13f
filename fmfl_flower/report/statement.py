"""A silo's statement: what it paid each round and why, and nothing of any other silo."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.accounts import silo_records
from fmfl_flower.ledger.chain import digest
from fmfl_flower.ledger.extract import read_extract
from fmfl_flower.ledger.files import FileKind
from fmfl_flower.ledger.reading import Reading
from fmfl_flower.ledger.records import Adjustment, Event, Line, Offer, Opening
from fmfl_flower.report.wording import counted, exact, inert

STATEMENT_FILE = FileKind("a statement", '\ufeff"silo","currency","round","written",'.encode())
AMOUNTS = ("price", "catch_up", "on_delivery", "credit", "paid", "total_paid", "held")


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
        for row in self.rows:
            cells = (exact(v) if k in AMOUNTS else v for k, v in row._asdict().items())
            table.writerow(map(inert, (self.silo, self.currency, *cells)))
        return "\ufeff" + text.getvalue()

    @property
    def file_name(self) -> str:
        """A name that is safe, and is no other silo's even where the disk ignores case."""
        plain = re.sub(r"[^a-z0-9_-]+", "_", self.silo.lower())[:100]
        mark = "" if plain == self.silo else f".{digest(self.silo.encode())[:12]}"
        return f"statement-{plain}{mark}.csv"


def read_statements(source: str | Path, silo: str | None = None) -> list[Statement]:
    """Return one silo's statement, or every silo's, from a run's folder or from an extract."""
    if Path(source).is_file():
        extract = read_extract(source)
        if silo not in (None, extract.silo):
            raise FmflError(f"{source} is the extract of {extract.silo!r}, not of {silo!r}.")
        statement = Statement(extract.silo, extract.opening)
        for item in extract.items:
            statement.add(item.record, round=item.round, written=item.written)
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
    return list(statements.values())
