"""Appending to the chain. A run and the operator's commands may do so side by side."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from secrets import token_hex

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.accounts import Accounts
from fmfl_flower.ledger.chain import Head, Row, digest, head_after, seal
from fmfl_flower.ledger.keys import operator_key_path, public_hex
from fmfl_flower.ledger.records import Entry
from fmfl_flower.ledger.settling import settlement_due
from fmfl_flower.ledger.store import Store
from fmfl_flower.ledger.summary import write_summary


def require_signer(head: Head, key: Ed25519PrivateKey, folder: Path) -> None:
    if head.operator_key != public_hex(key):
        raise FmflError(
            f"The ledger in {folder} was signed by the key {head.operator_key}, and yours is "
            f"{public_hex(key)}. Put the key that began the run at {operator_key_path()}, or "
            "point FMFL_HOME at its folder."
        )


class Writer:
    """The end of one chain, and its accounts. Without a store, entries are only added up."""

    def __init__(self, store: Store | None, key: Ed25519PrivateKey) -> None:
        self._store, self._key = store, key
        self.head = Head(token_hex(16), public_hex(key))
        if store and not store.is_blank():
            found = store.head()
            require_signer(found, key, store.path.parent)
            self.head = Head(found.run, found.operator_key)
        self.accounts = Accounts(self.head.run)
        self._interrupted = False

    def catch_up(self) -> None:
        """Take in, and check, whatever the file holds that this process has not seen."""
        if self._store is None:
            return
        if self._interrupted:  # Ctrl-C left an entry half added up or unwritten, so start again
            self.head = Head(self.head.run, self.head.operator_key)
            self.accounts = Accounts(self.head.run)
        self._interrupted = True
        if not self._store.is_blank():
            for row in self._store.rows(after=self.head, until=self._store.head()):
                self._enter(row)
        self._interrupted = False

    def append(self, entry: Entry, **checkpoint: bytes) -> None:
        """Write `entry` and the parts of the checkpoint that it changes, as one transaction.

        A settlement that it calls for is part of that, so closed books are always settled.
        """
        store = self._store
        with store.transaction(write=True) if store else nullcontext():
            self.catch_up()
            self._interrupted = True
            self._write(entry, checkpoint)
            if settlement := settlement_due(self.accounts):
                self._write(settlement, {})
        self._interrupted = False
        if store:
            write_summary(store.path.parent, self.accounts)

    def _write(self, entry: Entry, checkpoint: Mapping[str, bytes]) -> None:
        row = seal(entry, after=self.head, key=self._key, state_hash=self._hash(checkpoint))
        if self._store:
            self._store.write(row, head_after(self.head, row), self._key, checkpoint)
        self._enter(row)

    def _hash(self, checkpoint: Mapping[str, bytes]) -> str:
        return digest(checkpoint["state"]) if self._store and "state" in checkpoint else ""

    def _enter(self, row: Row) -> None:
        self.accounts.enter(row)
        self.head = head_after(self.head, row)
