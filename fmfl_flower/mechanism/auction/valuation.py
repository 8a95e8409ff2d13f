"""A round as a cooperative game: v(S) is the fall in validation loss from Σ_{i∈S} uᵢ / N."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from fmfl_flower.mechanism import banzhaf
from fmfl_flower.mechanism.evidence import Referee, Vector
from fmfl_flower.mechanism.verified.benefit import marginal_benefits

Valuation = Literal["linear", "sampled", "exact"]

SAMPLES_A_SILO = 16


def update_game(referee: Referee, updates: Sequence[Vector]) -> banzhaf.Game:
    unmoved, shares = referee.loss(), np.stack(updates) / len(updates)
    return lambda coalition: unmoved - referee.loss(shares[coalition].sum(axis=0))


def linear_values(referee: Referee, updates: Sequence[Vector]) -> Vector:
    """Return −∇L(w + ū/2) · uᵢ/N, which is the Banzhaf value wherever the loss is quadratic.

    `marginal_benefits` compares updates with each other, around their mean. An empty update among
    them gives the zero, and the scale puts that mean at ū/2, where a typical coalition lies.
    """
    scale = (len(updates) + 1) / (2 * len(updates))
    benefits = marginal_benefits(referee, [*(scale * u for u in updates), 0 * updates[0]])
    return benefits[:-1] - benefits[-1]


def value_round(
    referee: Referee, updates: Sequence[Vector], valuation: Valuation, rng: np.random.Generator
) -> tuple[banzhaf.Estimate, float]:
    """Return each update's Banzhaf value, and what all of them gain together.

    Past 16 updates, as in a large first round, exact values give way to sampled ones. The linear
    estimate has a bias but no sampling error. What the validation data cannot score counts as 0.
    """
    game, players = update_game(referee, updates), len(updates)
    errors: Vector = np.zeros(players)
    if valuation == "linear":
        values = linear_values(referee, updates)
    elif valuation == "exact" and players <= banzhaf.MOST_EXACT_PLAYERS:
        values = banzhaf.exact(game, players)
    else:
        evaluations = SAMPLES_A_SILO * players
        values, errors = banzhaf.sampled(game, players, evaluations=evaluations, rng=rng)
    gain = game(np.ones(players, dtype=bool))
    if not np.isfinite([gain * gain, *values]).all():
        return banzhaf.Estimate(np.zeros(players), np.zeros(players)), 0.0
    return banzhaf.Estimate(values, errors), gain
