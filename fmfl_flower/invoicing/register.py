"""invoices.json, beside the ledger: every document that was issued, so that none ever changes."""

from collections import Counter
from datetime import date, timedelta
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from fmfl_flower.errors import FmflError
from fmfl_flower.frozen import Frozen
from fmfl_flower.invoicing.bills import DESCRIPTIONS, NO_CHARGE, Books
from fmfl_flower.invoicing.documents import Document, taxed
from fmfl_flower.invoicing.settings import BillingSettings
from fmfl_flower.ledger.files import replace_file

FILE_NAME = "invoices.json"


class _Stored(Frozen):
    format: Literal[1]
    documents: tuple[Document, ...]


class Register:
    """One run's documents, in the order of their numbers. Nothing is kept until `save`."""

    def __init__(self, folder: Path, books: Books, settings: BillingSettings, today: date) -> None:
        self._path = folder / FILE_NAME
        self._books, self._settings, self._today = books, settings, today
        self.documents = self._read()
        self._issued_before = len(self.documents)

    @property
    def new(self) -> list[Document]:
        return self.documents[self._issued_before :]

    def standing(self, silo: str) -> list[Document]:
        """Return a member's documents that are neither cancelled nor a cancellation."""
        own = [document for document in self.documents if document.silo == silo]
        cancelled = {document.cancels for document in own}
        return [d for d in own if d.number not in cancelled and not d.cancels]

    def is_outdated(self, silo: str) -> bool:
        """Whether the settings have changed since the member's first standing document."""
        present = (self._settings.operator, self._settings.customer(silo))
        return any((d.operator, d.customer) != present for d in self.standing(silo)[:1])

    def cancel(self, silo: str) -> None:
        """Reverse each of a member's standing documents, to the last unit of its tax."""
        for document in self.standing(silo):
            items = [i.model_copy(update={"net": -i.net, "tax": -i.tax}) for i in document.items]
            changes = {"items": items, "cancels": document.number, "amends": (), "remarks": ()}
            self._add(**dict(document) | changes)

    def bill(self, silo: str) -> None:
        """Add a document for whatever the books hold beyond the member's standing documents."""
        bill, earlier = self._books.bills[silo], self.standing(silo)
        owed = Counter(bill.amounts)
        for item in (item for document in earlier for item in document.items):
            owed[item.kind] -= item.net
        amounts = {kind: owed[kind] for kind in DESCRIPTIONS if owed[kind]}
        if earlier and not amounts:
            return
        customer = self._settings.customer(silo)
        # A correction bears the rate of the invoice that it corrects.
        percent = earlier[0].tax_percent if earlier else customer.tax_percent
        assert percent is not None
        descriptions = (
            {kind: f"Change in: {words}" for kind, words in bill.descriptions.items()}
            if earlier
            else bill.descriptions
        )
        self._add(
            silo=silo,
            operator=self._settings.operator,
            customer=customer,
            currency=self._books.currency,
            decimals=self._books.decimals,
            tax_percent=percent,
            items=taxed(amounts or {NO_CHARGE: 0}, descriptions, percent),
            source=self._books.source,
            remarks=bill.remarks,
            amends=[document.number for document in earlier],
        )

    def save(self) -> None:
        if self.new:
            stored = _Stored(format=1, documents=tuple(self.documents))
            replace_file(self._path, stored.model_dump_json(indent=1) + "\n")

    def _add(self, **fields: Any) -> None:
        if self.documents and self._today < (last := self.documents[-1]).issued:
            raise FmflError(
                f"{last.number} is dated {last.issued}, so a later number cannot be dated "
                f"{self._today}. Give another --date."
            )
        # A run's documents are one series without gaps, whatever the prefix has become since.
        series = (
            self.documents[0].number.rpartition("-")[0]
            if self.documents
            else f"{self._settings.number_prefix}-{self._books.short_name}"
        )
        fields |= {
            "number": f"{series}-{len(self.documents) + 1:03}",
            "issued": self._today,
            "due": self._today + timedelta(days=fields["customer"].payment_days),
        }
        self.documents.append(Document(**fields))

    def _read(self) -> list[Document]:
        if not self._path.exists():
            return []
        try:
            documents = _Stored.model_validate_json(self._path.read_bytes()).documents
        except ValidationError as error:
            raise FmflError(
                f"{self._path} is not a register of invoices in format 1, so it was left as it is. "
                "If it is damaged, put back a copy. If it is a file of your own, move it away."
            ) from error
        for document in documents:
            if document.source.entry_hash not in self._books.hashes:
                raise FmflError(
                    f"{document.number} was issued from entry {document.source.entry} of a ledger "
                    f"that is not the one in {self._path.parent}. Either the ledger was replaced "
                    f"by an older copy, or {FILE_NAME} belongs to another run."
                )
        return list(documents)
