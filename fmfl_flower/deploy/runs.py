"""A federation's runs, numbered from 1, and the standing that each hands to the next."""

from collections.abc import Mapping
from pathlib import Path

from fmfl_flower.deploy.roster import Roster
from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.acts import next_enrolments
from fmfl_flower.ledger.reading import read_accounts
from fmfl_flower.ledger.records import Enrolment
from fmfl_flower.ledger.store import holds_run


def runs_in(folder: Path) -> list[Path]:
    """Return the runs' folders, oldest first. One that has lost its ledger keeps its number."""
    runs = (run for run in folder.glob("run-*") if run.name[4:].isdecimal() and any(run.glob("*")))
    return sorted(runs, key=_number)


def choose_run(folder: Path, *, resume: bool) -> Path:
    runs = runs_in(folder)
    if not resume:
        return folder / f"run-{_number(runs[-1]) + 1 if runs else 1}"
    if not runs:
        raise FmflError("There is no run to resume.")
    if not holds_run(runs[-1]):
        raise FmflError(f"There is no run to resume: the ledger in {runs[-1]} is missing or empty.")
    return runs[-1]


def standings_before(run: Path) -> dict[str, Enrolment]:
    """Return how each silo stood at the end of the last earlier run that it was in."""
    standings: dict[str, Enrolment] = {}
    for earlier in runs_in(run.parent):
        if _number(earlier) < _number(run) and holds_run(earlier):
            standings |= next_enrolments(earlier)
    return standings


def on_record(run: Path) -> dict[str, Enrolment]:
    """Return the enrolments that a resumed run is bound to."""
    return read_accounts(run).opening.enrolments if holds_run(run) else {}


def enrol(roster: Roster, standings: Mapping[str, Enrolment]) -> dict[str, Enrolment]:
    """Return the members' enrolments, each with the suspension that it carries.

    The signing key is not carried. A silo that has lost its volume signs with a new one, and its
    node key already shows who it is.
    """
    return {
        name: member.enrolment.model_copy(
            update={"suspended_because": standings.get(name, Enrolment()).suspended_because}
        )
        for name, member in roster.silos.items()
    }


def _number(run: Path) -> int:
    return int(run.name.removeprefix("run-"))
