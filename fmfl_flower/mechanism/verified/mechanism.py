"""The four stages, joined. Cheap signals raise suspicion; a controlled re-test decides."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np

from fmfl_flower.errors import FmflError
from fmfl_flower.mechanism.evidence import Evidence, Figures, Silo, Vector
from fmfl_flower.mechanism.protocol import Admission, Assessment, Mechanism, Quote
from fmfl_flower.mechanism.settlement import Credit, Tariff
from fmfl_flower.mechanism.terms import to_major, to_minor
from fmfl_flower.mechanism.verified import pricing, standing
from fmfl_flower.mechanism.verified.admission import admit
from fmfl_flower.mechanism.verified.bounds import clipped
from fmfl_flower.mechanism.verified.contribution import (
    contribution,
    note_work,
    novelty,
    standard_benefits,
)
from fmfl_flower.mechanism.verified.dossier import VerifiedState
from fmfl_flower.mechanism.verified.live import Reading, read
from fmfl_flower.mechanism.verified.screening import SIGNAL_NAMES, Screening
from fmfl_flower.mechanism.verified.sketches import sketch
from fmfl_flower.mechanism.verified.terms import BY_VALUE, PER_ROUND, VerifiedTerms

STEPS_KEPT = 4


class Verified(Mechanism):
    name = "verified"
    reads_claims = False

    terms: VerifiedTerms
    state: VerifiedState

    def start_run(self) -> None:
        super().start_run()
        taken = set(SIGNAL_NAMES)
        for signal in self.terms.signals:
            if signal.statistic is None:
                raise FmflError(f"the signal {signal.name!r} has no statistic= to compute it")
            if signal.name in taken:
                raise FmflError(f"there is already a signal named {signal.name!r}; rename yours")
            taken.add(signal.name)

    def resume_under(self, recorded: Mapping[str, Any]) -> None:
        """A run that began with a price per round keeps it, unless the user asks for another."""
        chosen = {key: getattr(self.terms, key) for key in self.terms.model_fields_set}
        if "p_max" in recorded and not chosen.keys() & (BY_VALUE | PER_ROUND):
            self.terms = type(self.terms)(**chosen, p_max=self.terms.p_max)

    @property
    def tariff(self) -> Tariff | None:
        return self.terms.tariff

    def screen(
        self, round_number: int, silos: Sequence[Silo], rng: np.random.Generator
    ) -> Mapping[str, Admission]:
        if not self.terms.confidence:
            return {}
        return admit(round_number, [silo.name for silo in silos], self.state, self.terms)

    def bounds(self, silos: Sequence[Silo]) -> tuple[float, float]:
        """Return the p_min and p_max of the next offers."""
        return self.terms.p_min, self.terms.p_max

    def quote(
        self, round_number: int, silos: Sequence[Silo], rng: np.random.Generator
    ) -> Mapping[str, Quote]:
        if self.tariff:
            return {silo.name: Quote(figures={}, reason="") for silo in silos}
        p_min, p_max = self.bounds(silos)
        share = pricing.cost_share(
            unrecovered=self.state.unrecovered, buyers=len(silos), cap=self.terms.share_cap
        )
        quotes = {}
        for name, value in self._contributions(silos).items():
            figures = {"contribution": value, "share": share, "p_min": p_min, "p_max": p_max}
            own = to_major(self.price(figures | {"share": 0}))
            reason = (
                f"contribution {value:.2f} (ordinary: 4) gives {own:.2f} on a scale from "
                f"{p_max:.2f} down to {p_min:.2f}, plus {share:.2f} toward the server's cost"
            )
            quotes[name] = Quote(
                figures=figures, reason=reason if self.terms.pricing else "pricing is switched off"
            )
        return quotes

    def price(self, figures: Figures) -> int:
        if self.tariff or not self.terms.pricing:
            return 0
        amount = pricing.price(
            figures["contribution"],
            p_min=max(figures["p_min"], 0),
            p_max=min(figures["p_max"], self.terms.p_max),
            kappa=self.terms.kappa,
            share=min(figures["share"], self.terms.share_cap),
        )
        return to_minor(amount)

    def catch_up(self) -> int:
        """A missed round costs what it would with no contribution, so waiting never pays."""
        if self.tariff or not self.terms.pricing:
            return 0
        return to_minor(self.terms.p_max + self.terms.share_cap)

    def review(self, evidence: Evidence, rng: np.random.Generator) -> Mapping[str, Assessment]:
        state = self.state
        if state.sketch_seed is None:
            state.sketch_seed = int(rng.integers(2**62))
        sketches = {name: sketch(u.vector, state.sketch_seed) for name, u in evidence.live.items()}
        answers = {name: sketch(u.vector, state.sketch_seed) for name, u in evidence.audits.items()}
        screening = Screening(evidence, state, self.terms)
        screening.take_first_answers(answers)
        scales = dict.fromkeys(evidence.live, 1.0)
        if self.terms.confidence:
            scales = clipped(evidence, state, clip=self.terms.clip)
        readings = self._read(evidence, sketches, scales)
        screening.hold_trials(answers, readings)
        if self.terms.confidence:
            dossiers = {name: state.dossier(name) for name in scales}
            scales |= {name: 0.0 for name, d in dossiers.items() if d.suspension or d.grounds}
        for name in sorted(readings.keys() | (evidence.malformed.keys() & evidence.bought.keys())):
            note_work(state.dossier(name), readings[name] if scales.get(name) else None)
        verdicts = {n: self._verdict(n, screening, evidence.observing) for n in evidence.silos}

        credits: Mapping[str, Credit] = {}
        if self.tariff:
            state.credits.update(
                evidence,
                scales=scales,
                novelty={
                    name: novelty(r) * self._credited(name, r) for name, r in readings.items()
                },
                suspended={name for name, (suspended, _) in verdicts.items() if suspended},
                chance=rng.random(),
            )
            credits = state.credits.credits(evidence.silos, self.terms)
            contributions = {name: credit.value for name, credit in credits.items()}
        else:
            state.unrecovered -= sum(to_minor(sale["share"]) for sale in evidence.bought.values())
            contributions = self._contributions(list(evidence.silos.values()))

        assessments = {}
        for name, value in contributions.items():
            dossier, scale = state.dossier(name), scales.get(name, 1.0)
            suspended, verdict = verdicts[name]
            reasons = [verdict]
            if self.tariff and name in readings and self._credited(name, readings[name]) < 1:
                reasons.append(
                    f"its work counts at {dossier.credited:.0%}, as its updates have had "
                    f"{readings[name].norm:.0%} of the typical norm, and were as short at first"
                )
            if 0 < scale < 1:
                reasons.append(
                    f"its update was far longer than the others', and cut to {scale:.0%}"
                )
            assessments[name] = Assessment(
                suspended=suspended,
                contribution=0.0 if suspended else value,
                scale=0.0 if suspended else scale,
                credit=credits.get(name),
                figures={
                    "confidence": dossier.confidence(self.terms.decay),
                    **screening.figures[name],
                },
                reason="; ".join(filter(None, reasons)),
            )
        return assessments

    def settle(self, step: Vector, cost: int) -> None:
        self.state.unrecovered += cost
        if 0 < np.linalg.norm(step) < np.inf and self.state.sketch_seed is not None:
            steps = [*self.state.recent_steps, sketch(step, self.state.sketch_seed)]
            self.state.recent_steps = steps[-STEPS_KEPT:]

    def set_standing(self, name: str, *, suspended: bool, reason: str) -> None:
        dossier = self.state.dossier(name)
        if suspended:
            standing.suspend(dossier, reason, round_number=0)
        else:
            standing.restore(dossier)
            self.state.credits.excuse(name)
            # Its data may really have changed, so its next audit sets a new baseline.
            standing.rebase(dossier, None)
            dossier.excused = True
        dossier.verdict = reason

    def carry_over(self, earlier: str, name: str) -> None:
        self.state.credits.carry_over(earlier, name)

    def _credited(self, name: str, reading: Reading) -> float:
        """One that may be lazy, or only balanced, counts for less while its updates are short."""
        short = self.terms.confidence and reading.norm < self.terms.own_margin
        return self.state.dossier(name).credited if short else 1.0

    def _verdict(self, name: str, screening: Screening, observing: bool) -> tuple[bool, str]:
        """Return whether a silo is suspended, and why it is in doubt."""
        dossier = self.state.dossier(name)
        if not self.terms.confidence:
            return False, ""
        if dossier.suspension:
            return True, dossier.verdict
        if dossier.grounds:
            # When observing, no audit will come to settle it, so one strike stands for the verdict.
            fate = "would be" if observing else "is"
            return observing, f"its update {fate} withheld, as {dossier.grounds}"
        if observing and (suspicions := screening.suspicions(name)):
            return False, f"it would be audited, as {suspicions}"
        return False, dossier.verdict

    def _contributions(self, silos: Sequence[Silo]) -> dict[str, float]:
        usual_cost = median(silo.agreed_cost for silo in silos)
        return {
            silo.name: contribution(
                self.state.dossier(silo.name),
                relative_cost=silo.agreed_cost / usual_cost,
                terms=self.terms,
            )
            for silo in silos
        }

    def _read(
        self, evidence: Evidence, sketches: Mapping[str, Vector], scales: Mapping[str, float]
    ) -> dict[str, Reading]:
        valued = {
            name: update.vector if scales[name] == 1 else scales[name] * update.vector
            for name, update in evidence.live.items()
            if update.norm > evidence.rounding
        }
        benefits = standard_benefits(evidence.current, valued)
        return read(evidence, sketches, benefits, self.state, far_below=self.terms.far_margin)
