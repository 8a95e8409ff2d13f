"""A federation's runs, numbered from 1, and the standing that each hands to the next."""

from collections.abc import Mapping
from pathlib import Path

from fmfl_flower.app.folder import LEDGER
from fmfl_flower.deploy.roster import Roster
from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.acts import next_enrolments
from fmfl_flower.ledger.reading import read_accounts
from fmfl_flower.ledger.records import Enrolment


def runs_in(folder: Path) -> list[Path]:
    """Return the runs that have a ledger, oldest first."""
    runs = (ledger.parent for ledger in folder.glob(f"run-*/{LEDGER}"))
    return sorted((run for run in runs if run.name[4:].isdecimal()), key=_number)


def choose_run(folder: Path, *, resume: bool) -> Path:
    runs = runs_in(folder)
    if not resume:
        return folder / f"run-{_number(runs[-1]) + 1 if runs else 1}"
    if not runs:
        raise FmflError("There is no run to resume.")
    return runs[-1]


def standings_before(run: Path) -> dict[str, Enrolment]:
    """Return how each silo stood at the end of the last earlier run that it was in."""
    standings: dict[str, Enrolment] = {}
    for earlier in runs_in(run.parent):
        if _number(earlier) < _number(run):
            standings |= next_enrolments(earlier)
    return standings


def on_record(run: Path) -> dict[str, Enrolment]:
    """Return the enrolments that a resumed run is bound to."""
    if not (run / LEDGER).exists() or not (accounts := read_accounts(run)).entries:
        return {}
    return accounts.opening.enrolments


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
