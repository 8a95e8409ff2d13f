"""A run's folder: choosing one, and the state kept beside the ledger for resuming."""

import os
import secrets
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

import numpy as np
import safetensors.numpy

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger import store
from fmfl_flower.ledger.files import flush_to_disk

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


class Stash:
    """State that is not the mechanism's: control variates, and what simulated silos remember.

    A round's file is on disk before the ledger takes that round, and the file before it stays
    until then. So wherever a kill falls, the ledger's last round has its file.
    """

    def __init__(self, run: Path) -> None:
        self._folder = run / "state"

    def save(self, round_number: int, parts: Mapping[str, bytes]) -> None:
        arrays = {name: np.frombuffer(part, dtype=np.uint8) for name, part in parts.items()}
        self._folder.mkdir(exist_ok=True)
        with self._file(round_number).open("wb") as file:
            file.write(safetensors.numpy.save(arrays))
            flush_to_disk(file)

    def load(self, round_number: int) -> dict[str, bytes]:
        file = self._file(round_number)
        try:
            return {
                name: part.tobytes() for name, part in safetensors.numpy.load_file(file).items()
            }
        except (OSError, safetensors.SafetensorError) as error:
            raise FmflError(f"cannot resume without {file}: {error}") from None

    def keep_only(self, round_number: int) -> None:
        for file in self._folder.glob("round-*.v1.safetensors"):
            if file != self._file(round_number):
                file.unlink()

    def _file(self, round_number: int) -> Path:
        return self._folder / f"round-{round_number}.v1.safetensors"
