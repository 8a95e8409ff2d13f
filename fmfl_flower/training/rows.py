"""Examples that are read from their source only when they are needed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from fmfl_flower.training.fingerprints import Fingerprints

Indices = NDArray[np.int64]
Example = tuple[str, Any]
"""Where it stands, in words for a message, and its input: a text, a list of chat messages, or an
image in any form that `pictures.decode` takes."""

ROWS_READ_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Rows:
    read: Callable[[Indices], list[Example]]
    indices: Indices
    labels: Indices | None
    """Each row's place in the task's classes. None if the task has no classes."""

    @classmethod
    def of(
        cls, inputs: Sequence[Any], labels: ArrayLike | None = None, *, places: Sequence[str] = ()
    ) -> Self:
        """Wrap inputs that are already in memory."""
        return cls(
            lambda indices: [
                (places[n] if places else f"example {n + 1}", inputs[n]) for n in indices
            ],
            np.arange(len(inputs)),
            None if labels is None else np.asarray(labels, np.int64),
        )

    def __len__(self) -> int:
        return len(self.indices)

    def select(self, indices: ArrayLike) -> "Rows":
        chosen = np.asarray(indices, np.int64)
        labels = None if self.labels is None else self.labels[chosen]
        return Rows(self.read, self.indices[chosen], labels)

    def blocks(self) -> Iterator[list[Example]]:
        for start in range(0, len(self), ROWS_READ_AT_ONCE):
            yield self.read(self.indices[start : start + ROWS_READ_AT_ONCE])

    @cached_property
    def fingerprints(self) -> "Fingerprints":
        """A hash of each row's input. This reads every row, once."""
        from fmfl_flower.training.fingerprints import take_fingerprints

        return take_fingerprints(self)
