"""Stage 3, for a price per round: what a silo has given of late, on one scale for any model.

    Φ = 4 · (benefit / agreed cost)^γ₁ · quality^γ₂ · continuity^γ₃

Each factor is 1 for an ordinary honest silo. The γ of equation (9) only multiply, so here they
are exponents, and its benefit and quality are the silo's own word, so here they are measured.
"""

import math
from collections.abc import Mapping

import numpy as np

from fmfl_flower.mechanism.evidence import Referee, Vector
from fmfl_flower.mechanism.verified.benefit import marginal_benefits
from fmfl_flower.mechanism.verified.dossier import MEMORY, Dossier
from fmfl_flower.mechanism.verified.live import Reading
from fmfl_flower.mechanism.verified.terms import VerifiedTerms

# With κ = 0.5, this puts an ordinary silo a quarter of the way up the price range.
ORDINARY = 4.0
# Honest updates seldom fall below these shares of the cohort's typical length and originality.
FULL_LENGTH, FULL_ORIGINALITY = 0.6, 0.5
LARGEST_SCORE = 4.0


def standard_benefits(referee: Referee | None, vectors: Mapping[str, Vector]) -> dict[str, float]:
    """Return each update's validated benefit, in robust standard deviations of the cohort's."""
    if referee is None or len(vectors) < 2:
        return {}
    benefits = marginal_benefits(referee, list(vectors.values()))
    benefits -= np.median(benefits)
    # The mean absolute deviation: unlike the median one, it is zero only if all are equal.
    spread = 1.25 * float(np.abs(benefits).mean())
    return dict(zip(vectors, (benefits / (spread or 1.0)).tolist(), strict=True))


def novelty(reading: Reading) -> float:
    """Return how far an update is new work, and no repeat or echo of the model's own steps."""
    stale = reading.empty or reading.copied
    return 0.0 if stale else min(1.0, reading.originality / FULL_ORIGINALITY)


def note_work(dossier: Dossier, reading: Reading | None) -> None:
    """Add a round in which the silo had the model. No reading means no usable update."""
    if reading is None or reading.empty or reading.copied:
        dossier.quality.add(0.0)
        return
    dossier.quality.add(min(1.0, reading.length / FULL_LENGTH) ** 2 * novelty(reading))
    score = min(max(reading.benefit, -LARGEST_SCORE), LARGEST_SCORE)
    dossier.benefit += MEMORY * (score - dossier.benefit)


def contribution(dossier: Dossier, *, relative_cost: float, terms: VerifiedTerms) -> float:
    if not terms.contribution:
        return ORDINARY
    benefit = (1 + math.tanh(dossier.benefit) / 2) / relative_cost
    quality = dossier.capability * (dossier.quality.mean if dossier.quality.count else 1.0)
    continuity = 1 / (1 + terms.decay * dossier.missed)
    return (
        ORDINARY
        * benefit**terms.gamma_benefit
        * max(0.0, quality) ** terms.gamma_quality
        * continuity**terms.gamma_continuity
    )
