"""Stage 2, confidence: what each trial adds to the evidence against a silo, and who is out."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property

from fmfl_flower.mechanism.evidence import Evidence, Update, Vector
from fmfl_flower.mechanism.verified import attendance, standing
from fmfl_flower.mechanism.verified.alignment import alignment
from fmfl_flower.mechanism.verified.audit import LONGEST_WAIT, Exam, FirstAnswers, note_answer
from fmfl_flower.mechanism.verified.dossier import (
    HOARDING,
    RESCALING,
    Baseline,
    Dossier,
    VerifiedState,
)
from fmfl_flower.mechanism.verified.live import Reading
from fmfl_flower.mechanism.verified.sequential import SequentialTest
from fmfl_flower.mechanism.verified.signals import EMPTY, SIGNALS, AuditedSignal, Finding
from fmfl_flower.mechanism.verified.terms import VerifiedTerms

CLEAR = 0.5  # of a tolerance; a suspended silo must be within this, or it would come and go
# Other causes put the first answer itself in doubt, so the one that requalifies takes its place.
KEEP_BASELINE = {HOARDING, RESCALING, "repeat", "harm", attendance.SIGNAL}
SIGNAL_NAMES = (*(signal.name for signal in SIGNALS), attendance.SIGNAL)


class Screening:
    """One round's trials. All that lasts is in `state`."""

    def __init__(self, evidence: Evidence, state: VerifiedState, terms: VerifiedTerms) -> None:
        self._evidence, self._terms = evidence, terms
        self._dossiers = {name: state.dossier(name) for name in evidence.silos}
        signals = len(SIGNAL_NAMES) + len(terms.signals)
        self._test = SequentialTest(level=terms.level, delta=terms.delta, signals=signals)
        # By silo, then by signal: what the live work suggests, and the grounds of each strike.
        self._suspicions: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._strikes: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self.figures: defaultdict[str, dict[str, float]] = defaultdict(dict)

    def take_first_answers(self, sketches: Mapping[str, Vector]) -> None:
        """Make a silo's first answer to the starting checkpoint its baseline."""
        for name in self._evidence.audits:
            if self._dossiers[name].baseline is None:
                self._dossiers[name].baseline = self._as_baseline(name, sketches[name])

    def hold_trials(self, sketches: Mapping[str, Vector], readings: Mapping[str, Reading]) -> None:
        """`sketches` are those of the answers to the starting checkpoint."""
        audits = self._evidence.audits
        exams = {name: self._exam(name, audits[name], sketches[name]) for name in audits}
        for name in readings.keys() | self._evidence.malformed.keys():
            self._dossiers[name].age += 1
        for name, reading in readings.items():
            self.figures[name] |= reading.figures()
        faulty = self._faulty_silos()
        for name, reading in {**readings, **dict.fromkeys(faulty, Reading(empty=True))}.items():
            self._suspect(name, reading)
        for exam in exams.values():
            if not exam.is_first:
                note_answer(exam.dossier, exam.update, exam.sketch)
        for name, exam in exams.items():
            if exam.dossier.suspension:
                self._requalify(exam)
            else:
                for signal in SIGNALS:
                    self._try(signal, exam)
            self.figures[name] |= exam.figures()
        self._try_faults(faulty)
        self._try_own_signals()
        for name, grounds in attendance.take(self._evidence, self._dossiers).items():
            self._strikes[name][attendance.SIGNAL] = grounds
        for name, dossier in self._dossiers.items():
            if not dossier.suspension:
                self._decide(name, dossier)

    def suspicions(self, name: str) -> str:
        return " and ".join(self._suspicions[name].values())

    @cached_property
    def _firsts(self) -> FirstAnswers:
        return FirstAnswers(self._evidence, self._dossiers, self._terms, self._test.z)

    def _as_baseline(self, name: str, sketch: Vector) -> Baseline:
        update, start = self._evidence.audits[name], self._evidence.start
        size = self._evidence.silos[name].size or 1.0
        found = alignment(start, update.vector, size=size) if start else None
        return Baseline(norm=update.norm, sketch=sketch, examples=update.examples, alignment=found)

    def _exam(self, name: str, update: Update, sketch: Vector) -> Exam:
        baseline = self._dossiers[name].baseline
        assert baseline is not None
        return Exam(
            name=name,
            update=update,
            sketch=sketch,
            baseline=baseline,
            evidence=self._evidence,
            dossiers=self._dossiers,
            firsts=self._firsts,
            terms=self._terms,
            z=self._test.z,
        )

    def _faulty_silos(self) -> list[str]:
        """Return the silos whose reply was unusable, unless most were: then it is the job."""
        evidence = self._evidence
        sound = evidence.live.keys() | evidence.audits.keys()
        return sorted(evidence.malformed) if len(sound) >= len(evidence.malformed) else []

    def _suspect(self, name: str, reading: Reading) -> None:
        dossier, audited = self._dossiers[name], name in self._evidence.audits
        for signal in SIGNALS:
            case = dossier.case(signal.name)
            if signal.trait and dossier.age + 1 < case.due and not (case.grounds or audited):
                continue  # nothing would follow before its next audit
            watched = not signal.trait or self._stands_out(name, signal)
            text = signal.suspect(reading, self._terms) if watched else ""
            if case.open and signal.still_suspect:
                text = text or signal.still_suspect(reading, self._terms)
            text = text if self._terms.prescreening else ""
            case.suspected = bool(text)
            if self._terms.prescreening and not text:
                case.grounds = ""
            if text:
                self._suspicions[name][signal.name] = text
                self.figures[name][f"raised.{signal.name}"] = 1

    def _stands_out(self, name: str, signal: AuditedSignal) -> bool:
        """Whether a silo's first answer was unlike its peers'. If not, that is settled for good."""
        case, first = self._dossiers[name].case(signal.name), self._dossiers[name].baseline
        if case.cleared or first is None:
            return False
        exam = self._exam(name, Update(vector=first.sketch, norm=first.norm), first.sketch)
        finding = _finding(signal, exam)
        stands_out, case.credited = finding.excess >= CLEAR, finding.credited
        case.cleared = self._firsts.most and not stands_out
        return stands_out

    def _try(self, signal: AuditedSignal, exam: Exam) -> None:
        """A strike takes both: live work that is plainly worse, and an audit that confirms it."""
        case = exam.dossier.case(signal.name)
        # Without pre-screening, the audit decides alone.
        suspected = signal.name in self._suspicions[exam.name] or not self._terms.prescreening
        if case.cleared or not (suspected or case.suspected or case.evidence or case.open):
            return
        finding = _finding(signal, exam)
        near = CLEAR if exam.controls.answers else 1  # more controls may narrow the tolerance
        case.open = finding.excess >= near
        case.needs_controls = case.open and finding.controlled
        # The nearer it came to a strike, the sooner it is audited again.
        if finding.excess > 0:
            case.wait = min(case.wait, max(1, round(LONGEST_WAIT * (1 - min(finding.excess, 1)))))
            case.due = exam.dossier.age + case.wait - 1
        strike = finding.excess >= 1
        # To skip a trial that would be a strike can only spare a silo.
        if strike and (not suspected or (finding.controlled and not exam.controls.enough)):
            return
        suspicion = self._suspicions[exam.name].get(signal.name)
        grounds = f"{suspicion}, and " if suspicion else ""
        grounds += f"{'at first contact' if exam.is_first else 'in an audit'} {finding.text}"
        self._bet(exam.name, signal.name, grounds if strike and finding.certain else "")
        if strike and not finding.certain:
            case.grounds = grounds

    def _try_faults(self, faulty: list[str]) -> None:
        """An unusable answer to the starting checkpoint is a strike if no live reply was sound."""
        evidence = self._evidence
        for name in faulty:
            beside_work = name in evidence.bought
            fault = evidence.audit_faults.get(name) if beside_work else evidence.malformed[name]
            if fault and not self._dossiers[name].suspension:
                self._bet(name, EMPTY.name, f"its replies were unusable ({fault})")
                self._dossiers[name].case(EMPTY.name).due = 0
        for name in evidence.malformed:
            if self._dossiers[name].suspension:
                standing.note_retry(self._dossiers[name], passed=False, round_number=evidence.round)

    def _try_own_signals(self) -> None:
        for signal in self._terms.signals:
            trials = signal.trials(self._evidence, z=self._test.z)
            for name in self._evidence.live:
                self._dossiers[name].case(signal.name).grounds = ""
                if name in trials and not self._dossiers[name].excused:
                    self._bet(name, signal.name, trials[name])

    def _bet(self, name: str, signal: str, grounds: str) -> None:
        """Hold a trial, which is a strike if there are grounds."""
        case = self._dossiers[name].case(signal)
        case.trials += 1
        case.grounds = grounds
        case.evidence = self._test.bet(case.evidence, trial=case.trials, strike=bool(grounds))
        if grounds:
            case.strikes += 1
            self._strikes[name][signal] = grounds
            self.figures[name][f"failed.{signal}"] = 1

    def _decide(self, name: str, dossier: Dossier) -> None:
        cases, strikes = dossier.cases, self._strikes[name]
        dossier.doubt = sum(case.evidence for case in cases.values()) / self._test.signals
        if dossier.doubt < self._test.limit or not strikes:
            return
        signal = max(strikes, key=lambda signal: cases[signal].evidence)
        case = cases[signal]
        record = f"{case.strikes} strikes in {case.trials} trials; " if case.trials else ""
        odds = f"{record}evidence {dossier.doubt:,.0f}, where {self._test.limit:,.0f} suspends"
        standing.suspend(
            dossier, f"{strikes[signal]} ({odds})", self._evidence.round, signal=signal
        )

    def _requalify(self, exam: Exam) -> None:
        """It must be well clear of what it was suspended for, and fail nothing that is plain."""
        assert exam.dossier.suspension is not None
        cause, passed = exam.dossier.suspension.signal, True
        for signal in SIGNALS:
            finding = _finding(signal, exam)
            if signal.name == cause:
                passed &= finding.excess < CLEAR
            elif not finding.controlled or cause not in SIGNAL_NAMES:
                passed &= finding.excess < 1
        standing.note_retry(exam.dossier, passed=passed, round_number=self._evidence.round)
        if not exam.dossier.suspension and cause not in KEEP_BASELINE:
            standing.rebase(exam.dossier, self._as_baseline(exam.name, exam.sketch))


def _finding(signal: AuditedSignal, exam: Exam) -> Finding:
    finding = None if signal.trait and exam.dossier.excused else signal.confirm(exam)
    if finding is None or math.isnan(finding.excess):
        return Finding(0.0, "")
    # A client's state explains any change, but no exact copy.
    changed = finding.controlled and finding.excess < math.inf and not exam.is_first
    return Finding(0.0, "") if changed and not exam.controls.stateless else finding
