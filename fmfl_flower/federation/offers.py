"""Offers, and the answers to them."""

from fmfl_flower.federation.accounts import Account
from fmfl_flower.ledger.receipts import acceptance_holds
from fmfl_flower.ledger.records import Answer, Offer
from fmfl_flower.mechanism.protocol import Mechanism, Quote
from fmfl_flower.mechanism.settlement import Tariff

STANDING_ORDER = Answer(accept=True, standing_order=True)
NO_ANSWER = Answer(accept=False, reason="it gave no answer to the offer")


def make_offer(mechanism: Mechanism, quote: Quote, account: Account, round_number: int) -> Offer:
    figures = {key: float(value) for key, value in quote.figures.items()}
    return Offer(
        round=round_number,
        price=mechanism.price(figures),
        on_delivery=mechanism.on_delivery(figures),
        catch_up=account.missed * mechanism.catch_up(),
        missed=account.missed,
        effort=quote.effort,
        figures=figures,
        reason=quote.reason,
    )


def list_price_offer(
    tariff: Tariff, *, currency: str, members: int, round_number: int, planned_rounds: int | None
) -> Offer:
    """Return the offer that every silo gets. Before it trains, it learns the most it can pay."""
    return Offer(
        round=round_number,
        price=tariff.list_price,
        by_progress=True,
        decimals=tariff.decimals,
        figures={"members": members} | ({"rounds": planned_rounds} if planned_rounds else {}),
        reason=tariff.quote(members, currency),
    )


def vetted(
    answer: Answer | None, offer: Offer, *, run: str, silo: str, known_key: str | None
) -> Answer:
    """Return the answer as it counts. A silo whose key is known accepts only by signing."""
    if answer is None:
        return NO_ANSWER
    takes_final = answer.takes_final and offer.by_progress and not answer.accept
    given = Answer(accept=answer.accept, takes_final=takes_final, reason=answer.reason)
    key = known_key or answer.key
    if key is None or not given.agrees_to_pay:
        return given
    signature = answer.signature or ""
    if not acceptance_holds(key, signature, run=run, silo=silo, offer=offer):
        return Answer(accept=False, reason="its acceptance does not bear its signature")
    return given.model_copy(update={"key": key, "signature": signature})
