"""Amounts, scores, counts and lists as people write them."""

import re
from collections.abc import Sequence
from decimal import Decimal

from fmfl_flower.ledger.chain import digest

MEASURES = {
    "accuracy": "accuracy",
    "f1_macro": "macro F1",
    "auc": "AUC",
    "exact_match": "exact match",
    "loss": "loss",
}
IN_PERCENT = ("accuracy", "f1_macro", "exact_match")


def exact(minor: int, decimals: int) -> Decimal:
    """Return minor units as an amount of currency, without passing through a float."""
    return Decimal(minor).scaleb(-decimals)


def money(minor: int, decimals: int) -> str:
    return f"{exact(minor, decimals):,}".replace("-", "−")


def percent(part: float) -> str:
    """Return a share, with a further decimal where it is small, as among hundreds of members."""
    return f"{part:.{_share_decimals(part)}%}"


def share_error(error: float, part: float) -> str:
    """Return a share's error in percentage points, to the share's decimals and never as nought."""
    decimals = _share_decimals(part)
    return f"{max(100 * error, 10**-decimals):.{decimals}f}"


def _share_decimals(part: float) -> int:
    return 2 if 0 < part < 0.01 else 1


def measure_name(measure: str) -> str:
    return MEASURES.get(measure, measure)


def score(measure: str, value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:.1%}" if measure in IN_PERCENT else f"{value:.3f}"


def difference(measure: str, value: float) -> str:
    """Return the size of a difference between two scores, without its sign."""
    return f"{abs(value) * 100:.1f} points" if measure in IN_PERCENT else f"{abs(value):.3f}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(names: Sequence[str], most: int = 5) -> str:
    """Return "a, b and c", cut short after `most` names."""
    shown = [*names[:most], f"{len(names) - most:,} more"] if len(names) > most else list(names)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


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


def grounds(reason: str) -> str:
    """Return the part of a line's reason that tells of a suspension, or else all of it."""
    return re.sub(r"^.*?(?=suspended in round \d+:)", "", reason)


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def inert(cell: object) -> object:
    """Keep a spreadsheet from taking text for a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell


def file_stem(name: str) -> str:
    """Return a name that is safe on disk, and is no other's even where the disk ignores case."""
    plain = re.sub(r"[^a-z0-9_-]+", "_", name.lower())[:100]
    return plain if plain == name else f"{plain}.{digest(name.encode())[:12]}"
