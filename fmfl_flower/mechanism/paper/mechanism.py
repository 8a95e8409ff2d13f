"""Algorithm 1 of the Stackelberg paper: the printed equations, run on the silos' own word."""

from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import Field, model_validator

from fmfl_flower.mechanism.evidence import Evidence, Figures, Silo, Update, Vector
from fmfl_flower.mechanism.paper import equations
from fmfl_flower.mechanism.protocol import Action, Admission, Assessment, Mechanism, Quote, State
from fmfl_flower.mechanism.silo_types import COSTS_AND_VALUE, TypedTerms
from fmfl_flower.mechanism.terms import to_major, to_minor

OPENING_SHARE = 0.8  # of the model's accuracy, which is the first θ
LARGEST_GAIN = 1e6  # keeps an absurd claim from overflowing (9)


class PaperTerms(TypedTerms):
    delta: float = Field(default=1.96, ge=0, description="δ: the margin in (7).")
    decay: float = Field(default=0.2, ge=0, description="λ: the penalty for absence.")
    threshold: float = Field(default=0.2, description="The least confidence that passes (8).")
    gamma_benefit: float = Field(default=1.0, ge=0, le=10, description="γ₁ in (9).")
    gamma_quality: float = Field(default=1.0, ge=0, le=10, description="γ₂ in (9).")
    gamma_continuity: float = Field(default=1.0, ge=0, le=10, description="γ₃ in (9).")
    kappa: float = Field(default=0.5, gt=0, description="κ: the steepness of (10).")
    p_min: float = Field(default=1.0, ge=0, description="p_min until a round has been paid for.")
    p_max: float = Field(default=10.0, ge=0, description="p_max until a round has been paid for.")
    retry_every: int = Field(default=5, ge=1, description="Rounds between tries to re-qualify.")
    prescreening: bool = Field(default=True, description="Whether (7) rejects anyone.")
    confidence: bool = Field(default=True, description="Whether (8) suspends anyone.")

    @model_validator(mode="after")
    def _ordered(self) -> "PaperTerms":
        if self.p_min > self.p_max:
            raise ValueError(f"p_min ({self.p_min:g}) must not exceed p_max ({self.p_max:g})")
        return self


class Record(State):
    accuracy: float | None = None
    cosine: float = 1.0
    contribution: float = 0.0
    last_round: int | None = None
    warned: bool = False
    on_trial: bool = False  # is owed one more round before (8) judges it again
    suspended_in: int | None = None
    reason: str = ""

    def capability(self, base: float) -> float:
        if self.accuracy is None:
            return 1.0
        return equations.capability(accuracy=self.accuracy, base=base)

    def gap(self, round_number: int) -> int:
        return 0 if self.last_round is None else round_number - self.last_round


class PaperState(State):
    records: dict[str, Record] = Field(default_factory=dict)
    round: int = 0
    base: float = 0.0
    cohort: int = 0
    server_cost: int = 0
    spread: float | None = None


