"""Whether an update from the starting checkpoint teaches the true labels."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fmfl_flower.mechanism.evidence import Referee, Vector

# An update that only raises some classes for every input says nothing about which inputs they are.
LEAST_DETAIL = 0.05
SPREAD_OF_ONE_EXAMPLE = 0.5  # a silo's few examples may be unlike their classes
FEWEST_EXAMPLES = 20  # a size is only a claim, and a smaller one would excuse any update
PROBE = 0.5
CLEAR = 0.8  # a score that needs no second reading


@dataclass(frozen=True)
class Alignment:
    score: float  # near 1 if honest, near 0 with wrong labels, negative with flipped signs
    error: float  # its standard error
    gain: float  # how much it teaches, in no particular unit


def alignment(referee: Referee, update: Vector, *, size: float) -> Alignment | None:
    """Measure an update on the validation data. None means that they cannot tell.

    When two layers move together, part of their effect is the same for an update and its opposite.
    That part can drown what an honest silo teaches, and flatter one that flips signs. So an unclear
    reading is taken again without it, and the clearer of the two counts.
    """
    if referee.labels is None:
        return _by_loss(referee, update)
    ahead = referee.logits(update)
    if not np.isfinite(change := ahead - referee.logits()).all():
        return Alignment(score=-1.0, error=0.0, gain=0.0)
    whole = _reading(change, referee.labels, size=size)
    if whole and abs(whole.score) >= CLEAR:
        return whole
    # The opposite may be no model at all: it can take a variance below zero.
    behind = referee.logits(-update)
    odd = None
    if np.isfinite(behind).all():
        odd = _reading((ahead - behind) / 2, referee.labels, size=size)
    if whole and odd:
        return replace(odd, gain=whole.gain) if abs(odd.score) > abs(whole.score) else whole
    return whole or odd


def _reading(change: Vector, labels: NDArray[np.integer], *, size: float) -> Alignment | None:
    """Correlate the change in each class's logit with membership of each class.

    The score is the correlation with its own class as a share of the strongest one, averaged over
    the logits by how much each moved. Centring removes the shift that label skew causes, and the
    ratio removes the number of classes held, so a silo with rare data scores like any other.
    """
    change = change - change.mean(axis=1, keepdims=True)
    shift = change.mean(axis=0)
    change -= shift
    energy = float(np.sum(change**2))
    if not energy:
        return Alignment(score=0.0, error=0.0, gain=0.0)
    views = [change]
    if len(change) * float(shift @ shift) > energy:
        # A skewed silo raises its main class most on large inputs, whatever their class. Where
        # that dominates, what it teaches shows in the rest.
        detail = change - np.outer(change @ shift, shift) / (shift @ shift)
        share = float(np.sum(detail**2)) / energy
        if share < LEAST_DETAIL:
            return None
        if share < 0.5:
            views.append(detail)
    matches = [match for view in views if (match := _match(view, labels))]
    if not matches:
        return None
    score, error = max(matches)
    return Alignment(
        score=score,
        error=math.hypot(error, SPREAD_OF_ONE_EXAMPLE / math.sqrt(max(size, FEWEST_EXAMPLES))),
        gain=float(change[np.arange(len(change)), labels].mean()),
    )


def _match(change: Vector, labels: NDArray[np.integer]) -> tuple[float, float] | None:
    """Return the score and its error from the size of the validation data.

    Only the classes that occur in `labels` are compared, so no array outgrows `change`.
    """
    classes, rows_class, counts = np.unique(labels, return_inverse=True, return_counts=True)
    seen = change[:, classes]
    sums = np.zeros((len(classes), len(classes)))
    np.add.at(sums, rows_class, seen - seen.mean(axis=0))
    match = sums / np.maximum(np.sqrt(counts * (1 - counts / len(labels))), 1e-12)[:, None]
    moved = np.linalg.norm(seen, axis=0)
    strongest = float(moved @ np.abs(match).max(axis=0))
    # The classes that it mostly holds may be missing from the validation data.
    if not strongest or moved @ moved < np.sum(change**2) / 2:
        return None
    error = float(np.linalg.norm(moved**2)) / math.sqrt(len(change))
    return float(moved @ np.diag(match)) / strongest, error / strongest


def _by_loss(referee: Referee, update: Vector) -> Alignment:
    """With only a loss, the score is its slope along the update. The cohort gives the error."""
    slope = referee.loss(-PROBE * update) - referee.loss(PROBE * update)
    slope = slope if math.isfinite(slope) else 0.0
    return Alignment(score=slope, error=math.nan, gain=slope)
