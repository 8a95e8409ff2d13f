"""What a member gained: the shared model's score against that of a model trained on its own."""

import math
from collections import Counter
from typing import NamedTuple

from fmfl_flower.ledger.outcome import Outcome

Z_95 = 1.96  # a margin of this many standard errors holds chance 19 times in 20
DIGITS = 6  # so that summary.json verifies on any machine


class Gain(NamedTuple):
    measure: str
    alone: float
    shared: float
    margin: float | None  # what the draw of the test rows could explain; None if not known

    @property
    def amount(self) -> float:
        """Positive where the shared model is the better one, also for a loss."""
        lead = self.alone - self.shared if self.measure == "loss" else self.shared - self.alone
        return round(lead, DIGITS)

    @property
    def within_noise(self) -> bool:
        return self.margin is not None and abs(self.amount) <= self.margin


def gains(outcome: Outcome | None) -> dict[str, Gain]:
    """Return, in the headline measure, the gain of each silo that has a score alone."""
    if outcome is None or outcome.headline not in outcome.metrics:
        return {}
    measure, rows = outcome.headline, _effective_rows(outcome)
    shared, found = outcome.metrics[measure], {}
    for silo, scores in outcome.alone.items():
        if measure in scores:
            margin = None if measure == "loss" else _margin(scores[measure], shared, rows=rows)
            found[silo] = Gain(measure, scores[measure], shared, margin)
    return found


def _margin(first: float, second: float, *, rows: float) -> float:
    """Return half the width of Agresti and Caffo's interval for a difference of two proportions.

    It takes the two scores as independent. Two models tend to fail on the same rows, so it errs
    towards calling a gain noise.
    """
    adjusted = [(score * rows + 1) / (rows + 2) for score in (first, second)]
    variance = sum(max(0.0, p * (1 - p)) for p in adjusted) / (rows + 2)
    return round(Z_95 * math.sqrt(variance), DIGITS)


def _effective_rows(outcome: Outcome) -> float:
    """A mean over K classes is as noisy as a proportion of K² / Σ(1/rows of the class) rows."""
    by_class = Counter[str]()
    for cell in outcome.confusion:
        by_class[cell.label] += cell.rows
    sizes = [size for size in by_class.values() if size > 0]
    if outcome.headline != "f1_macro" or not sizes:
        return max(outcome.test_rows, 0)
    return len(sizes) ** 2 / sum(1 / size for size in sizes)
