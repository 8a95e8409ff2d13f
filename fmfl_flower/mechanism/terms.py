"""What the operator announces before the first round."""

from pydantic import Field

from fmfl_flower.frozen import Frozen

DECIMALS = 2  # of every price per round, and of a currency that has none of its own
MINOR_UNITS = 10**DECIMALS


class Terms(Frozen):
    """A mechanism's settings. They go on record before round 1; subclass this to add your own."""

    currency: str = Field(
        default="credits",
        min_length=1,
        description="The currency: a code such as EUR, or any name.",
    )
    xi: float = Field(
        default=1.0, ge=0, description="ξ: the server's cost per unit of squared model change."
    )


def to_minor(amount: float, decimals: int = DECIMALS) -> int:
    """Return an amount of currency as the whole minor units that the books count in."""
    return round(amount * 10**decimals)


def to_major(minor: int, decimals: int = DECIMALS) -> float:
    """Return whole minor units as an amount of currency."""
    return minor / 10**decimals


def to_text(minor: int, decimals: int = DECIMALS) -> str:
    """Return whole minor units as they are written, without the currency's name."""
    return f"{to_major(minor, decimals):.{decimals}f}"


def decimals_of(currency: str) -> int:
    """Return the decimals of the currency with this ISO 4217 code: 0 for JPY, 3 for KWD."""
    if len(currency) != 3:
        return DECIMALS
    from babel.numbers import get_currency_precision

    return get_currency_precision(currency.upper())
