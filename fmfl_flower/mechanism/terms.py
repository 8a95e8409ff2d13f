"""What the operator announces before the first round."""

from pydantic import Field

from fmfl_flower.frozen import Frozen

MINOR_UNITS = 100


class Terms(Frozen):
    """A mechanism's settings. They go on record before round 1; subclass this to add your own."""

    currency: str = Field(default="credits", min_length=1, description="Name of the money unit.")
    xi: float = Field(
        default=1.0, ge=0, description="ξ: the server's cost per unit of squared model change."
    )


def to_minor(amount: float) -> int:
    """Return an amount of currency as the whole hundredths that the books count in."""
    return round(amount * MINOR_UNITS)


def to_major(minor: int) -> float:
    """Return whole hundredths as an amount of currency, for display."""
    return minor / MINOR_UNITS
