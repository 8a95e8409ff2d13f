"""Writing a file so that readers see the old one or the new one, never a part."""

import os
import secrets
from pathlib import Path

from fmfl_flower.errors import FmflError


def replace_file(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FmflError(
            f"Cannot write {path}: {error.strerror}. Any earlier copy is kept."
        ) from error
