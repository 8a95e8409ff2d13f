"""A silo's examples, decoded or tokenised once."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fmfl_flower.training.rows import Indices

BYTES_IN_MEMORY = 16 << 20


@dataclass(frozen=True, eq=False)
class Shard:
    values: NDArray[Any]
    """One image a row, or the tokens of all texts end to end."""
    lengths: Indices
    """The number of tokens that the model sees in each example."""
    labels: Indices | None
    starts: Indices | None = None
    """Where each text begins in `values`."""
    truncated: int = 0
    """How many texts were cut short."""

    def __len__(self) -> int:
        return len(self.lengths)

    def tokens(self, row: int) -> NDArray[Any]:
        assert self.starts is not None
        return self.values[self.starts[row] :][: self.lengths[row]]


def joined(blocks: Iterable[NDArray[Any]], dtype: DTypeLike) -> NDArray[Any]:
    """Lay blocks end to end. A large result stays on disk, in a file without a name."""
    with tempfile.SpooledTemporaryFile(max_size=BYTES_IN_MEMORY) as file:
        for block in blocks:
            file.write(block.astype(dtype, copy=False).tobytes())
        if file.tell() > BYTES_IN_MEMORY:
            return np.memmap(file, dtype, mode="r")
        file.seek(0)
        return np.frombuffer(file.read(), dtype)
