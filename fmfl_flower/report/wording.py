"""Amounts, counts and lists as people write them."""

from collections.abc import Sequence
from decimal import Decimal

from fmfl_flower.mechanism.terms import MINOR_UNITS


def exact(minor: int) -> Decimal:
    """Return minor units as currency with two decimals, without passing through a float."""
    return Decimal(minor * 100 // MINOR_UNITS).scaleb(-2)


def money(minor: int) -> str:
    return f"{exact(minor):,}".replace("-", "−")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def spans(rounds: Sequence[int], most: int = 6) -> str:
    """Return ascending round numbers as "rounds 2–5, 9", cut short after `most` stretches."""
    members = set(rounds)
    firsts = [number for number in rounds if number - 1 not in members]
    lasts = [number for number in rounds if number + 1 not in members]
    parts = [f"{a}–{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)]
    more = f" and {sum(n > lasts[most - 1] for n in rounds)} more" if len(parts) > most else ""
    return f"round{'s' * (len(rounds) > 1)} {', '.join(parts[:most])}{more}"


def sentence(text: str) -> str:
    return text if text.endswith((".", "!", "?")) else f"{text}."


def inert(cell: object) -> object:
    """Keep a spreadsheet from taking text for a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell
