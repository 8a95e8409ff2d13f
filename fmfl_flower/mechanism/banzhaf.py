"""Banzhaf values: what a player adds to a coalition of the others, on average over all of them.

    φᵢ = 2^−(n−1) · Σ_{S ∌ i} [v(S ∪ {i}) − v(S)]

A game is any callable that scores a coalition, given as a mask over the players. The estimate
whose cost is linear in n needs the updates themselves, and is in `auction.valuation`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmfl_flower.errors import FmflError
from fmfl_flower.mechanism.evidence import Vector

Coalition = NDArray[np.bool_]
Game = Callable[[Coalition], float]

MOST_EXACT_PLAYERS = 16


class Estimate(NamedTuple):
    values: Vector
    errors: Vector  # one standard error each


def exact(game: Game, players: int) -> Vector:
    """Return the Banzhaf values from all 2ⁿ coalitions."""
    if players > MOST_EXACT_PLAYERS:
        raise FmflError(
            f"exact Banzhaf values for {players} silos take 2^{players} evaluations; "
            f"past {MOST_EXACT_PLAYERS} silos, sample them"
        )
    coalitions = (np.arange(2**players)[:, None] >> np.arange(players) & 1).astype(bool)
    scores = np.array([game(coalition) for coalition in coalitions])
    return scores @ np.where(coalitions, 1.0, -1.0) / 2 ** (players - 1)


def sampled(game: Game, players: int, *, evaluations: int, rng: np.random.Generator) -> Estimate:
    """Estimate the Banzhaf values from random coalitions, each scored with its complement.

    The values are the slopes of the best linear fit to the game, so least squares finds them.
    Taking v(S) − v(S̄) cancels every interaction of even order, and only the odd ones are left as
    noise. The errors are the jackknife's. With enough evaluations to score all, it is `exact`.
    """
    if players <= MOST_EXACT_PLAYERS and evaluations >= 2**players:
        return Estimate(exact(game, players), np.zeros(players))
    if evaluations < (least := fewest_evaluations(players)):
        raise FmflError(f"{players} silos need {least} evaluations or more, not {evaluations}")
    while True:
        coalitions = rng.random((evaluations // 2, players)) < 0.5
        signs = np.where(coalitions, 1.0, -1.0)
        solver = np.linalg.pinv(signs)
        leverage = np.einsum("ij,ji->i", signs, solver)
        # Redraw unless the values can still be told apart with any one pair left out.
        if np.linalg.matrix_rank(signs) == players and leverage.max() < 1 - 1e-9:
            break
    differences = np.array([game(coalition) - game(~coalition) for coalition in coalitions])
    values = solver @ differences
    left_out = (differences - signs @ values) / (1 - leverage)
    return Estimate(values, np.linalg.norm(solver * left_out, axis=1))


def fewest_evaluations(players: int) -> int:
    """Return the least that `sampled` takes: two pairs a player, or all the coalitions."""
    return min(4 * players, 2**players)
