"""The one signal that needs no audit: coming and going by a timetable."""

from collections.abc import Mapping

import numpy as np

from fmfl_flower.mechanism.evidence import Evidence
from fmfl_flower.mechanism.verified.dossier import MEMORY, Dossier
from fmfl_flower.mechanism.verified.sequential import arrivals, timetable_evidence

SIGNAL = "timetable"
ROUNDS_KEPT = 48


def take(evidence: Evidence, dossiers: Mapping[str, Dossier]) -> dict[str, str]:
    """Note who answered, and return the grounds against each silo whose evidence has grown."""
    heard = evidence.live.keys() | evidence.audits.keys() | evidence.malformed.keys()
    grounds = {}
    for name in sorted(heard | evidence.absent | evidence.declined):
        dossier, present = dossiers[name], name in heard
        dossier.missed = dossier.missed * (1 - MEMORY) + (not present)
        # Declining a price is no offence. It is the bill that keeps it from paying off.
        if name in evidence.declined:
            continue
        dossier.away = 0 if present else dossier.away + 1
        if dossier.suspension:
            dossier.suspension.passes *= present
        # When most silos fail, the fault is not theirs.
        elif len(heard) >= len(evidence.absent) and (
            text := _note(dossier, evidence.round if present else -evidence.round)
        ):
            grounds[name] = text
    return grounds


def _note(dossier: Dossier, mark: int) -> str:
    marks = np.array([*dossier.attendance, mark])
    absent = marks < 0
    if marks.size > ROUNDS_KEPT:
        # Forget whole visits, so that each later one keeps its number.
        starts = arrivals(absent)
        cut = starts[starts > 0].min(initial=marks.size - 1)
        dossier.earlier_arrivals += int(np.sum(starts < cut))
        marks, absent = marks[cut:], absent[cut:]
    dossier.attendance = marks.tolist()
    if not absent.any():
        return ""
    case = dossier.case(SIGNAL)
    before = case.evidence
    case.evidence = timetable_evidence(
        np.abs(marks), absent, earlier_arrivals=dossier.earlier_arrivals
    )
    if case.evidence <= before:
        return ""
    return f"it comes and goes by a timetable, and has missed {absent.sum()} of {marks.size} rounds"
