"""The contracts of "Federated Learning Incentive Mechanism under Buyers' Auction Market".

A silo's efficiency θ is uniform on [0, 1], and x = 1 + 2θ. Output q costs it q²/x and is worth λq
to the server. The paper gives that much; the closed forms here are derived from it.
"""

from typing import NamedTuple


class Contract(NamedTuple):
    output: float
    reward: float


def cost(*, output: float, efficiency: float) -> float:
    return output**2 / (1 + 2 * efficiency)


def efficient_contract(efficiency: float, *, worth: float) -> Contract:
    """Complete information: λ = 2q/x gives q = λx/2, and the server pays just the cost."""
    output = worth * (1 + 2 * efficiency) / 2
    return Contract(output, cost(output=output, efficiency=efficiency))


def screening_contract(report: float, *, worth: float, rival: float = 0.0) -> Contract:
    """Incomplete information: q = λx²/6 and R = λ²(4x³ − (1 + 2z)³)/108.

    Output equates λ with the marginal virtual cost 6q/x². The reward is the cost plus the rent
    ∫ 2q²/x² dθ from z, the lowest report that would still have won, which makes the truth every
    silo's best report. The paper prints MVC ≤ MC and q_CI ≤ q; both hold the other way round.
    """
    x = 1 + 2 * report
    return Contract(worth * x**2 / 6, worth**2 * (4 * x**3 - (1 + 2 * rival) ** 3) / 108)


def full_output(worth: float) -> float:
    """Return the output of the most efficient type, which is the same under both contracts."""
    return efficient_contract(1.0, worth=worth).output
