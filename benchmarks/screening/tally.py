"""Counting what became of the honest silos and the cheaters."""

from collections import Counter, defaultdict

from fmfl_flower.ledger.records import Event, Status
from fmfl_flower.simulation.behaviours import BEHAVIOURS


def tally(rounds, behaviours):
    """Return a finished run's counts, which add up across runs. `behaviours` is by silo."""
    counts, stories = Counter(runs=1), defaultdict(list)
    for entry in rounds:
        for line in entry.lines:
            stories[line.silo].append(line)
    for silo, lines in stories.items():
        behaviour, status = behaviours[silo], lines[-1].status
        if BEHAVIOURS[behaviour].cheats:
            out = status is Status.SUSPENDED
            counts.update({"cheaters": 1, "cheaters out": out, f"missed {behaviour}": not out})
            continue
        counts.update({"honest": 1, "honest kept": status is Status.ACTIVE})
        if behaviour == "reformer":
            continue
        counts["ever suspended"] += any(line.status is Status.SUSPENDED for line in lines)
        for line in lines:
            counts["audits"] += (
                "audit.length" in line.figures and line.event is not Event.FIRST_CONTACT
            )
            counts["turns"] += line.event in (Event.AUDITED, Event.SERVED, Event.FIRST_CONTACT)
            counts["withheld"] += "is withheld" in line.reason and line.reply.is_sound
    return counts


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)


def print_screening(totals):
    rows = [
        (
            name,
            counts["runs"],
            f"{counts['honest kept']} of {counts['honest']}",
            counts["ever suspended"],
            f"{counts['cheaters out']} of {counts['cheaters']}",
            f"{counts['audits'] / counts['turns']:.1%}",
            f"{counts['withheld'] / counts['turns']:.2%}",
            ", ".join(
                f"{n} {key[7:]}" for key, n in counts.items() if key.startswith("missed") and n
            ),
        )
        for name, counts in totals.items()
    ]
    header = [
        "Runs",
        "Honest kept",
        "Ever suspended",
        "Cheaters out",
        "Audits",
        "Withheld",
        "Missed",
    ]
    print_table(["Scenario", *header], rows)
