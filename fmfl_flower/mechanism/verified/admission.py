"""Who is audited in a round: suspects and their controls beside their work, the suspended alone."""

from collections.abc import Mapping, Sequence

from fmfl_flower.mechanism.protocol import Action, Admission
from fmfl_flower.mechanism.verified.audit import FEWEST_CONTROLS, FRESH, LONGEST_WAIT, Controls
from fmfl_flower.mechanism.verified.dossier import Case, Dossier, VerifiedState
from fmfl_flower.mechanism.verified.signals import SIGNALS
from fmfl_flower.mechanism.verified.terms import VerifiedTerms

BACK_OFF = 4  # the wait for the next audit grows by this, unless this one gives cause
CONTROL = Admission(reason="also audited, as a control", audit=True)


def admit(
    round_number: int, names: Sequence[str], state: VerifiedState, terms: VerifiedTerms
) -> dict[str, Admission]:
    dossiers = {name: state.dossier(name) for name in names}
    admissions = {}
    # The eldest first, as controls that can speak for it can speak for all.
    for name, dossier in sorted(dossiers.items(), key=lambda item: -item[1].age):
        if suspension := dossier.suspension:
            due = suspension.passes or round_number - suspension.last_audit >= suspension.wait
            retry = Admission(Action.AUDIT, "audited, to requalify")
            admissions[name] = retry if due else Admission(Action.BAR)
        elif dossier.baseline is None:
            admissions[name] = Admission(reason="also audited, for a new baseline", audit=True)
        elif cases := _cases_due(dossier, terms):
            if any(case.needs_controls for case in cases.values()):
                on_record = Controls.among(state.dossiers, age=dossier.age + 1)
                called = _call_controls(name, on_record, dossiers, wanted=terms.controls)
                admissions = dict.fromkeys(called, CONTROL) | admissions
                unsettled = len({*called, *on_record.fresh}) < FEWEST_CONTROLS
                if unsettled and all(case.needs_controls for case in cases.values()):
                    continue  # nothing could come of it
            why = f"as its work looked worse (signals: {', '.join(cases)})"
            reason = f"also audited, {why if terms.prescreening else 'in its turn'}"
            admissions[name] = Admission(reason=reason, audit=True)
            for case in cases.values():
                case.wait = min(BACK_OFF * case.wait, LONGEST_WAIT)
                case.due = dossier.age + case.wait
    return admissions


def _cases_due(dossier: Dossier, terms: VerifiedTerms) -> dict[str, Case]:
    urgent = dossier.confidence(terms.decay) < terms.threshold
    cases = {signal.name: dossier.case(signal.name) for signal in SIGNALS}
    return {
        name: case
        for name, case in cases.items()
        if case.suspected or (not terms.prescreening and not case.cleared)
        if dossier.age >= case.due or (urgent and case.evidence > 1)
    }


def _call_controls(
    suspect: str, on_record: Controls, dossiers: Mapping[str, Dossier], *, wanted: int
) -> list[str]:
    """Return the silos to audit so that there are enough fresh controls, some of them twice."""
    able = [
        name
        for name, dossier in dossiers.items()
        if name != suspect and dossier.baseline and dossier.is_beyond_suspicion
        if dossier.age + 1 >= on_record.age - FRESH
    ]
    fresh = [name for name in able if name in on_record.fresh]
    # New ones show more of how silos differ, and the most ordinary are the least likely to cheat.
    others = sorted(
        (name for name in able if name not in fresh),
        key=lambda name: (name in on_record.answers, abs(dossiers[name].live.effort.mean)),
    )
    again = fresh[:wanted] if len(on_record.drifts) < FEWEST_CONTROLS else []
    return again + others[: max(0, wanted - len(on_record.fresh))]
