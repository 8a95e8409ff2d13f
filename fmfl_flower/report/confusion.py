"""A classifier's confusion matrix, arranged so that it can be read with any number of classes."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from fmfl_flower.ledger.outcome import ConfusionCell
from fmfl_flower.ledger.summary import natural_order

MOST_CLASSES_IN_GRID = 12
MOST_MISTAKES = 3  # named for each class


class ClassResult(NamedTuple):
    name: str
    rows: int
    right: int
    mistakes: list[tuple[str, int]]  # the classes that it was most often taken for

    @property
    def recall(self) -> float:
        return self.right / self.rows


class Confusion:
    def __init__(self, cells: Iterable[ConfusionCell]) -> None:
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)  # by true, then by predicted
        for cell in cells:
            if cell.rows > 0:
                self.counts[cell.label][cell.predicted] += cell.rows
        # A class without test rows can still be predicted, and then has a column but no row.
        self.columns = sorted(set(self.counts).union(*self.counts.values()), key=natural_order)
        self.classes = [self._result(name) for name in self.columns if name in self.counts]

    @property
    def fits_grid(self) -> bool:
        return len(self.columns) <= MOST_CLASSES_IN_GRID

    @property
    def weakest_first(self) -> list[ClassResult]:
        return sorted(self.classes, key=lambda result: (result.recall, -result.rows))

    def _result(self, name: str) -> ClassResult:
        counts = self.counts[name]
        mistakes = [(other, rows) for other, rows in counts.most_common() if other != name]
        return ClassResult(name, counts.total(), counts[name], mistakes[:MOST_MISTAKES])
