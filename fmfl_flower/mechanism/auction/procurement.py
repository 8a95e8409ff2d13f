"""What every buyers' market shares: the server awards contracts, measures the work, then pays."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field

from fmfl_flower.mechanism.auction.contracts import full_output
from fmfl_flower.mechanism.auction.copies import Archive
from fmfl_flower.mechanism.auction.reputation import Standings
from fmfl_flower.mechanism.auction.valuation import Valuation, value_round
from fmfl_flower.mechanism.delivery import GROWTH, Gauge
from fmfl_flower.mechanism.evidence import Evidence, Figures, Silo, Vector
from fmfl_flower.mechanism.protocol import Admission, Assessment, Mechanism, Quote, State
from fmfl_flower.mechanism.terms import MINOR_UNITS, Terms

# An update longer than this many times its due is cut back, so that boosting buys no weight.
LONGEST = 3.0
LONGEST_BENCH = 64


class ProcurementTerms(Terms):
    winners: int = Field(default=4, ge=1, description="k: the contracts awarded in a round.")
    worth: float = Field(
        default=10.0, gt=0, le=1e6, description="λ: what a unit of output is worth to the server."
    )
    tolerance: float = Field(
        default=0.4, ge=0, le=1, description="The measured shortfall that is still paid in full."
    )
    least_score: float = Field(
        default=0.05,
        ge=-1,
        le=1,
        description="Updates of a silo whose validated score is under this count as no output.",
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
    benches: dict[str, int] = Field(default_factory=dict)  # the length of each silo's last one
    back_in: dict[str, int] = Field(default_factory=dict)
    passed_over: dict[str, str] = Field(default_factory=dict)


class Procurement(Mechanism):
    """A market for training. Subclasses say who wins (`award`) and for how much (`reward`).

    A contract's "output" sets the effort: the most efficient type's output is a silo's usual
    round. A winner that declines or fails to deliver is left out of the next draws, for twice as
    long each time, so that it cannot block a place.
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
        return {name: Admission(reason=why) for name, why in self.state.passed_over.items()}

    def quote(
        self, round_number: int, silos: Sequence[Silo], rng: np.random.Generator
    ) -> Mapping[str, Quote]:
        back_in = self.state.back_in
        ready = [silo for silo in silos if back_in.get(silo.name, 0) <= round_number] or silos
        # No bid counts as the lowest type, whose contract every type can afford.
        bids = {s.name: min(max(s.declared.get("efficiency", 0.0), 0.0), 1.0) for s in ready}
        contracts = self.award(bids, rng)
        self.state.passed_over = {
            silo.name: f"its efficiency of {bids[silo.name]:.2f} won none of the "
            f"{len(contracts)} contracts"
            if silo.name in bids
            else f"out of the draw until round {back_in[silo.name]} for failing to deliver"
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
        efforts = {name: self._effort(figures) for name, figures in evidence.bought.items()}
        shares = self.state.gauge.measure(evidence, efforts)
        shares |= dict.fromkeys(self.state.archive.copies(evidence), 0.0)
        scales = {name: LONGEST / max(share, LONGEST) for name, share in shares.items()}
        values = self._value(evidence, efforts, shares, scales, rng)
        scores, reputations = self.state.standings.scores, self.reputations
        assessments = {}
        for name, share in shares.items():
            score = scores.get(name)
            delivered, reason = self._judge(share, score if evidence.current else None)
            figures = {"measured_share": share, "reputation": reputations.get(name, 0.0)}
            assessments[name] = Assessment(
                contribution=score,
                scale=scales[name] if delivered else 0.0,
                delivered=delivered,
                figures=figures | values.get(name, {}),
                reason=reason,
            )
            self._keep_bench(name, evidence.round, failed=delivered < 1)
            if delivered:
                self.state.archive.keep(name, evidence.live[name].vector)
        for name in (evidence.bought.keys() - shares.keys()) | evidence.declined:
            self._keep_bench(name, evidence.round, failed=True)
        return assessments

    def settle(self, step: Vector, cost: int) -> None:
        self.state.archive.note_step(step)

    def _value(
        self,
        evidence: Evidence,
        efforts: Figures,
        shares: Figures,
        scales: Figures,
        rng: np.random.Generator,
    ) -> dict[str, dict[str, float]]:
        """Add the round to the silos' scores. Without validation, only the work done counts."""
        standings = self.state.standings
        if evidence.current is None or not shares:
            standings.note_round({n: min(share, 1.0) for n, share in shares.items()}, weight=1.0)
            return {}
        steps = [
            (scales[name] if shares[name] else 0) * evidence.live[name].vector for name in shares
        ]
        estimate, gain = value_round(evidence.current, steps, self.terms.valuation, rng)
        values = dict(zip(shares, estimate.values.tolist(), strict=True))
        per_effort = {n: value / efforts.get(n, 1.0) ** GROWTH for n, value in values.items()}
        standings.note_round(per_effort, weight=abs(gain))
        return {
            name: {"banzhaf": values[name], "banzhaf_error": error}
            for name, error in zip(shares, estimate.errors.tolist(), strict=True)
        }

    def _effort(self, figures: Figures) -> float:
        return figures["output"] / full_output(self.terms.worth)

    def _judge(self, share: float, score: float | None) -> tuple[float, str]:
        """Return the part of the reward that falls due, and why."""
        terms = self.terms
        if share == 0:
            return 0.0, "it sent no new work: the model unchanged, or a copy of an earlier step"
        if score is not None and score < terms.least_score:
            return 0.0, (
                f"its updates do not help on the server's data: a score of {score:.2f}, "
                f"where {terms.least_score:g} is needed"
            )
        if share >= 1 - terms.tolerance:
            return 1.0, f"delivered, with a score of {score:.2f}" if score else "delivered"
        # Cost grows as the square of output, so any more than this would make shirking pay.
        return share**2, (
            f"it delivered {share:.0%} of its output, "
            f"a shortfall past the tolerance of {terms.tolerance:.0%}"
        )

    def _keep_bench(self, name: str, round_number: int, *, failed: bool) -> None:
        benches = self.state.benches
        if not failed:
            benches.pop(name, None)
            return
        benches[name] = min(2 * benches.get(name, 1), LONGEST_BENCH)
        # The next round's contracts are out already.
        self.state.back_in[name] = round_number + 2 + benches[name]
