"""Stage 2, confidence: who is audited and when, and the ladder of one round out, suspension and
the way back."""

import math
from collections.abc import Iterable

from fmfl_flower.mechanism.protocol import Action, Admission
from fmfl_flower.mechanism.verified.dossier import Dossier, Stage, Trend
from fmfl_flower.mechanism.verified.signals import SIGNALS
from fmfl_flower.mechanism.verified.terms import VerifiedTerms

# A routine audit falls at random within a span that grows with each one passed.
SHORTEST_GAP, SPAN_PER_PASS, LONGEST_SPAN = 5, 20, 80
NEAR_MISS = 0.6  # of the limit; the next audit then comes soon
FORGIVENESS = 0.7  # what is left of a suspicion after a round without its signal
STALE_ROUNDS = 3
PASSES_TO_RETURN, FIRST_WAIT, LONGEST_WAIT = 2, 2, 16

# A sequential test of missing half the rounds against missing a tenth. An outage counts for
# three rounds at most, and it takes three to make a pattern.
MISSED, PRESENT = math.log(0.5 / 0.1), math.log(0.5 / 0.9)
LONGEST_GAP, FEWEST_GAPS, TRUANT = 3, 3, math.log(1000)


def admit(dossier: Dossier, round_number: int, chance: float, terms: VerifiedTerms) -> Admission:
    """Decide a silo's round. `chance` is a secret draw from [0, 1)."""
    since = round_number - dossier.last_audit
    if dossier.stage is Stage.SUSPENDED:
        if dossier.passes or since >= dossier.wait:
            return Admission(Action.AUDIT, "audited, to requalify")
        return Admission(Action.BAR)
    if dossier.stage is Stage.RETEST:
        return Admission(Action.AUDIT, "second audit")
    confidence = dossier.confidence(terms.decay)
    if confidence < terms.threshold:
        why = _grounds(dossier)
        return Admission(Action.AUDIT, f"audited at confidence {confidence:.2f}, as {why}")
    span = min(SPAN_PER_PASS * (1 + dossier.passes), LONGEST_SPAN) * dossier.capability**2
    if since >= SHORTEST_GAP and chance * (span - since) < 1:
        return Admission(Action.AUDIT, "routine audit")
    return Admission()


def foresee(dossier: Dossier, terms: VerifiedTerms) -> tuple[bool, str]:
    """Return whether a silo that is only observed would be kept out, and why it is in doubt."""
    if dossier.stage is not Stage.TRUSTED:
        return True, dossier.verdict
    if dossier.confidence(terms.decay) < terms.threshold:
        return False, f"it would be audited, as {_grounds(dossier)}"
    return False, ""


def _grounds(dossier: Dossier) -> str:
    grounds = [s.meaning for s in SIGNALS if dossier.suspicion.get(s.name, 0) > 0.25]
    return " and ".join(grounds) or "it has sent nothing usable of late"


def note_alarms(dossier: Dossier, raised: Iterable[str]) -> None:
    """Suspicion builds while a signal lasts, by as much as that signal is still believed."""
    raised = set(raised)
    for name in sorted(raised | dossier.suspicion.keys()):
        level = dossier.suspicion.get(name, 0.0)
        alarm = dossier.credence.get(name, 1.0)
        dossier.suspicion[name] = level + alarm if name in raised else level * FORGIVENESS


def note_staleness(dossier: Dossier, *, stale: bool, round_number: int) -> None:
    """Sending no update, or the same one, needs no audit: passing audits would not excuse it."""
    dossier.empty_rounds = dossier.empty_rounds + 1 if stale else 0
    if dossier.empty_rounds >= STALE_ROUNDS:
        why = f"it sent no new, usable update in {STALE_ROUNDS} rounds running"
        suspend(dossier, why, round_number)


def note_attendance(dossier: Dossier, *, present: bool, round_number: int) -> None:
    if present:
        dossier.away = 0
        dossier.truancy = max(0.0, dossier.truancy + PRESENT)
        dossier.gaps = dossier.gaps if dossier.truancy else 0
        return
    dossier.away += 1
    dossier.gaps += dossier.away == 1
    if dossier.stage is Stage.SUSPENDED:
        dossier.passes = 0
    elif dossier.away <= LONGEST_GAP:
        dossier.truancy += MISSED
        if dossier.truancy > TRUANT and dossier.gaps >= FEWEST_GAPS:
            why = f"it comes and goes: {dossier.gaps} absences in close succession"
            suspend(dossier, why, round_number)
            # It has to show that it can stay for longer than it used to.
            dossier.passes_needed *= 3


def pass_audit(dossier: Dossier, *, closeness: float, round_number: int) -> None:
    """`closeness` is how near the answer came to the limit, from 0 to 1."""
    dossier.last_audit, dossier.passes = round_number, dossier.passes + 1
    if dossier.stage is Stage.SUSPENDED:
        if dossier.passes < dossier.passes_needed:
            return
        dossier.verdict = f"requalified in round {round_number} by {dossier.passes} audits in a row"
        dossier.passes = 0
    elif dossier.stage is Stage.RETEST:
        dossier.verdict = ""
    elif closeness <= NEAR_MISS:
        # A signal that accused a silo wrongly counts for less against it from now on.
        for name, level in dossier.suspicion.items():
            if level > 0.5:
                dossier.credence[name] = dossier.credence.get(name, 1.0) / 3
    restore(dossier)
    dossier.capability = 1 - closeness**2 / 2
    if closeness > NEAR_MISS:
        dossier.passes = 0


def fail_audit(dossier: Dossier, accusation: str, round_number: int) -> None:
    dossier.last_audit, dossier.passes, dossier.capability = round_number, 0, 0.0
    if dossier.stage is Stage.TRUSTED:
        dossier.stage = Stage.RETEST
        dossier.verdict = f"failed an audit in round {round_number}: {accusation}"
    elif dossier.stage is Stage.RETEST:
        suspend(dossier, f"it failed two audits running, as {accusation}", round_number)
    else:
        dossier.wait = min(2 * dossier.wait, LONGEST_WAIT)


def suspend(dossier: Dossier, why: str, round_number: int) -> None:
    dossier.stage = Stage.SUSPENDED
    dossier.verdict = f"suspended in round {round_number}: {why}"
    dossier.last_audit, dossier.passes, dossier.capability = round_number, 0, 0.0
    # Each relapse doubles the way back.
    dossier.passes_needed = PASSES_TO_RETURN * 2**dossier.suspensions
    dossier.wait = FIRST_WAIT * 2**dossier.suspensions
    dossier.suspensions += 1


def restore(dossier: Dossier) -> None:
    if dossier.stage is Stage.SUSPENDED:
        dossier.truancy, dossier.gaps, dossier.empty_rounds = 0.0, 0, 0
        dossier.effort = Trend()
    dossier.stage, dossier.capability = Stage.TRUSTED, 1.0
    dossier.suspicion = {}
    for trend in (dossier.effort, dossier.jitter):
        trend.cleared = trend.mean
