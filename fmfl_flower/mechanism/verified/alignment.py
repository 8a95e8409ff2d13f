"""Whether an update from the starting checkpoint teaches the true labels."""

import math
from dataclasses import dataclass

import numpy as np

from fmfl_flower.mechanism.evidence import Referee, Vector

# An update that only raises some classes for every input says nothing about which inputs they are.
LEAST_DETAIL = 0.05
PROBE = 0.5


@dataclass(frozen=True)
class Alignment:
    score: float  # near 1 if honest, near 0 with wrong labels, negative with flipped signs
    error: float  # its standard error
    gain: float  # how much it teaches, in no particular unit


def alignment(referee: Referee, update: Vector) -> Alignment | None:
    """Measure an update on the validation data. None means that they cannot tell.

    The change in each class's logit is correlated with membership of each class. The score is the
    correlation with its own class as a share of the strongest one, averaged over the logits by
    how much each moved. Centring removes the shift that label skew causes, and the ratio removes
    the number of classes held, so a silo with rare data scores like any other.
    """
    if referee.labels is None:
        return _by_loss(referee, update)
    change = referee.logits(update) - referee.logits()
    if not np.isfinite(change).all():
        return Alignment(score=-1.0, error=0.0, gain=0.0)
    change -= change.mean(axis=1, keepdims=True)
    shift = change.mean(axis=0)
    change -= shift
    energy = float(np.sum(change**2))
    if not energy:
        return Alignment(score=0.0, error=0.0, gain=0.0)
    examples, classes = change.shape
    if examples * float(shift @ shift) > energy:
        along_shift = float(np.sum((change @ shift) ** 2) / (shift @ shift))
        if 1 - along_shift / energy < LEAST_DETAIL:
            return None

    members = np.zeros((examples, classes))
    members[np.arange(examples), referee.labels] = 1
    present = members.any(axis=0)
    members -= members.mean(axis=0)
    covariance = members.T @ change
    match = covariance / np.maximum(np.linalg.norm(members, axis=0), 1e-12)[:, None]
    moved = np.linalg.norm(change, axis=0) * present
    strongest = float(moved @ np.abs(match).max(axis=0))
    # The classes that it mostly holds may be missing from the validation data.
    if not strongest or float(moved @ moved) < energy / 2:
        return None
    return Alignment(
        score=float(moved @ np.diag(match)) / strongest,
        error=float(np.linalg.norm(moved**2)) / math.sqrt(examples) / strongest,
        gain=float(np.trace(covariance)) / examples,
    )


def _by_loss(referee: Referee, update: Vector) -> Alignment:
    """With only a loss, the score is its slope along the update. The cohort gives the error."""
    slope = referee.loss(-PROBE * update) - referee.loss(PROBE * update)
    slope = slope if math.isfinite(slope) else 0.0
    return Alignment(score=slope, error=math.nan, gain=slope)
