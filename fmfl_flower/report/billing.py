"""How a bill by value comes about, in the parts that statements, reports and invoices list."""

from collections.abc import Iterator

from fmfl_flower.ledger.records import Bill, Opening
from fmfl_flower.report.wording import money

NOT_SETTLED = (
    "The run is not settled yet. These charges are at the list price, and your discount and "
    "refund will be taken off them when it ends."
)
PROGRESS = (
    "Progress is how much of the untuned model's error (its loss on the operator's validation "
    "data) a model has removed. It is not the same as accuracy. A run without validation data "
    "counts its rounds instead."
)


def bill_parts(bill: Bill) -> dict[str, int]:
    """Return the amounts that add up to the net bill, by kind."""
    return {"progress": bill.charge, "discount": -bill.discount, "refund": -bill.refund}


def own_bill(bill: Bill, opening: Opening, *, credited: int) -> Iterator[str]:
    """Tell one silo how its bill came about. `credited` is negative, as in the books."""
    tariff = opening.tariff
    assert tariff

    def amount(minor: int) -> str:
        return money(minor, tariff.decimals)

    if bill.progress:
        yield (
            f"The best model that you got has a progress of {bill.progress:.1%}, so your charge is "
            f"that part of the list price of {amount(tariff.list_price)}: {amount(bill.charge)}."
        )
    else:
        yield "You got no model better than the starting one, so there is no charge."
    if bill.discount:
        yield f"Your share earns you a discount of {amount(bill.discount)}."
    cost, surplus = amount(tariff.operator_cost), tariff.surplus(bill.pool)
    if bill.refund:
        yield (
            f"After their discounts, the members paid {amount(surplus)} more than the operator's "
            f"cost of {cost}. That goes back to them, and your refund is {amount(bill.refund)}."
        )
    elif bill.charge and not surplus:
        yield (
            f"There are no refunds, as the takings did not exceed the operator's cost of {cost}. "
            "No member pays for a shortfall."
        )
    if credited:
        yield f"The operator also credited you {amount(-credited)}."
    if (net := bill.net + credited) < 0:
        yield f"So you are paid {amount(-net)} {opening.currency}."
    elif bill.charge or credited:
        yield f"So your net bill is {amount(net)} {opening.currency}."
    if bill.progress:
        yield PROGRESS
