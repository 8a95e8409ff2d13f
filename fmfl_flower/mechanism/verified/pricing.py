"""Stage 4, for a price per round: it falls with contribution, within bounds fixed beforehand."""

from fmfl_flower.mechanism.settlement import sigmoid_rate
from fmfl_flower.mechanism.terms import to_major


def price(contribution: float, *, p_min: float, p_max: float, kappa: float, share: float) -> float:
    """Return  share + p_min + (p_max − p_min) · 2/(1 + e^(κΦ)),  for Φ ≥ 0.

    Equation (10) as printed rises with Φ, against the paper's own text, and takes its bounds from
    the last round's payments, which halves their spread every round.
    """
    return share + p_min + (p_max - p_min) * sigmoid_rate(contribution, kappa=kappa)


def cost_share(*, unrecovered: int, buyers: int, cap: float) -> float:
    """Return each buyer's part of the cost of past rounds, rounded down to the minor unit.

    Without the cap, each silo that left would raise the share and drive out the next.
    """
    return min(cap, to_major(max(0, unrecovered) // buyers))
