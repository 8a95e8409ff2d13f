"""Counting what became of the honest silos and the cheaters."""

from collections import Counter

from fmfl_flower.ledger.records import Event, Status


def tally(bed):
    """Return a finished run's counts, which add up across runs."""
    counts = Counter(runs=1)
    for silo in bed.silos_that(cheat=True):
        out = bed.lines(silo)[-1].status is Status.SUSPENDED
        counts.update(
            {"cheaters": 1, "cheaters out": out, f"missed {bed.behaviours[silo]}": not out}
        )
    for silo in bed.silos_that(cheat=False):
        lines = bed.lines(silo)
        counts.update({"honest": 1, "honest kept": lines[-1].status is Status.ACTIVE})
        if bed.behaviours[silo] == "reformer":
            continue
        counts["ever suspended"] += any(line.status is Status.SUSPENDED for line in lines)
        for line in lines:
            counts["audits"] += line.event is Event.AUDITED
            counts["turns"] += line.event in (Event.AUDITED, Event.SERVED, Event.FIRST_CONTACT)
            counts["answers"] += "audit.length" in line.figures
            counts["updates"] += "length" in line.figures
            counts.update(key for key in line.figures if key.startswith(("failed.", "raised.")))
    return counts
