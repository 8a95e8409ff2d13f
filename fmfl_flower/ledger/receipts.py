"""What each side signs for the other: the silo its acceptances, the operator its receipts."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import ValidationError

from fmfl_flower.frozen import Frozen
from fmfl_flower.ledger.accounts import Account
from fmfl_flower.ledger.chain import FORMAT
from fmfl_flower.ledger.files import flush_to_disk
from fmfl_flower.ledger.keys import message, sign, signature_holds
from fmfl_flower.ledger.records import Bill, Line, Offer

Kept = TypeVar("Kept", bound=Frozen)


class Receipt(Frozen):
    """The operator's word on one silo's account, up to and including ledger entry `entry`.

    `digest` covers every earlier line too, so one receipt makes up for any that were missed.
    """

    format: int = FORMAT
    run: str
    silo: str
    entry: int
    round: int  # the round of `line`
    line: Line
    paid: int
    held: int
    digest: str
    bill: Bill | None = None  # of the latest settlement
    signature: str = ""

    @property
    def signed(self) -> bytes:
        facts = self.model_dump(mode="json", exclude={"signature"}, exclude_defaults=True)
        return message("receipt", self.format, facts)


class Acceptance(Frozen):
    """A silo's own note of an offer that it accepted."""

    format: int = FORMAT
    run: str
    silo: str
    offer: Offer


def issue_receipt(key: Ed25519PrivateKey, *, run: str, silo: str, account: Account) -> Receipt:
    assert account.line is not None
    receipt = Receipt(
        run=run,
        silo=silo,
        entry=account.entry,
        round=account.round,
        line=account.line,
        paid=account.paid,
        held=account.held,
        digest=account.digest,
        bill=account.bill,
    )
    return receipt.model_copy(update={"signature": sign(key, receipt.signed)})


def receipt_holds(receipt: Receipt, operator_key_hex: str) -> bool:
    return signature_holds(operator_key_hex, receipt.signature, receipt.signed)


def agreement(*, run: str, silo: str, offer: Offer) -> bytes:
    """Return what a silo signs: the round, amounts and effort, without the offer's explanation."""
    amounts = [offer.price, offer.on_delivery, offer.catch_up, offer.missed]
    unit = ["by progress", offer.decimals] if offer.by_progress else []
    return message("acceptance", run, silo, offer.round, *amounts, offer.effort, *unit)


def sign_acceptance(key: Ed25519PrivateKey, *, run: str, silo: str, offer: Offer) -> str:
    return sign(key, agreement(run=run, silo=silo, offer=offer))


def acceptance_holds(key_hex: str, signature: str, *, run: str, silo: str, offer: Offer) -> bool:
    return signature_holds(key_hex, signature, agreement(run=run, silo=silo, offer=offer))


class ReceiptBox:
    """A silo's evidence: two files of JSON Lines in its own folder, only ever added to."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)

    def keep_receipt(self, receipt: Receipt) -> None:
        self._append("receipts.jsonl", receipt)

    def keep_acceptance(self, *, run: str, silo: str, offer: Offer) -> None:
        """Call this before the acceptance leaves, or its charge could look invented."""
        self._append("acceptances.jsonl", Acceptance(run=run, silo=silo, offer=offer))

    def receipts(self) -> Iterator[Receipt]:
        return self._read("receipts.jsonl", Receipt)

    def acceptances(self) -> Iterator[Acceptance]:
        return self._read("acceptances.jsonl", Acceptance)

    def _append(self, name: str, record: Frozen) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / name).open("ab") as file:
            # The newline comes first, so that a write cut short cannot spoil the next record.
            file.write(b"\n" + record.model_dump_json().encode())
            flush_to_disk(file)

    def _read(self, name: str, kind: type[Kept]) -> Iterator[Kept]:
        with suppress(FileNotFoundError), (self.folder / name).open("rb") as file:
            for text in file:
                with suppress(ValidationError):  # a write cut short, which nothing relied on
                    yield kind.model_validate_json(text)
