"""An adaptation of the repeated game of Zhang, Ma and Chen.

Silo n trains on xₙ of its Dₙ examples and bears Fₙ = ρₙ(1/√(BG) + 1/G) + Eₙxₙ, plus fixed costs,
where B = Σx and G is the number of rounds. Left alone, most silos ride free. They do better by
cooperating, which is kept up by a grim trigger: after any shortfall, cooperation ends for good.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from fmfl_flower.mechanism.delivery import Gauge
from fmfl_flower.mechanism.evidence import Evidence, Figures, Silo, Vector
from fmfl_flower.mechanism.protocol import Assessment, Mechanism, Quote, State
from fmfl_flower.mechanism.silo_types import TypedTerms
from fmfl_flower.mechanism.terms import to_minor

MOST_AMOUNTS = 2048  # past this many examples, the amounts tried are spaced wider than one


@dataclass(frozen=True, kw_only=True)
class DataGame:
    values: Vector  # ρ
    costs: Vector  # E
    sizes: Vector  # D
    rounds: int  # G

    @property
    def wanted(self) -> Vector:
        """hₙ = (ρₙ² / (4GEₙ²))^⅓: the total B up to which silo n would add data of its own."""
        return np.cbrt(self.values**2 / (4 * self.rounds * np.maximum(self.costs, 1e-12) ** 2))

    def burdens(self, own: Vector, others: Vector) -> Vector:
        """Return each Fₙ, less the costs that no choice changes."""
        total = np.maximum(own + others, 1e-12)
        return self.values / np.sqrt(total * self.rounds) + self.costs * own

    def best_replies(self, others: Vector) -> Vector:
        return np.clip(self.wanted - others, 0, self.sizes)

    def equilibrium(self) -> Vector:
        """Return the one-shot equilibrium: each silo replies once, the keenest first."""
        wanted, amounts = self.wanted, np.zeros(len(self.sizes))
        for silo in np.argsort(-wanted, kind="stable"):
            amounts[silo] = np.clip(wanted[silo] - amounts.sum(), 0, self.sizes[silo])
        return amounts

    def cooperation(self, patience: float) -> Vector:
        """Return the widest cooperation that the trigger can keep, or else the equilibrium.

        The m keenest silos with data to spare each add a examples. It takes the largest m, then
        the largest a, at which F_coop − F_dev ≤ δ(F_eq − F_dev) holds for every silo.
        """
        alone = self.equilibrium()
        punished = self.burdens(alone, alone.sum() - alone)
        spare = [n for n in np.argsort(-self.wanted, kind="stable") if alone[n] < self.sizes[n]]
        for count in range(len(spare), 0, -1):
            joined = np.isin(np.arange(len(alone)), spare[:count])
            most = np.ceil((self.sizes - alone)[joined].max())
            amounts = np.unique(np.linspace(1, most, MOST_AMOUNTS).round())
            plans = np.minimum(alone + amounts[:, None] * joined, self.sizes)
            others = plans.sum(axis=1, keepdims=True) - plans
            deviating = self.burdens(self.best_replies(others), others)
            temptation = self.burdens(plans, others) - deviating
            kept = (temptation <= patience * (punished - deviating) + 1e-12).all(axis=1)
            if kept.any():
                return plans[kept][-1]
        return alone


class RepeatedGameTerms(TypedTerms):
    horizon: int = Field(default=100, ge=1, description="G: the rounds that silos plan for.")
    patience: float = Field(default=0.9, ge=0, lt=1, description="δ: how silos discount.")
    fee: float = Field(default=1.0, ge=0, description="p: the flat price of a round.")
    tolerance: float = Field(
        default=0.4, ge=0, le=1, description="The measured shortfall that does not yet count."
    )


class RepeatedGameState(State):
    gauge: Gauge = Field(default_factory=Gauge)
    broken_by: str | None = None


class RepeatedGame(Mechanism):
    """Every silo pays a flat fee, and trains on the share of its data that the game assigns."""

    name = "repeated-game"
    knows = ("value", "compute_cost")
    reads_claims = False
    terms: RepeatedGameTerms
    state: RepeatedGameState

    def quote(
        self, round_number: int, silos: Sequence[Silo], rng: np.random.Generator
    ) -> Mapping[str, Quote]:
        kinds = [self.terms.type_of(silo) for silo in silos]
        game = DataGame(
            values=np.array([kind.value for kind in kinds]),
            costs=np.array([kind.compute_cost for kind in kinds]),
            sizes=np.array([kind.size for kind in kinds]),
            rounds=self.terms.horizon,
        )
        if broken_by := self.state.broken_by:
            amounts, why = game.equilibrium(), f"cooperation ended when {broken_by}"
        else:
            amounts, why = game.cooperation(self.terms.patience), "no silo has fallen short"
        return {
            silo.name: Quote(
                figures={"examples": amount, "effort": amount / size},
                effort=amount / size,
                reason=f"a flat fee, and training on {amount:,.0f} examples: {why}",
            )
            for silo, amount, size in zip(silos, amounts.tolist(), game.sizes.tolist(), strict=True)
        }

    def price(self, figures: Figures) -> int:
        return to_minor(self.terms.fee)

    def review(self, evidence: Evidence, rng: np.random.Generator) -> Mapping[str, Assessment]:
        efforts = {name: figures["effort"] for name, figures in evidence.bought.items()}
        shares = self.state.gauge.measure(evidence, efforts)
        short = evidence.declined or any(
            effort and shares.get(name, 0.0) < 1 - self.terms.tolerance
            for name, effort in efforts.items()
        )
        if short and not self.state.broken_by:
            self.state.broken_by = f"a silo fell short in round {evidence.round}"
        return {
            name: Assessment(contribution=effort * min(shares[name], 1.0))
            if (effort := efforts.get(name, 1.0))
            else Assessment(contribution=0.0, scale=0.0, reason="the game lets it ride free")
            for name in evidence.live
        }
