"""From charges at the list price to net bills. Amounts are whole minor units.

    charge = list price · progress of the best model that the member got
    price  = charge · 2/(1 + e^(κΦ)),  where Φ is its share in average shares
    bill   = price − share · (all prices − the operator's cost)

The last term is the refund. It is never negative: a shortfall stays with the operator.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from pydantic import Field

from fmfl_flower.frozen import Frozen
from fmfl_flower.mechanism.terms import to_text


class Credit(Frozen):
    """What a member has given so far, and the facts behind that. An average member has about 1.

    `value` is (worth / agreed cost)^γ₁ · delivery^γ₂ · attendance^γ₃. A suspended member keeps
    its credit, which counts again if the suspension is lifted.
    """

    value: float = Field(ge=0)
    # The standard error of `value` that the validation data's size causes; None without any.
    error: float | None = Field(default=None, ge=0)
    # What worth rests on: the validation labels, the validation loss and size, or size alone.
    basis: Literal["labels", "loss", "size"] = "size"
    worth: float = 1.0  # of its data
    delivery: float = 1.0  # below 1 if its updates shrank beside the others', or were not new
    attendance: float = 1.0  # below 1 if it stayed out of rounds, beyond the allowance
    claimed_data: float | None = None  # its part of all members' rows, as they state them
    measured_data: float | None = None  # its part of all the data, judged by what it teaches
    classes_taught: float | None = None  # the part of the classes that it teaches well
    classes_led: int = 0  # the classes of which it teaches more than all others together


@dataclass(frozen=True)
class Stake:
    """What one member brings to the settlement. A suspended one brings no credit."""

    charge: int
    credit: float


@dataclass(frozen=True)
class Portion:
    share: float
    discount: int
    refund: int


class Pool(Frozen):
    """The totals of a settlement. With its own stake, they let a member recompute its bill."""

    credit: float = Field(ge=0)
    contributors: int = Field(ge=0)  # the members with any credit
    prices: int  # the charges less the discounts

    def share(self, stake: Stake) -> float:
        return stake.credit / self.credit if self.credit else 0.0


class Tariff(Frozen):
    """The terms of a run that is billed by value."""

    list_price: int = Field(ge=0)
    operator_cost: int = Field(ge=0)
    kappa: float = Field(gt=0)
    decimals: int = Field(ge=0, le=4)

    def charge(self, progress: float) -> int:
        """Return all that is charged for a model of this progress, and for those before it."""
        return round(self.list_price * progress)

    def average_bill(self, members: int) -> int:
        """Return the most that each of so many like members pays."""
        return min(-(-self.operator_cost // members), round(self.list_price * self._rate(1.0)))

    def quote(self, members: int, currency: str) -> str:
        """Return what a member is told before it trains."""
        most, average = (
            f"{to_text(amount, self.decimals)} {currency}"
            for amount in (self.list_price, self.average_bill(members))
        )
        return (
            f"a member pays at most {most} for the whole run, and an average one among {members} "
            f"pays at most {average}"
        )

    def discount(self, stake: Stake, pool: Pool) -> int:
        contribution = pool.contributors * pool.share(stake)
        return stake.charge - round(stake.charge * self._rate(contribution))

    def surplus(self, pool: Pool) -> int:
        return max(0, pool.prices - self.operator_cost)

    def exact_refund(self, stake: Stake, pool: Pool) -> Fraction:
        """Return its part of the surplus before rounding: by price, if nobody has any credit."""
        if pool.credit:
            return self.surplus(pool) * Fraction(stake.credit) / Fraction(pool.credit)
        return Fraction(self.surplus(pool) * stake.charge, pool.prices or 1)

    def settle(self, stakes: Mapping[str, Stake]) -> tuple[Pool, dict[str, Portion]]:
        """Return the totals, and each member's portion. The refunds add up to the surplus."""
        credit = math.fsum(stake.credit for stake in stakes.values())
        contributors = sum(stake.credit > 0 for stake in stakes.values())
        pool = Pool(credit=credit, contributors=contributors, prices=0)
        discounts = {name: self.discount(stake, pool) for name, stake in stakes.items()}
        prices = sum(stake.charge for stake in stakes.values()) - sum(discounts.values())
        pool = Pool(credit=credit, contributors=contributors, prices=prices)
        exact = {name: self.exact_refund(stake, pool) for name, stake in stakes.items()}
        refunds = _apportion(self.surplus(pool), exact)
        return pool, {
            name: Portion(pool.share(stake), discounts[name], refunds[name])
            for name, stake in stakes.items()
        }

    def _rate(self, contribution: float) -> float:
        return sigmoid_rate(contribution, kappa=self.kappa)


def sigmoid_rate(contribution: float, *, kappa: float) -> float:
    """Return 2/(1 + e^(κΦ)) for Φ ≥ 0: all of a price for no contribution, and less for more."""
    # The same curve, but tanh cannot overflow.
    return 1 - math.tanh(kappa * max(0.0, contribution) / 2)


def _apportion(total: int, exact: Mapping[str, Fraction]) -> dict[str, int]:
    """Round down, and give the units that are left to the largest remainders."""
    whole = {name: math.floor(amount) for name, amount in exact.items()}
    by_remainder = sorted(exact, key=lambda name: (whole[name] - exact[name], name))
    for name in by_remainder[: total - sum(whole.values())]:
        whole[name] += 1
    return whole
