"""How a rule reports that it is broken."""

import math

from fmfl_flower.mechanism.terms import to_major

SLACK = 1e-7  # figures that were worked out again may differ in their last digits


class Breach(Exception):
    """A record breaks a rule. Whoever reads the records adds which entry it is in."""


def money(minor: int) -> str:
    return f"{to_major(minor):.2f}"


def alike(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=SLACK, abs_tol=SLACK)


def require_within(what: str, value: float, low: float, high: float, *, source: str) -> None:
    if not (low <= value <= high or alike(value, low) or alike(value, high)):
        right = f"{low:g}" if low == high else f"{low:g} to {high:g}"
        raise Breach(f"has {what} of {value:g}, where by {source} it is {right}")


def require_equal(what: str, value: float, right: float, *, source: str) -> None:
    require_within(what, value, right, right, source=source)
