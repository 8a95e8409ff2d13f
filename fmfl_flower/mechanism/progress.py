"""How far a model has come: the unit in which the list price is charged, from 0 to 1."""

import math

import numpy as np
from numpy.typing import NDArray

from fmfl_flower.mechanism.evidence import Referee, Vector

DIGITS = 6
# The search for the best temperature spans this many doublings either way, and halves that span
# this often, which finds the temperature to within 1%.
DOUBLINGS, BISECTIONS = 6, 10


def starting_loss(start: Referee) -> float:
    """Return the loss from which progress counts.

    Learning only how common each class is earns nothing, so it is at most the labels' entropy.
    """
    loss = calibrated_loss(start)
    if start.labels is None:
        return loss
    shares = np.unique(start.labels, return_counts=True)[1] / len(start.labels)
    return min(loss, float(-shares @ np.log(shares)))


def progress(loss: float, *, starting: float) -> float:
    """Return the share of the starting loss that a model has removed. A worse one has none."""
    if not (math.isfinite(loss) and math.isfinite(starting) and starting):
        return 0.0
    return round(min(1.0, max(0.0, (starting - loss) / abs(starting))), DIGITS)


def assumed_progress(steps: int) -> float:
    """Stand in for progress without validation data: as in training, early rounds bring most."""
    return round(steps / (steps + 1), DIGITS)


def calibrated_loss(referee: Referee) -> float:
    """Return the validation loss, for a classifier at the temperature that suits it best.

    A model that only grows surer of the same answers is then worth no more, so that a bill does
    not depend on how long the run went on.
    """
    if referee.labels is None:
        return referee.loss()
    logits = referee.logits()
    if not np.isfinite(logits).all():
        return math.inf
    logits = logits - logits.max(axis=1, keepdims=True)
    logits = (logits / (-logits.mean() or 1.0)).astype(np.float32)
    return _least_loss(logits, referee.labels)


def _least_loss(logits: Vector, labels: NDArray[np.integer]) -> float:
    """The loss is convex in the factor on the logits, so bisect on the sign of its slope."""
    true = float(logits[np.arange(len(logits)), labels].mean())
    low, high = -float(DOUBLINGS), float(DOUBLINGS)
    least = math.log(logits.shape[1])
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        odds = np.exp(2**middle * logits)
        totals = odds.sum(axis=1)
        least = min(least, float(np.log(totals).mean()) - 2**middle * true)
        if float(np.mean(np.einsum("rc,rc->r", odds, logits) / totals)) < true:
            low = middle
        else:
            high = middle
    return least
