"""Suspension, and the way back."""

from fmfl_flower.mechanism.verified.attendance import SIGNAL as ABSENCE
from fmfl_flower.mechanism.verified.audit import LONGEST_WAIT
from fmfl_flower.mechanism.verified.dossier import Baseline, Dossier, LiveWork, Suspension
from fmfl_flower.mechanism.verified.sequential import LONGEST_SPELL

PASSES_TO_RETURN, FIRST_WAIT = 2, 2


def suspend(dossier: Dossier, why: str, round_number: int, *, signal: str = "") -> None:
    # It has to show that it can stay for longer than it used to.
    passes = PASSES_TO_RETURN + (LONGEST_SPELL if signal == ABSENCE else 0)
    relapses = 2**dossier.suspensions  # each doubles the way back
    dossier.suspension = Suspension(
        signal=signal,
        last_audit=round_number,
        wait=FIRST_WAIT * relapses,
        passes_needed=passes * relapses,
    )
    dossier.suspensions += 1
    dossier.verdict = f"suspended in round {round_number}: {why}"


def note_retry(dossier: Dossier, *, passed: bool, round_number: int) -> None:
    suspension = dossier.suspension
    assert suspension is not None
    suspension.last_audit = round_number
    suspension.passes = suspension.passes + 1 if passed else 0
    if not passed:
        suspension.wait = min(2 * suspension.wait, LONGEST_WAIT)
    elif suspension.passes >= suspension.passes_needed:
        restore(dossier)
        audits = suspension.passes
        dossier.verdict = f"requalified in round {round_number} by {audits} audits in a row"


def restore(dossier: Dossier) -> None:
    """Begin the test anew."""
    dossier.suspension = dossier.answer = None
    dossier.cases, dossier.doubt = {}, 0.0
    dossier.attendance, dossier.earlier_arrivals = [], 0
    dossier.live.previous = None


def rebase(dossier: Dossier, baseline: Baseline | None) -> None:
    """Compare it with another answer from now on. It still cannot send an old update again."""
    dossier.baseline, dossier.live = baseline, LiveWork(prints=dossier.live.prints)
