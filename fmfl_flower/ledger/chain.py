"""The hash chain: how an entry becomes a signed row, and how a row is checked."""

import json
import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from hashlib import sha256

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import ValidationError

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.keys import message, sign, signature_holds
from fmfl_flower.ledger.records import (
    Adjustment,
    Bill,
    Closing,
    Entry,
    Line,
    Opening,
    Round,
    Settlement,
)

FORMAT = 1
KINDS: dict[str, type[Entry]] = {
    "opening": Opening,
    "round": Round,
    "reinstatement": Adjustment,
    "credit": Adjustment,
    "closing": Closing,
    "settlement": Settlement,
}
LINES: dict[str, type[Line | Bill]] = {"round": Line, "settlement": Bill}


class BrokenBooks(FmflError):
    """The books do not hold. The message names the first place where they fail."""


def digest(data: bytes) -> str:
    return sha256(data).hexdigest()


@dataclass(frozen=True)
class Head:
    """Where the chain ends. Signing it is what makes a missing last entry show."""

    run: str
    operator_key: str
    length: int = 0
    hash: str = ""

    @property
    def signed(self) -> bytes:
        return message("head", FORMAT, self.run, self.operator_key, self.length, self.hash)


@dataclass(frozen=True)
class Row:
    """An entry as stored. Hashes cover this text, never a second serialisation of it."""

    number: int
    written: str
    body: str
    lines: str  # a round's or a settlement's, one JSON object to a line of text
    state_hash: str
    hash: str = ""
    signature: str = ""

    @cached_property
    def line_texts(self) -> list[str]:
        return self.lines.split("\n") if self.lines else []

    @cached_property
    def entry(self) -> Entry:
        try:
            fields = json.loads(self.body)
            if line := LINES.get(fields["kind"]):
                fields["lines"] = [line.model_validate_json(text) for text in self.line_texts]
            return KINDS[fields["kind"]].model_validate(fields)
        except (ValidationError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise BrokenBooks(f"Entry {self.number} is not a valid record: {error}") from error

    def hash_after(self, head: Head) -> str:
        facts = [self.number, self.written, self.body, digest(self.lines.encode()), self.state_hash]
        return digest(message("entry", FORMAT, head.run, head.hash, *facts))


def seal(entry: Entry, *, after: Head, key: Ed25519PrivateKey, state_hash: str = "") -> Row:
    """Return `entry` as the signed row that follows `after`."""
    lines = entry.lines if isinstance(entry, Round | Settlement) else ()
    row = Row(
        number=after.length,
        written=datetime.now(UTC).isoformat(timespec="seconds"),
        body=entry.model_dump_json(exclude={"lines"}),
        lines="\n".join(line.model_dump_json(exclude_defaults=True) for line in lines),
        state_hash=state_hash,
    )
    row_hash = row.hash_after(after)
    row = replace(row, hash=row_hash, signature=sign(key, message("entry hash", row_hash)))
    vars(row)["entry"] = entry  # the writer need not parse what it has just written
    return row


def head_after(head: Head, row: Row) -> Head:
    return replace(head, length=row.number + 1, hash=row.hash)


def check_link(head: Head, row: Row) -> None:
    """Raise unless `row` is the operator's own entry, unchanged, and follows `head`."""
    if row.hash != row.hash_after(head):
        raise BrokenBooks(f"Entry {row.number} was edited or moved: it does not match its hash.")
    if not signature_holds(head.operator_key, row.signature, message("entry hash", row.hash)):
        raise BrokenBooks(f"Entry {row.number} does not bear the operator's signature.")


def require_pinned(signer: str, pinned: str | None) -> None:
    if pinned is None:
        return
    key = pinned.strip().lower()
    if not re.fullmatch("[0-9a-f]{64}", key):
        raise FmflError(f"A public key is 64 hexadecimal digits, and {pinned!r} is not.")
    if key != signer:
        raise BrokenBooks(f"These books were signed by the key {signer}, not by {key}.")
