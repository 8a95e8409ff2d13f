"""An adaptation of Tang and Wong's public goods mechanism: the Stackelberg paper's "auction".

The model is a public good with imprecision ε(r) = ε₀/(ε₁ + Kr) after r rounds. Everyone trains for
the number of rounds that maximises welfare, and transfers among the silos leave each a share of
that welfare in proportion to its value. The outcome is computed from known types; the original's
exchange of messages is left out.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import Field

from fmfl_flower.mechanism.evidence import Figures, Silo, Vector
from fmfl_flower.mechanism.protocol import Mechanism, Quote, State
from fmfl_flower.mechanism.silo_types import COSTS_AND_VALUE, TypedTerms
from fmfl_flower.mechanism.terms import MINOR_UNITS, to_major, to_minor


class PublicGoodsTerms(TypedTerms):
    epsilon_0: float = Field(default=10.0, gt=0, description="ε₀ in ε(r) = ε₀/(ε₁ + Kr).")
    epsilon_1: float = Field(default=10.0, gt=0, description="ε₁ in the same curve.")
    pace: float = Field(default=1.0, gt=0, description="K: the progress of one round.")
    most_rounds: int = Field(default=10_000, ge=0, description="The cap on the rounds chosen.")

    def welfare(self, rounds: float, *, value: float, cost: float) -> float:
        """W(r) = u·(ε(0) − ε(r)) − c·r."""
        imprecision = self.epsilon_0 / (self.epsilon_1 + self.pace * rounds)
        return value * (self.epsilon_0 / self.epsilon_1 - imprecision) - cost * rounds

    def best_rounds(self, *, value: float, cost: float) -> int:
        """Return the whole r that maximises W. The real optimum is (√(ε₀Ku/c) − ε₁)/K."""
        ratio = value / cost if cost else math.inf
        optimum = (math.sqrt(self.epsilon_0 * self.pace * ratio) - self.epsilon_1) / self.pace
        optimum = min(max(optimum, 0), self.most_rounds)
        nearest = (math.floor(optimum), math.ceil(optimum))
        return max(nearest, key=lambda rounds: self.welfare(rounds, value=value, cost=cost))


def transfers(*, values: Vector, costs: Vector) -> list[int]:
    """Return what each silo receives in a round, cₙ − Σc·uₙ/Σu, in minor units that sum to 0."""
    shares = values / values.sum() if values.sum() else np.full(len(values), 1 / len(values))
    # Rounding the running total, not each amount, keeps the sum exact.
    running = np.cumsum((costs - costs.sum() * shares) * MINOR_UNITS).round().astype(int)
    return np.diff(running, prepend=0).tolist()


class PublicGoodsState(State):
    conclusion: str = ""


class PublicGoods(Mechanism):
    """The server keeps nothing, as long as every silo takes up its offer."""

    name = "public-goods"
    knows = COSTS_AND_VALUE
    reads_claims = False
    terms: PublicGoodsTerms
    state: PublicGoodsState

    def quote(
        self, round_number: int, silos: Sequence[Silo], rng: np.random.Generator
    ) -> Mapping[str, Quote]:
        kinds = [self.terms.type_of(silo) for silo in silos]
        values = np.array([kind.value for kind in kinds])
        costs = np.array([kind.round_cost for kind in kinds])
        rounds = self.terms.best_rounds(value=values.sum(), cost=costs.sum())
        if round_number > rounds:
            self.state.conclusion = f"the silos' joint welfare is greatest after {rounds} rounds"
            return {}
        return {
            silo.name: Quote(
                figures={"receives": to_major(amount), "rounds": rounds},
                reason=f"its costs less its share of everyone's, over the best {rounds} rounds",
            )
            for silo, amount in zip(silos, transfers(values=values, costs=costs), strict=True)
        }

    def price(self, figures: Figures) -> int:
        return -to_minor(figures["receives"])

    def conclusion(self) -> str:
        return self.state.conclusion
