"""Writing a file so that it is whole, survives a power cut, and replaces nothing of the user's."""

import os
import re
import secrets
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from fmfl_flower.errors import FmflError

HEAD_BYTES = 2**16


class FileKind(NamedTuple):
    """A kind of file that a command writes, known by how every release has begun it."""

    name: str
    beginning: bytes  # a regular expression

    def require_replaceable(self, path: Path) -> None:
        """Raise unless `path` is free, is empty, or holds an earlier file of this kind."""
        if not path.exists():
            return
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(HEAD_BYTES)
            if not head or re.match(self.beginning, head, re.DOTALL):
                return
        raise FmflError(
            f"{path} exists and is not {self.name} as fmfl writes it, so it was left as it is. "
            "Move it away, or write somewhere else."
        )

    def write(self, path: Path, text: str) -> None:
        self.require_replaceable(path)
        replace_file(path, text)


def replace_file(path: Path, text: str) -> None:
    """Write a file that can only be ours. Where a user's could be in the way, use a `FileKind`."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(text.encode())
                flush_to_disk(file)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FmflError(
            f"Cannot write {path}: {error.strerror}. Any earlier copy is kept."
        ) from error


def flush_to_disk(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
    if sys.platform == "darwin":
        import fcntl

        # There, fsync leaves the data in the drive's own cache. Network disks lack this call.
        with suppress(OSError):
            fcntl.fcntl(file.fileno(), fcntl.F_FULLFSYNC)
