"""Equations (7) to (11) of the Stackelberg paper, faults included.

The source is "Incentive mechanism of foundation model enabled cross-silo federated learning".
The silo's side, (12) and (13), is in `mechanism.participation`. docs/paper.md lists each reading.
"""

import math
from collections.abc import Sequence
from statistics import fmean

# (7) can fall to zero and below, where dividing by it is undefined or turns (8) and (9) over.
SMALLEST_DIVISOR = 0.01


def base_accuracy(accuracies: Sequence[float], *, round_number: int, delta: float) -> float:
    """(7): θ = mean A − δ √(ln r / |S|), over the last round's cohort S."""
    return fmean(accuracies) - delta * math.sqrt(math.log(round_number) / len(accuracies))


def capability(*, accuracy: float, base: float) -> float:
    """A / θ, with θ held at 0.01 or more."""
    return accuracy / max(base, SMALLEST_DIVISOR)


def confidence(*, capability: float, cosine: float, gap: int, decay: float) -> float:
    """(8): β = (A/θ) · cos(g, g_global) · e^(−λ(r − r_last))."""
    return capability * cosine * math.exp(-decay * gap)


def contribution(
    *,
    benefit: float,
    cost: float,
    capability: float,
    gap: int,
    decay: float,
    gammas: Sequence[float] = (1.0, 1.0, 1.0),
) -> float:
    """(9): Φ = γ₁ B/(E + C) · γ₂ max(0, A/θ − 1) · γ₃ / (1 + λ(r − r_last)).

    A silo with no costs has no ratio of benefit to cost, and gets 0.
    """
    if cost == 0:
        return 0.0
    return math.prod(gammas) * benefit / cost * max(0.0, capability - 1) / (1 + decay * gap)


def price(
    contribution: float, *, server_cost: float, cohort: float, spread: float, kappa: float
) -> float:
    """(10): p = C_FM/|S| + (p_max − p_min) / (1 + e^(−κΦ)). An empty cohort shares no cost."""
    share = server_cost / cohort if cohort else 0.0
    # The logistic curve, in the form that cannot overflow.
    return share + spread * (1 + math.tanh(kappa * contribution / 2)) / 2


def printed_slope(contribution: float, *, spread: float, kappa: float) -> float:
    """(11): −κ (p_max − p_min) e^(−κΦ) / (1 + e^(−κΦ))². The true slope of (10) is minus this."""
    return -kappa * spread * (1 - math.tanh(kappa * contribution / 2) ** 2) / 4
