"""What a reputation store holds, and how it is read and written."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from fmfl_flower.errors import FmflError
from fmfl_flower.frozen import Frozen
from fmfl_flower.ledger.files import replace_file
from fmfl_flower.ledger.keys import message


class TaskRecord(Frozen):
    """The silos' scores in one task. A later record of the same task, once resumed, replaces it."""

    task: str
    scores: dict[str, Annotated[float, Field(ge=-1, le=1)]]
    signature: str | None = None  # by the chain's account, if there is one

    @property
    def signed_bytes(self) -> bytes:
        return message("reputation", self.task, self.scores)


class History(Frozen):
    """Records, oldest first. Those that failed their check are `set_aside`, never deleted."""

    version: Literal[1] = 1
    records: tuple[TaskRecord, ...] = ()
    set_aside: tuple[TaskRecord, ...] = ()

    @classmethod
    def read(cls, path: Path) -> "History":
        if not path.exists():
            return cls()
        try:
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
        except (ValidationError, UnicodeDecodeError):
            raise FmflError(
                f"{path} is not a reputation store of version 1. It was left as it is. "
                "With a chain, move it away and its records are read back from there"
            ) from None

    def write(self, path: Path) -> None:
        replace_file(path, self.model_dump_json(indent=2) + "\n")

    @property
    def tasks(self) -> list[dict[str, float]]:
        return list({record.task: record.scores for record in self.records}.values())
