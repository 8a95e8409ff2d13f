"""Naming what differs between two records."""

from collections.abc import Iterator
from typing import Any

from fmfl_flower.ledger.records import Opening


def differences(first: Any, second: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted path of each value that differs between two JSON values, and both sides."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in sorted(first.keys() | second.keys()):
            yield from differences(first.get(key), second.get(key), f"{path}.{key}")
    elif first != second:
        yield path[1:], first, second


def incompatibilities(recorded: Opening, given: Opening) -> list[str]:
    """Say why `given` cannot continue the run that `recorded` opened. More silos may enrol."""
    both = recorded.enrolments.keys() & given.enrolments.keys()
    before, now = (opening.model_dump(mode="json") for opening in (recorded, given))
    for fields in (before, now):
        del fields["start_hash"]
        fields["enrolments"] = {name: fields["enrolments"][name] for name in both}
    return [
        f"{path.removeprefix('settings.')} was {was!r} and is now {is_now!r}"
        for path, was, is_now in differences(before, now)
    ]
