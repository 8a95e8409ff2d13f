"""The ledger as a run uses it."""

import hmac
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from filelock import FileLock, Timeout

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger import summary
from fmfl_flower.ledger.accounts import Account
from fmfl_flower.ledger.chain import digest
from fmfl_flower.ledger.differences import incompatibilities
from fmfl_flower.ledger.keys import message, operator_key, operator_key_path
from fmfl_flower.ledger.receipts import Receipt, issue_receipt
from fmfl_flower.ledger.records import Adjustment, Closing, Opening, Round
from fmfl_flower.ledger.store import Store, holds_run
from fmfl_flower.ledger.summary import SUMMARY_FILE, Summary, summary_of, write_summary
from fmfl_flower.ledger.writer import Writer


class Checkpoint(NamedTuple):
    """All that a run needs to go on after `round`."""

    round: int
    state: bytes
    model: bytes
    start: bytes
    best: bytes | None = None  # the last model that was set aside as the best


class Ledger:
    """One run's books, in a folder that no other run can use until `close`.

    With no folder nothing is written, and a key made for the occasion signs the receipts.
    `secret` is the same whenever a run resumes, and only the key's holder can work it out.
    """

    def __init__(self, folder: str | Path | None, *, resume: bool = False) -> None:
        self.folder = None if folder is None else Path(folder)
        self._store: Store | None = None
        with ExitStack() as held:
            if self.folder is None:
                self._key = Ed25519PrivateKey.generate()
            else:
                held.callback(_claim(self.folder).release)
                if not holds_run(self.folder):
                    _require_fresh_start(self.folder, resume=resume)
                self._store = Store(self.folder, create=True)
                held.callback(self._store.close)
                if not resume and not self._store.is_blank():
                    raise FmflError(
                        f"{self.folder} already holds a run. Resume it, or choose another folder."
                    )
                self._key = operator_key()
            self._writer = Writer(self._store, self._key)
            self._writer.catch_up()
            self._checked_checkpoint()
            self._held = held.pop_all()
        self.run_id = self._writer.head.run
        self.public_key = self._writer.head.operator_key
        self.secret = hmac.digest(
            self._key.private_bytes_raw(), message("secret", self.run_id), "sha256"
        )

    @property
    def opening(self) -> Opening | None:
        """The terms and settings on record, or None before the run has begun."""
        accounts = self._writer.accounts
        return accounts.opening if accounts.entries else None

    @property
    def closing(self) -> Closing | None:
        """How the run ended, if no round has been held since."""
        return self._writer.accounts.closing

    def begin(self, opening: Opening, start: bytes) -> None:
        """Put the terms on record, or on resuming check that they are the ones on record."""
        accounts = self._writer.accounts
        if opening.start_hash != digest(start):
            raise ValueError("start_hash is not the SHA-256 of the starting model")
        if accounts.entries == 0:
            self._writer.append(opening, start=start)
            return
        recorded = accounts.opening
        differences = incompatibilities(recorded, opening) or [
            f"silo {name!r} joined without the key that it is now enrolled with"
            for name, enrolment in opening.enrolments.items()
            if name in accounts.silos and enrolment.key not in (None, accounts.silos[name].key)
        ]
        if differences:
            raise FmflError(f"Cannot resume the run in {self.folder}: {'; '.join(differences)}.")
        # Settings that the record lacked go on it now, so that they bind any later resume.
        enrolments = recorded.enrolments | opening.enrolments
        amended = recorded.model_copy(
            update={"enrolments": enrolments, "settings": opening.settings}
        )
        if accounts.rounds == 0 and opening.start_hash != recorded.start_hash:
            # No round rests on the old starting model, and the run will use the new one.
            amended = amended.model_copy(update={"start_hash": opening.start_hash})
            self._writer.append(amended, start=start)
        elif amended != recorded:
            self._writer.append(amended)
        elif self.folder:
            write_summary(self.folder, accounts)  # a kill may have left it a round behind

    def commit(self, round: Round, *, state: bytes, model: bytes, best: bytes = b"") -> None:
        """Record a round, with the state and the model that it leaves, wholly or not at all."""
        if round.round != self._writer.accounts.rounds + 1:
            raise ValueError(f"round {round.round} cannot follow {self._writer.accounts.rounds}")
        if self._store and round.model_hash != digest(model):
            raise ValueError("model_hash is not the SHA-256 of the model")
        self._writer.append(round, state=state, model=model, **({"best": best} if best else {}))

    def checkpoint(self) -> Checkpoint | None:
        """Return what the last whole round left, or None if the file holds no round."""
        stored = self._checked_checkpoint()
        return Checkpoint(self._writer.accounts.rounds, **stored) if "model" in stored else None

    def adjustments(self, skip: int = 0) -> list[Adjustment]:
        """Return the operator's entries after the first `skip`, whichever process wrote them."""
        self._writer.catch_up()
        return self._writer.accounts.adjustments[skip:]

    def account(self, silo: str) -> Account | None:
        return self._writer.accounts.silos.get(silo)

    def progress(self, round_number: int) -> float:
        """Return the progress of the model after a round, where bills follow value."""
        return self._writer.accounts.progress[round_number]

    def receipt(self, silo: str) -> Receipt | None:
        """Return the silo's account as committed, signed; None before its first line."""
        account = self.account(silo)
        if account is None or account.line is None:
            return None
        return issue_receipt(self._key, run=self.run_id, silo=silo, account=account)

    def summary(self) -> Summary:
        return summary_of(self._writer.accounts)

    def finish(self, closing: Closing) -> None:
        """Record why the run stopped and settle, unless the books already end with just that."""
        self._writer.catch_up()
        if closing != self._writer.accounts.closing:
            self._writer.append(closing)

    def close(self) -> None:
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checked_checkpoint(self) -> dict[str, bytes]:
        if self._store is None or self._store.is_blank():
            return {}
        stored = self._store.checkpoint()
        self._writer.accounts.check_checkpoint(stored)
        return stored


def _require_fresh_start(folder: Path, *, resume: bool) -> None:
    earlier = folder / summary.FILE_NAME
    SUMMARY_FILE.require_replaceable(earlier)
    if resume and earlier.exists():
        raise FmflError(
            f"Cannot resume the run in {folder}: its ledger is missing or empty, so every silo "
            "would pay again. Put the ledger back, or choose another folder."
        )


def _claim(folder: Path) -> FileLock:
    """Lock the folder. The operating system lets go of the lock if the process dies."""
    if operator_key_path().resolve().is_relative_to(folder.resolve()):
        raise FmflError(
            f"A run's folder gets handed to others, and {folder} would hold the signing key "
            f"{operator_key_path()}. Choose another folder, or set FMFL_HOME."
        )
    lock = FileLock(folder / ".lock", thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout as error:
        raise FmflError(f"Another run is writing to {folder}. Choose another folder.") from error
    except OSError as error:
        raise FmflError(f"Cannot write to the folder {folder}: {error.strerror}.") from error
    return lock
