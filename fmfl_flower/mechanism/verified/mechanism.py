"""The four stages, joined. Cheap signals raise suspicion; a controlled re-test decides."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np

from fmfl_flower.mechanism.evidence import Evidence, Figures, Silo, Vector
from fmfl_flower.mechanism.protocol import Action, Admission, Assessment, Mechanism, Quote
from fmfl_flower.mechanism.settlement import Credit, Tariff
from fmfl_flower.mechanism.terms import to_major, to_minor
from fmfl_flower.mechanism.verified import pricing, standing
from fmfl_flower.mechanism.verified.audit import WITNESSES, examine, fresh_witnesses
from fmfl_flower.mechanism.verified.checks import CHECKS
from fmfl_flower.mechanism.verified.cohort import Lengths
from fmfl_flower.mechanism.verified.contribution import (
    contribution,
    note_work,
    novelty,
    standard_benefits,
)
from fmfl_flower.mechanism.verified.dossier import MEMORY, Baseline, Stage, VerifiedState
from fmfl_flower.mechanism.verified.signals import SIGNALS, Reading, read
from fmfl_flower.mechanism.verified.sketches import sketch
from fmfl_flower.mechanism.verified.terms import BY_VALUE, PER_ROUND, VerifiedTerms

STEPS_KEPT = 4
LONGEST_UPDATE = 3  # times the length of a long but ordinary one

Findings = defaultdict[str, dict[str, float]]


class Verified(Mechanism):
    name = "verified"
    reads_claims = False

    terms: VerifiedTerms
    state: VerifiedState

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
        dossiers = {silo.name: self.state.dossier(silo.name) for silo in silos}
        admissions = {
            name: standing.admit(dossier, round_number, rng.random(), self.terms)
            for name, dossier in dossiers.items()
        }
        if any(d.stage is Stage.RETEST and d.needs_controls for d in dossiers.values()):
            # Before anyone is suspended, the keenest silos show whether all have changed alike.
            served = [n for n, a in admissions.items() if a.action is Action.SERVE]
            served.sort(key=lambda name: -dossiers[name].effort.mean)
            for name in served[: max(0, WITNESSES - fresh_witnesses(self.state, round_number))]:
                admissions[name] = Admission(Action.AUDIT, "audited as a control")
        return admissions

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
        updates = {**evidence.live, **evidence.audits}
        sketches = {name: sketch(u.vector, state.sketch_seed) for name, u in updates.items()}
        findings: Findings = defaultdict(dict)
        if evidence.audits:
            self._judge_audits(evidence, sketches, findings)
        scales = self._scales(evidence)
        readings = self._watch_live_updates(evidence, sketches, scales, findings)
        self._take_attendance(evidence)
        verdicts = {name: self._verdict(name, evidence.observing) for name in evidence.silos}

        credits: Mapping[str, Credit] = {}
        if self.tariff:
            state.credits.update(
                evidence,
                scales=scales,
                novelty={name: novelty(reading) for name, reading in readings.items()},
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
            if 0 < scale < 1:
                reasons.append(
                    f"its update was far longer than the others', and cut to {scale:.0%}"
                )
            assessments[name] = Assessment(
                suspended=suspended,
                contribution=0.0 if suspended else value,
                scale=0.0 if suspended else scale,
                credit=credits.get(name),
                figures={"confidence": dossier.confidence(self.terms.decay), **findings[name]},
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
            dossier.baseline, dossier.excused = None, True
        dossier.verdict = reason

    def carry_over(self, earlier: str, name: str) -> None:
        self.state.credits.carry_over(earlier, name)

    def _verdict(self, name: str, observing: bool) -> tuple[bool, str]:
        """Return whether a silo is suspended, and why it is in doubt."""
        dossier = self.state.dossier(name)
        if not self.terms.confidence:
            return False, ""
        if observing:
            return standing.foresee(dossier, self.terms)
        return dossier.stage is Stage.SUSPENDED, dossier.verdict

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

    def _judge_audits(
        self, evidence: Evidence, sketches: Mapping[str, Vector], findings: Findings
    ) -> None:
        for name, exam in examine(evidence, sketches, self.state, delta=self.terms.delta).items():
            dossier = self.state.dossiers[name]
            failed = [(check, text) for check in CHECKS if (text := check.accuse(exam))]
            findings[name] |= exam.figures() | {f"failed.{check.name}": 1 for check, _ in failed}
            if failed:
                check, accusation = failed[0]
                dossier.needs_controls = check.controlled and evidence.round > 1
                standing.fail_audit(dossier, accusation, evidence.round)
                continue
            if dossier.baseline is None:
                dossier.baseline = Baseline(norm=exam.norm, sketch=sketches[name])
            elif exam.likeness and dossier.baseline.scatter is None:
                dossier.baseline.scatter = exam.likeness.scatter
                dossier.baseline.cosine = exam.likeness.cosine
            standing.pass_audit(dossier, closeness=exam.closeness, round_number=evidence.round)
            if exam.likeness is None and dossier.stage is Stage.TRUSTED:
                dossier.passes = 0  # nothing has been compared with this baseline yet

    def _scales(self, evidence: Evidence) -> dict[str, float]:
        """Withhold the updates of silos in doubt, and cut overlong ones, in the same round."""
        if not self.terms.confidence:
            return dict.fromkeys(evidence.live, 1.0)
        norms = {
            name: update.norm
            for name, update in evidence.live.items()
            if self.state.dossier(name).stage is Stage.TRUSTED and update.norm > evidence.rounding
        }
        sizes = {name: evidence.silos[name].weight or 1.0 for name in norms}
        lengths = Lengths(norms, sizes, self.terms.delta)
        scales = dict.fromkeys(evidence.live, 0.0)
        for name, norm in norms.items():
            scales[name] = min(1.0, LONGEST_UPDATE * lengths.long(sizes[name]) / norm)
        return scales

    def _watch_live_updates(
        self,
        evidence: Evidence,
        sketches: Mapping[str, Vector],
        scales: Mapping[str, float],
        findings: Findings,
    ) -> dict[str, Reading]:
        valued = {
            name: update.vector if scales[name] == 1 else scales[name] * update.vector
            for name, update in evidence.live.items()
            if scales[name] and self.terms.contribution
        }
        benefits = standard_benefits(evidence.current, valued)
        readings = read(evidence, sketches, benefits, self.state, delta=self.terms.delta)
        for name in sorted(readings.keys() | (evidence.malformed.keys() & evidence.bought.keys())):
            dossier, reading = self.state.dossier(name), readings.get(name)
            note_work(dossier, reading if scales.get(name) else None)
            raised = [s.name for s in SIGNALS if s.raised(reading)] if reading else ["stale"]
            findings[name] |= reading.figures() if reading else {}
            if self.terms.prescreening and dossier.stage is Stage.TRUSTED:
                findings[name] |= {f"raised.{signal}": 1 for signal in raised}
                standing.note_alarms(dossier, raised)
                standing.note_staleness(
                    dossier, stale="stale" in raised, round_number=evidence.round
                )
        for name in sorted(evidence.malformed.keys() - evidence.bought.keys()):
            accusation = f"its reply was unusable ({evidence.malformed[name]})"
            standing.fail_audit(self.state.dossier(name), accusation, evidence.round)
        return readings

    def _take_attendance(self, evidence: Evidence) -> None:
        heard = evidence.live.keys() | evidence.audits.keys() | evidence.malformed.keys()
        for name in sorted(heard | evidence.absent | evidence.declined):
            dossier = self.state.dossier(name)
            dossier.missed = dossier.missed * (1 - MEMORY) + (name not in heard)
            # Declining a price is no offence. It is the bill that keeps it from paying off.
            if name not in evidence.declined:
                standing.note_attendance(
                    dossier, present=name in heard, round_number=evidence.round
                )
