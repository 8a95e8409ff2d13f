"""The two-stage game, solved: the server's best price bounds against the silos' best responses.

Silo n would pay pₙ = share + (1 − wₙ)·p_min + wₙ·p_max, where wₙ = 2/(1 + e^(κΦₙ)), and by (13)
it joins if that is within its surplus αΔL − βD − C. So each silo draws one line across the plane
of (p_min, p_max). Between the lines the server's utility (6) is linear, and on a line the silo
still joins, so the best bounds lie where two lines meet. Trying every such point is exact.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmfl_flower.mechanism.evidence import Vector
from fmfl_flower.mechanism.verified.pricing import price

SLACK = 1e-9


class Equilibrium(NamedTuple):
    p_min: float
    p_max: float
    joins: NDArray[np.bool_]
    utility: float


def solve(
    *,
    surpluses: Vector,
    contributions: Vector,
    kappa: float,
    ceiling: float,
    floor: float = 0.0,
    discount: float = 0.0,
    share: float = 0.0,
    server_cost: float = 0.0,
) -> Equilibrium:
    """Maximise (6) over floor ≤ p_min ≤ (1 − discount)·p_max and p_max ≤ ceiling.

    It takes time in proportion to N³. Of equally good bounds it picks those that most silos join.
    """
    weights = np.array([price(c, p_min=0, p_max=1, kappa=kappa, share=0) for c in contributions])
    slopes = np.column_stack([1 - weights, weights])
    # Every line, and each edge of the allowed triangle, as  normal · (p_min, p_max) ≤ limit.
    edges = np.array([[-1.0, 0.0], [0.0, 1.0], [1.0, discount - 1]])
    edge_limits = np.array([-min(floor, (1 - discount) * ceiling), ceiling, 0.0])
    normals, limits = np.vstack([slopes, edges]), np.r_[surpluses - share, edge_limits]

    best = []
    for first in range(len(normals) - 1):
        points = _crossings(normals[first:], limits[first:])
        points = points[(points @ edges.T <= edge_limits + SLACK).all(axis=1)]
        if len(points):
            prices = share + points @ slopes.T
            joins = prices <= surpluses + SLACK
            utilities = (prices * joins).sum(axis=1) - server_cost
            at = np.lexsort((joins.sum(axis=1), utilities.round(6)))[-1]
            p_min, p_max = np.clip(points[at], 0, ceiling).tolist()
            best.append(Equilibrium(p_min, p_max, joins[at], float(utilities[at])))
    return max(best, key=lambda found: (round(found.utility, 6), found.joins.sum()))


def _crossings(normals: Vector, limits: Vector) -> Vector:
    """Return the points where the first line meets each of the others, by Cramer's rule."""
    (a, b), (c, d) = normals[0], normals[1:].T
    determinants = a * d - b * c
    points = np.column_stack([limits[0] * d - b * limits[1:], a * limits[1:] - limits[0] * c])
    meets = np.abs(determinants) > 1e-12
    return points[meets] / determinants[meets, None]
