"""Charges for progress: a silo pays the list price once, in step with the best model it has got."""

from fmfl_flower.federation.turns import Turn
from fmfl_flower.ledger.accounts import Account
from fmfl_flower.ledger.records import Line, Posting, Reply
from fmfl_flower.mechanism.settlement import Tariff


def charged(
    line: Line,
    turn: Turn,
    booked: Account | None,
    *,
    tariff: Tariff,
    progress: float,
    evaluated: bool,
    round_number: int,
) -> Line:
    """Return a silo's line with its charge.

    `progress` is that of the model which the round began with, and `evaluated` says that the silo
    had it already, to evaluate. A model that was sent and never answered may not have arrived. It
    is shown as held, and is paid for only with a later one.
    """
    earlier = booked.progress if booked else 0.0
    sent = progress if turn.bought or evaluated else None
    got = evaluated or (turn.bought is not None and turn.reply is not Reply.MISSING)
    holds = max(earlier, progress) if got else earlier
    reached = max(tariff.charge(earlier) + (booked.held if booked else 0), tariff.charge(sent or 0))
    if turn.replaced:
        holds, reached = 0.0, 0
    amount = tariff.charge(holds) - tariff.charge(earlier)
    posting = Posting(kind="progress", round=round_number, amount=amount)
    return line.model_copy(
        update={
            "sent": sent,
            "progress": holds,
            "held": reached - tariff.charge(holds),
            "postings": (posting,) * (amount != 0),
            "replaced": turn.replaced,
        }
    )
