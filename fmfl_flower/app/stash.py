"""The state that a run keeps beside its ledger, for resuming."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.files import flush_to_disk

State = dict[str, dict[str, NDArray]]
"""Named arrays in named groups, such as the server's momentum or a simulated silo's memory."""


class Stash:
    """State that is not the mechanism's.

    A round's file is on disk before the ledger takes that round, and the file before it stays
    until then. So wherever a kill falls, the ledger's last round has its file.
    """

    def __init__(self, run: Path) -> None:
        self._folder = run / "state"

    def save(self, round_number: int, state: Mapping[str, Mapping[str, NDArray]]) -> None:
        arrays = {
            f"{group}/{name}": np.require(array, requirements="C")
            for group, members in state.items()
            for name, array in members.items()
        }
        self._folder.mkdir(exist_ok=True)
        with self._file(round_number).open("wb") as file:
            file.write(safetensors.numpy.save(arrays))
            flush_to_disk(file)

    def load(self, round_number: int) -> State:
        file, state = self._file(round_number), State()
        try:
            arrays = safetensors.numpy.load_file(file)
        except (OSError, safetensors.SafetensorError) as error:
            raise FmflError(f"cannot resume without {file}: {error}") from None
        for key, array in arrays.items():
            group, _, name = key.partition("/")
            state.setdefault(group, {})[name] = array
        return state

    def keep_only(self, round_number: int) -> None:
        for file in self._folder.glob("round-*.v1.safetensors"):
            if file != self._file(round_number):
                file.unlink()

    def _file(self, round_number: int) -> Path:
        return self._folder / f"round-{round_number}.v1.safetensors"
