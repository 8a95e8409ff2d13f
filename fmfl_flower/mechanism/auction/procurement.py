"""What every buyers' market shares: the server awards contracts, measures the work, then pays."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import Field

from fmfl_flower.mechanism.auction.contracts import full_output
from fmfl_flower.mechanism.auction.copies import Archive
from fmfl_flower.mechanism.auction.eligibility import Eligibility
from fmfl_flower.mechanism.auction.reputation import Standings
from fmfl_flower.mechanism.auction.valuation import Valuation, value_round
from fmfl_flower.mechanism.delivery import GROWTH, Gauge
from fmfl_flower.mechanism.evidence import Evidence, Figures, Silo, Vector
from fmfl_flower.mechanism.protocol import Action, Admission, Assessment, Mechanism, Quote, State
from fmfl_flower.mechanism.terms import MINOR_UNITS, Terms

# An update longer than this many times its due is cut back, so that boosting buys no weight.
LONGEST = 3.0


class ProcurementTerms(Terms):
    winners: int = Field(default=4, ge=1, description="k: the contracts awarded in a round.")
    worth: float = Field(
        default=10.0, gt=0, le=1e6, description="λ: what a unit of output is worth to the server."
    )
    tolerance: float = Field(
        default=0.4, ge=0, le=1, description="The measured shortfall that is still paid in full."
    )
    qualify: bool = Field(
        default=True, description="Test each silo's first update before it may win a contract."
    )
    risk: float = Field(
        default=0.05,
        ge=0,
        le=0.5,
        description="The share of honest work that may go unpaid. Rewards are raised to cover it.",
    )
    recency: float = Field(
        default=0.6, gt=0, le=1, description="w: the latest task's weight in a reputation."
    )
    valuation: Valuation = Field(default="linear", description="How Banzhaf values are found.")


class ProcurementState(State):
    gauge: Gauge = Field(default_factory=Gauge)
    standings: Standings = Field(default_factory=Standings)
    archive: Archive = Field(default_factory=Archive)
    eligibility: Eligibility = Field(default_factory=Eligibility)
    passed_over: dict[str, str] = Field(default_factory=dict)


class Procurement(Mechanism):
    """A market for training. Subclasses say who wins (`award`) and for how much (`reward`).

    A contract's "output" sets the effort: the most efficient type's output is a silo's usual
    round.
    """

    asks: ClassVar[tuple[str, ...]] = ("efficiency",)
    reads_claims = False
    terms: ProcurementTerms
    state: ProcurementState

    def award(self, bids: Mapping[str, float], rng: np.random.Generator) -> dict[str, Figures]:
        """Return the winners' contracts, given each bidder's efficiency."""
        raise NotImplementedError

    def reward(self, figures: Figures) -> float:
        """Return what a contract promises, before the allowance for risk."""
        raise NotImplementedError

    @property
    def reputations(self) -> dict[str, float]:
        return self.state.standings.reputations(self.terms.recency)

    def screen(
        self, round_number: int, silos: Sequence[Silo], rng: np.random.Generator
    ) -> Mapping[str, Admission]:
        eligibility = self.state.eligibility
        return {name: Admission(reason=why) for name, why in self.state.passed_over.items()} | {
            name: Admission(Action.BAR if eligibility.waiting(name, round_number) else Action.AUDIT)
            for name in eligibility.unqualified
        }

    def quote(
        self, round_number: int, silos: Sequence[Silo], rng: np.random.Generator
    ) -> Mapping[str, Quote]:
        eligibility = self.state.eligibility
        silos = [silo for silo in silos if silo.name not in eligibility.unqualified]
        ready = [s for s in silos if not eligibility.waiting(s.name, round_number)] or silos
        # No bid counts as the lowest type, whose contract every type can afford.
        bids = {s.name: min(max(s.declared.get("efficiency", 0.0), 0.0), 1.0) for s in ready}
        contracts = self.award(bids, rng)
        self.state.passed_over = {
            silo.name: f"its efficiency of {bids[silo.name]:.2f} won none of the "
            f"{len(contracts)} contracts"
            if silo.name in bids
            else f"it failed a contract, and is out until round {eligibility.back_in[silo.name]}"
            for silo in silos
            if silo.name not in contracts
        }
        return {
            name: Quote(
                figures=figures,
                effort=self._effort(figures),
                reason=f"a contract for an output of {figures['output']:.3g}, "
                f"at an efficiency of {figures['efficiency']:.2f}",
            )
            for name, figures in contracts.items()
        }

    def on_delivery(self, figures: Figures) -> int:
        # Rounded up, so that no winner ends a fraction of a minor unit below zero.
        return -math.ceil(self.reward(figures) / (1 - self.terms.risk) * MINOR_UNITS)

    def review(self, evidence: Evidence, rng: np.random.Generator) -> Mapping[str, Assessment]:
        state, eligibility = self.state, self.state.eligibility
        # Without the test, an answer only lifts a suspension that was carried over.
        eligibility.examine(evidence if self.terms.qualify else replace(evidence, start=None))
        efforts = {name: self._effort(figures) for name, figures in evidence.bought.items()}
        shares = state.gauge.measure(evidence, efforts)
        rejected = {*state.archive.copies(evidence), *eligibility.unqualified}
        shares = {name: 0.0 if name in rejected else share for name, share in shares.items()}
        figures = self._value(evidence, efforts, shares, rng)
        scores, reputations = state.standings.scores, self.reputations

        assessments = {}
        for name in sorted({*shares, *evidence.audits}):
            share, refusal = shares.get(name, 0.0), eligibility.unqualified.get(name)
            delivered, reason = self._judge(share) if name in shares else (1.0, "")
            assessments[name] = Assessment(
                suspended=refusal is not None,
                contribution=scores.get(name),
                scale=_scale(share),
                delivered=delivered,
                figures={"reputation": reputations.get(name, 0.0), **figures.get(name, {})},
                reason=refusal or reason,
            )
            eligibility.note_outcome(name, evidence.round, failed=bool(refusal) or delivered < 1)
            if share:
                state.archive.keep(name, evidence.live[name].vector)
        for name in sorted((evidence.bought.keys() - shares.keys()) | evidence.declined):
            eligibility.note_outcome(name, evidence.round, failed=True)
        return assessments

    def settle(self, step: Vector, cost: int) -> None:
        self.state.archive.note_step(step)

    def set_standing(self, name: str, *, suspended: bool, reason: str) -> None:
        eligibility = self.state.eligibility
        eligibility.unqualified.pop(name, None)
        eligibility.back_in.pop(name, None)
        if suspended:
            eligibility.unqualified[name] = reason

    def _value(
        self, evidence: Evidence, efforts: Figures, shares: Figures, rng: np.random.Generator
    ) -> dict[str, dict[str, float]]:
        """Add the round to the silos' scores. Without validation, only the work done counts."""
        figures = {name: {"measured_share": share} for name, share in shares.items()}
        values, weight = {name: min(share, 1.0) for name, share in shares.items()}, 1.0
        if evidence.current and shares:
            steps = [_scale(share) * evidence.live[name].vector for name, share in shares.items()]
            estimate, gain = value_round(evidence.current, steps, self.terms.valuation, rng)
            weight = gain**2
            for name, value, error in zip(shares, *estimate, strict=True):
                figures[name] |= {"banzhaf": value, "banzhaf_error": error}
                # Per unit of effort, assigned or shown, so that length alone earns nothing.
                length = efforts.get(name, 1.0) ** GROWTH * min(max(shares[name], 1), LONGEST)
                values[name] = float(value / length)
        unqualified = self.state.eligibility.unqualified.keys()
        self.state.standings.note_round(values, weight=weight, failed=unqualified)
        return figures

    def _effort(self, figures: Figures) -> float:
        return figures["output"] / full_output(self.terms.worth)

    def _judge(self, share: float) -> tuple[float, str]:
        """Return the part of the reward that falls due, and why."""
        if share == 0:
            return 0.0, "it sent no new work: the model unchanged, or a copy of an earlier step"
        if share >= 1 - self.terms.tolerance:
            return 1.0, "its last update was delivered in full"
        # Cost grows as the square of output, so any more than this would make shirking pay.
        return share**2, (
            f"it delivered {share:.0%} of its output, "
            f"a shortfall past the tolerance of {self.terms.tolerance:.0%}"
        )


def _scale(share: float) -> float:
    return LONGEST / max(share, LONGEST) if share else 0.0
