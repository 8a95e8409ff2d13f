"""A reputation store, kept in step with its chain if it has one."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from fmfl_flower.errors import FmflError
from fmfl_flower.reputation.records import History, TaskRecord
from fmfl_flower.reputation.settings import ReputationSettings

if TYPE_CHECKING:
    from fmfl_flower.reputation.chain import Chain

log = logging.getLogger(__name__)


class ReputationStore:
    """With a chain, a record counts only if the account signed it, and the chain restores any
    that the file has lost. While the chain is down, signed records wait in the file.
    """

    def __init__(self, path: Path, chain: "Chain | None" = None) -> None:
        self.path = path
        self._chain = chain

    @classmethod
    def of(cls, settings: ReputationSettings) -> "ReputationStore":
        assert settings.store is not None
        path = settings.store.expanduser()
        if not (settings.rpc and settings.key_file):
            return cls(path)
        try:
            from fmfl_flower.reputation.chain import Chain
        except ImportError:
            raise FmflError("reputation.rpc needs: pip install 'fmfl-flower[chain]'") from None
        return cls(path, Chain.at(settings.rpc, settings.key_file.expanduser()))

    def checked(self) -> History:
        """Return the records that can be trusted, after publishing any that were waiting."""
        with self._locked() as history:
            return self._reconciled(history)

    def add(self, record: TaskRecord) -> None:
        record = self._chain.signed(record) if self._chain else record
        with self._locked() as history:
            if record not in history.records:
                history = history.model_copy(update={"records": (*history.records, record)})
                history.write(self.path)
            self._reconciled(history)

    @contextmanager
    def _locked(self) -> Iterator[History]:
        with FileLock(f"{self.path}.lock"):
            yield History.read(self.path)

    def _reconciled(self, history: History) -> History:
        if self._chain is None:
            return history
        from fmfl_flower.reputation.chain import ChainUnavailable

        records = [record for record in history.records if self._chain.vouches_for(record)]
        if forged := [record for record in history.records if record not in records]:
            log.warning("%s: set aside %d altered or unsigned records.", self.path, len(forged))
        try:
            published = [one for one in self._chain.records() if self._chain.vouches_for(one)]
            if lost := sum(record not in records for record in published):
                log.warning("%s: restored %d records from the chain.", self.path, lost)
            waiting = [record for record in records if record not in published]
            records = published + waiting
            for record in waiting:
                self._chain.publish(record)
        except ChainUnavailable as error:
            log.warning(
                "The chain is unavailable (%s). The signed records in %s are used meanwhile, and "
                "the next run publishes those that are waiting.",
                error,
                self.path,
            )
        checked = History(records=tuple(records), set_aside=(*history.set_aside, *forged))
        if checked != history:
            checked.write(self.path)
        return checked
