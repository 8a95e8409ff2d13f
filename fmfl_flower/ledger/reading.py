"""Reading a ledger, which a run may still be writing. Every read checks the chain."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from fmfl_flower.ledger.accounts import Accounts
from fmfl_flower.ledger.chain import Row
from fmfl_flower.ledger.records import Entry
from fmfl_flower.ledger.store import Store


class Reading:
    """The rows that a ledger held when this was made. `accounts` keeps up with the iteration."""

    def __init__(self, folder: str | Path, *, check_checkpoint: bool = False) -> None:
        self._folder = folder
        with closing(Store(folder)) as store, store.transaction():
            self.head = store.head()
            self._checkpoint = store.checkpoint() if check_checkpoint else None
        self.accounts = Accounts(self.head.run)

    def __iter__(self) -> Iterator[Row]:
        with closing(Store(self._folder)) as store:
            for row in store.rows(until=self.head):
                self.accounts.enter(row)
                yield row
        if self._checkpoint is not None:
            self.accounts.check_checkpoint(self._checkpoint)


def read_entries(folder: str | Path) -> Iterator[Entry]:
    return (row.entry for row in Reading(folder))


def read_accounts(folder: str | Path) -> Accounts:
    reading = Reading(folder)
    for _ in reading:
        pass
    return reading.accounts
