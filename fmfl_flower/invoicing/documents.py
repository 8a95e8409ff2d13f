"""An invoice or credit note as it was issued. Amounts are positive where the member pays."""

from collections.abc import Mapping
from datetime import date
from decimal import ROUND_HALF_UP, Decimal
from itertools import accumulate, pairwise

from fmfl_flower.frozen import Frozen
from fmfl_flower.invoicing.settings import Customer, Operator


class Item(Frozen):
    """One line. Its amounts are whole minor units of the document's currency."""

    kind: str
    description: str
    net: int
    tax: int


class Source(Frozen):
    """The books from which a document was drawn up."""

    run: str
    entry: int
    entry_hash: str
    operator_key: str
    rounds: int
    first_day: date
    last_day: date


class Document(Frozen):
    number: str
    issued: date
    due: date
    silo: str
    operator: Operator
    customer: Customer
    currency: str
    decimals: int
    tax_percent: Decimal
    items: tuple[Item, ...]
    source: Source
    remarks: tuple[str, ...] = ()
    amends: tuple[str, ...] = ()  # the numbers of the member's documents that still stand
    cancels: str | None = None  # the number of the document that this one reverses

    @property
    def net(self) -> int:
        return sum(item.net for item in self.items)

    @property
    def tax(self) -> int:
        return sum(item.tax for item in self.items)

    @property
    def total(self) -> int:
        return self.net + self.tax

    @property
    def title(self) -> str:
        return "Credit note" if self.total < 0 or (self.cancels and not self.total) else "Invoice"


def rounded(amount: Decimal) -> int:
    """Round to whole minor units, halves away from zero, so that a refund mirrors its charge."""
    return int(amount.to_integral_value(ROUND_HALF_UP))


def taxed(
    amounts: Mapping[str, int], descriptions: Mapping[str, str], percent: Decimal
) -> tuple[Item, ...]:
    """Return a line for each amount. Their taxes add up to the tax on the total, rounded once."""
    running = [rounded(total * percent / 100) for total in accumulate(amounts.values(), initial=0)]
    return tuple(
        Item(kind=kind, description=descriptions[kind], net=net, tax=after - before)
        for (kind, net), (before, after) in zip(amounts.items(), pairwise(running), strict=True)
    )
