"""The ledger's file: three SQLite tables, read through the chain's checks.

The rollback journal, unlike a write-ahead log, keeps every committed entry in the one file. It
also lets a reader hold up the writer, so readers take one short look at a time.
"""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import astuple
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.chain import BrokenBooks, Head, Row, check_link, head_after
from fmfl_flower.ledger.keys import sign, signature_holds

FILE_NAME = "ledger.sqlite"
# Format 2 adds kinds of entry and fields. Hashes and signatures are those of format 1.
FORMAT = 2
SCHEMA = {
    "entries": "CREATE TABLE entries (number INTEGER PRIMARY KEY, written TEXT NOT NULL,"
    " body TEXT NOT NULL, lines TEXT NOT NULL, state_hash TEXT NOT NULL, hash TEXT NOT NULL,"
    " signature TEXT NOT NULL)",
    "head": "CREATE TABLE head (run TEXT NOT NULL, operator_key TEXT NOT NULL,"
    " length INTEGER NOT NULL, hash TEXT NOT NULL, signature TEXT NOT NULL)",
    "checkpoint": "CREATE TABLE checkpoint (name TEXT NOT NULL, part INTEGER NOT NULL,"
    " data BLOB NOT NULL)",
}
PART_BYTES = 64 * 2**20  # SQLite refuses a single value of a gigabyte
PATIENCE_SECONDS = 120


class Store:
    def __init__(self, folder: str | Path, *, create: bool = False) -> None:
        self.path = Path(folder) / FILE_NAME
        if not create and not self.path.is_file():
            raise FmflError(f"There is no {FILE_NAME} in {folder}. Give a run's folder.")
        with self._explained():
            # Readers too open it for writing if they may, to roll back a commit cut short.
            self._db = sqlite3.connect(
                self.path, timeout=PATIENCE_SECONDS, isolation_level=None, check_same_thread=False
            )
            # A receipt must not outlive its entry, even if the power fails just after a commit.
            self._db.execute("PRAGMA synchronous = EXTRA")
            self._db.execute("PRAGMA fullfsync = ON")  # or macOS leaves it in the drive's cache

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise FmflError(
                f"Cannot use {self.path}: {error}. Every entry written so far is kept. "
                "Check the disk's free space and permissions, then resume or try again."
            ) from error
        except sqlite3.DatabaseError as error:
            raise BrokenBooks(f"{self.path} is damaged or is no ledger: {error}.") from error

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[None]:
        """See one state of the file, and change it wholly or not at all. May be nested."""
        if self._db.in_transaction:
            yield
            return
        with self._explained(), self._db:
            self._db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield

    def is_blank(self) -> bool:
        """Say whether nothing was ever committed, as when a run dies while it opens its books."""
        with self.transaction():
            return not self._db.execute("SELECT 1 FROM sqlite_master").fetchall()

    def write(
        self, row: Row, head: Head, key: Ed25519PrivateKey, checkpoint: Mapping[str, bytes]
    ) -> None:
        """Append `row`, move the head to it, and replace the named parts of the checkpoint."""
        run = self._db.execute
        with self.transaction(write=True):
            run(f"PRAGMA user_version = {FORMAT}")
            if row.number == 0:
                for statement in SCHEMA.values():
                    run(statement)
            run("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)", astuple(row))
            run("DELETE FROM head")
            run("INSERT INTO head VALUES (?, ?, ?, ?, ?)", (*astuple(head), sign(key, head.signed)))
            for name, data in checkpoint.items():
                run("DELETE FROM checkpoint WHERE name = ?", (name,))
                for part, at in enumerate(range(0, len(data) or 1, PART_BYTES)):
                    piece = memoryview(data)[at : at + PART_BYTES]
                    run("INSERT INTO checkpoint VALUES (?, ?, ?)", (name, part, piece))

    def head(self) -> Head:
        """Return the signed end of the chain, having checked that no entry lies outside it."""
        with self.transaction():
            self._check_schema()
            heads = self._select("head", "the head")
            if len(heads) != 1:
                raise BrokenBooks(f"The head table has {len(heads)} rows, where it needs one.")
            *facts, signature = heads[0]
            head = Head(*facts)
            if not signature_holds(head.operator_key, signature, head.signed):
                raise BrokenBooks("The head was edited: it lacks the operator's signature.")
            strays = "SELECT number FROM entries WHERE number < 0 OR number >= ?"
            for (number,) in self._db.execute(strays, (head.length,)).fetchall():
                raise BrokenBooks(
                    f"Entry {number} was added or moved: the head signs for entries 0 to "
                    f"{head.length - 1}."
                )
        return head

    def rows(self, *, until: Head, after: Head | None = None) -> Iterator[Row]:
        """Yield the rows between two heads, each one checked against the one before."""
        reached = after or Head(until.run, until.operator_key)
        for number in range(reached.length, until.length):
            with self.transaction():
                found = self._select(f"entries WHERE number = {number}", f"entry {number}")
            if not found:
                raise BrokenBooks(f"Entry {number} was removed.")
            row = Row(*found[0])
            check_link(reached, row)
            reached = head_after(reached, row)
            yield row
        if reached != until:
            raise BrokenBooks(f"The head does not match entry {reached.length - 1}.")

    def checkpoint(self) -> dict[str, bytes]:
        """Return the stored checkpoint by name. `Accounts.check_checkpoint` vouches for it."""
        pieces: dict[str, list[bytes]] = {}
        with self.transaction():
            rows = self._select("checkpoint ORDER BY name, part", "the checkpoint")
        for name, part, data in rows:
            earlier = pieces.setdefault(name, [])
            if part != len(earlier) or (part and not data):
                raise BrokenBooks(f"Part {part} of the checkpoint's {name} was added or edited.")
            earlier.append(data)
        return {name: b"".join(parts) for name, parts in pieces.items()}

    def _select(self, source: str, what: str) -> list[tuple]:
        """Fetch rows. SQLite lets any column hold anything, so the types are checked here."""
        try:
            with closing(self._db.execute(f"SELECT * FROM {source}")) as cursor:
                columns, rows = cursor.description, cursor.fetchall()
        except sqlite3.OperationalError as error:
            if hasattr(error, "sqlite_errorcode"):
                raise
            raise BrokenBooks(f"Text in {what} was edited: it is not UTF-8.") from error
        types = {"number": int, "length": int, "part": int, "data": bytes}
        for row in rows:
            for (column, *_), value in zip(columns, row, strict=True):
                if not isinstance(value, types.get(column, str)):
                    raise BrokenBooks(f"The {column} of {what} was edited: it has the wrong type.")
        return rows

    def _check_schema(self) -> None:
        if self.is_blank():
            raise FmflError(f"{self.path} has no entries: its run stopped before it began.")
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if not 1 <= version <= FORMAT:
            raise FmflError(
                f"{self.path} has format {version}, and this fmfl-flower reads 1 to {FORMAT}."
            )
        found = self._db.execute("SELECT name, sql FROM sqlite_master").fetchall()
        for name, _ in sorted(set(found) ^ SCHEMA.items(), key=str):
            raise BrokenBooks(f"The table {name} was added, removed or redefined.")


def holds_run(folder: Path) -> bool:
    """Say whether the folder has a ledger to which anything was ever committed."""
    if not (folder / FILE_NAME).is_file():
        return False
    with closing(Store(folder)) as store:
        return not store.is_blank()
