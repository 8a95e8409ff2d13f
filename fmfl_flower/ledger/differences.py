"""Naming what differs between two records."""

from collections.abc import Iterator
from typing import Any

from fmfl_flower.ledger.records import Opening

# The settings that are on record for the reader alone, and may change when a run resumes.
INFORMATIVE = ("libraries",)
# The tables whose keys users choose. There a further key is a change, and not a new setting.
USERS_TABLES = ("cheaters", "data.silos")


def differences(first: Any, second: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted path of each value that differs between two JSON values, and both sides."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in sorted(first.keys() | second.keys()):
            yield from differences(first.get(key), second.get(key), f"{path}.{key}")
    elif first != second:
        yield path[1:], first, second


def incompatibilities(recorded: Opening, given: Opening) -> list[str]:
    """Say why `given` cannot continue the run that `recorded` opened.

    More silos may enrol, and a later release may record settings that the run's own did not.
    """
    both = recorded.enrolments.keys() & given.enrolments.keys()
    before, now = (opening.model_dump(mode="json") for opening in (recorded, given))
    for fields in (before, now):
        del fields["start_hash"], fields["tariff"]  # the tariff follows from the terms
        fields["enrolments"] = {name: fields["enrolments"][name] for name in both}
        for key in INFORMATIVE:
            fields["settings"].pop(key, None)
    now["settings"] = _known_to(before["settings"], now["settings"])
    return [
        f"{path.removeprefix('settings.')} was {was!r} and is now {is_now!r}"
        for path, was, is_now in differences(before, now)
    ]


def _known_to(recorded: Any, given: Any, path: str = "") -> Any:
    """Return the given settings without those that the record lacks."""
    if not (isinstance(recorded, dict) and isinstance(given, dict)) or path[1:] in USERS_TABLES:
        return given
    return {
        key: _known_to(recorded[key], value, f"{path}.{key}")
        for key, value in given.items()
        if key in recorded
    }