class Paper(Mechanism):
    """Screens by (7) and (8), values by (9) and prices by (10). Not for real money."""

    name = "paper"
    knows = COSTS_AND_VALUE
    terms: PaperTerms
    state: PaperState

    def screen(
        self, round_number: int, silos: Sequence[Silo], rng: np.random.Generator
    ) -> Mapping[str, Admission]:
        return {silo.name: self._admit(self._record(silo.name), round_number) for silo in silos}

    def quote(
        self, round_number: int, silos: Sequence[Silo], rng: np.random.Generator
    ) -> Mapping[str, Quote]:
        state, terms = self.state, self.terms
        shared = {
            "server_cost": to_major(state.server_cost),
            "cohort": state.cohort,
            "spread": terms.p_max - terms.p_min if state.spread is None else state.spread,
        }
        return {
            silo.name: Quote(
                figures={"contribution": record.contribution, **shared},
                reason=f"equation (10) at a contribution of {record.contribution:.3g}",
            )
            for silo in silos
            if (record := self._record(silo.name)).suspended_in is None
        }

    def price(self, figures: Figures) -> int:
        return to_minor(equations.price(**figures, kappa=self.terms.kappa))

    def review(self, evidence: Evidence, rng: np.random.Generator) -> Mapping[str, Assessment]:
        self.state.round = evidence.round
        if evidence.round == 1 and evidence.start and evidence.start.labels is not None:
            self.state.base = OPENING_SHARE * evidence.start.accuracy()
        total = sum(update.vector.astype(np.float64) for update in evidence.live.values())
        for name, update in evidence.live.items():
            self._measure(evidence.silos[name], update, np.asarray(total))
        for name in evidence.audits.keys() - evidence.live.keys():
            self._requalify(self._record(name), evidence.audits[name])
        for name in {*evidence.live, *evidence.absent, *evidence.declined, *evidence.malformed}:
            self._record(name).on_trial = False
        assessments = {name: self._assess(self._record(name)) for name in evidence.silos}
        self._prepare_next_round(evidence)
        return assessments

    def settle(self, step: Vector, cost: int) -> None:
        self.state.server_cost = cost

    def set_standing(self, name: str, *, suspended: bool, reason: str) -> None:
        record = self._record(name)
        record.suspended_in = self.state.round if suspended else None
        record.warned, record.on_trial, record.reason = False, not suspended, reason

    def _record(self, name: str) -> Record:
        return self.state.records.setdefault(name, Record())

    def _admit(self, record: Record, round_number: int) -> Admission:
        terms, base = self.terms, self.state.base
        if record.suspended_in is not None:
            retry = (round_number - record.suspended_in) % terms.retry_every == 0
            return Admission(Action.AUDIT if retry else Action.BAR, record.reason)
        if terms.prescreening and record.accuracy is not None and record.accuracy < base:
            record.reason = f"reported accuracy {record.accuracy:.3f} is under the base {base:.3f}"
            retry = record.gap(round_number) % terms.retry_every == 0
            return Admission(Action.AUDIT if retry else Action.BAR, record.reason)
        if not terms.confidence or record.on_trial or record.last_round is None:
            record.reason = ""
            return Admission()
        confidence = equations.confidence(
            capability=record.capability(base),
            cosine=record.cosine,
            gap=record.gap(round_number),
            decay=terms.decay,
        )
        if confidence >= terms.threshold:
            record.warned, record.reason = False, ""
            return Admission()
        record.reason = f"confidence {confidence:.3f} is under {terms.threshold:g}"
        if record.warned:
            record.suspended_in = round_number
            record.reason += " for the second time running: suspended"
        else:
            record.warned = record.on_trial = True
            record.reason += ": out for one round"
        return Admission(Action.BAR, record.reason)

    def _measure(self, silo: Silo, update: Update, total: Vector) -> None:
        terms = self.terms
        record, kind = self._record(silo.name), terms.type_of(silo)
        lengths = update.norm * float(np.linalg.norm(total))
        record.cosine = float(update.vector @ total) / lengths if lengths else 0.0
        record.accuracy = _claimed_accuracy(update)
        gain = float(np.clip(update.claims.get("loss-gain", 0.0), -LARGEST_GAIN, LARGEST_GAIN))
        record.contribution = equations.contribution(
            benefit=kind.value * gain,
            cost=kind.round_cost,
            capability=record.capability(self.state.base),
            gap=record.gap(self.state.round),
            decay=terms.decay,
            gammas=(terms.gamma_benefit, terms.gamma_quality, terms.gamma_continuity),
        )
        record.last_round = self.state.round

    def _requalify(self, record: Record, update: Update) -> None:
        accuracy = _claimed_accuracy(update)
        if accuracy is None or accuracy <= max(record.accuracy or 0.0, self.state.base):
            return
        if record.suspended_in is not None:
            record.reason = f"re-qualified with a reported accuracy of {accuracy:.3f}"
        record.accuracy, record.suspended_in = accuracy, None
        record.warned, record.on_trial = False, True

    def _assess(self, record: Record) -> Assessment:
        return Assessment(
            suspended=record.suspended_in is not None,
            contribution=record.contribution,
            figures={"base_accuracy": self.state.base, "cosine": record.cosine},
            reason=record.reason,
        )

    def _prepare_next_round(self, evidence: Evidence) -> None:
        state = self.state
        state.cohort = len(evidence.live)
        claimed = [self._record(name).accuracy for name in evidence.live]
        accuracies = [accuracy for accuracy in claimed if accuracy is not None]
        if accuracies:
            state.base = equations.base_accuracy(
                accuracies, round_number=evidence.round + 1, delta=self.terms.delta
            )
        if paid := [self.price(figures) for figures in evidence.bought.values()]:
            state.spread = to_major(max(paid) - min(paid))


def _claimed_accuracy(update: Update) -> float | None:
    claim = update.claims.get("accuracy")
    return None if claim is None else min(max(claim, 0.0), 1.0)
