"""A run's folder, and choosing one."""

import os
import secrets
from datetime import datetime
from pathlib import Path

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger import store

LEDGER = store.FILE_NAME
SETTINGS = "settings.toml"


def choose_folder(out: str | Path | None, *, resume: bool) -> Path:
    """Return the folder for a run, having checked that the run would overwrite nothing."""
    if not out:
        if resume:
            raise FmflError("say which run to resume, with --out FOLDER")
        # The suffix keeps apart runs that are started in the same second.
        out = Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")
    folder = Path(out).expanduser().absolute()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir():
        raise FmflError(f"{nearest} is a file, so it cannot hold a run")
    if not os.access(nearest, os.W_OK):
        raise FmflError(f"you may not write to {nearest}. Choose another folder")
    if store.holds_run(folder):
        if not resume:
            raise FmflError(f"{folder} already holds a run. Add --resume, or choose another folder")
    elif resume:
        lack = "is empty" if (folder / LEDGER).exists() else "is missing"
        raise FmflError(
            f"{folder} holds no run to resume: its {LEDGER} {lack}. Check the folder's name, or "
            "start a new run without --resume"
        )
    # A run that died as it began leaves an empty ledger, which a new one may take over.
    elif any(not path.name.startswith((".", LEDGER)) for path in folder.glob("*")):
        raise FmflError(f"{folder} is not empty and holds no run. Choose another folder")
    return folder
