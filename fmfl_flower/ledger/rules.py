"""The money rules. They look at one silo alone, so a silo can apply them to its own extract."""

from collections import Counter

from pydantic import ValidationError

from fmfl_flower.ledger.chain import BrokenBooks
from fmfl_flower.ledger.records import Adjustment, Event, Line, Offer, Opening, Reply
from fmfl_flower.mechanism.protocol import Mechanism
from fmfl_flower.mechanism.registry import BUILT_IN
from fmfl_flower.mechanism.terms import to_major

Charge = tuple[str, int, int]  # a posting's kind, round and amount
Posted = tuple[str, int, int, bool]  # and whether it is held
DELIVERED = (Reply.MEASURED, Reply.AGGREGATED)


class Breach(Exception):
    """A record breaks a rule. Whoever reads the records adds which entry it is in."""


def pricing_of(opening: Opening, custom: type[Mechanism] | None = None) -> Mechanism | None:
    """Return the mechanism under the recorded terms, or None if it is neither built in nor given.

    A ledger may come from anyone, so the name in it is only ever looked up, never imported.
    """
    kind = custom or BUILT_IN.get(opening.mechanism)
    try:
        return None if kind is None else kind(**opening.terms)
    except (ValidationError, TypeError) as error:
        raise BrokenBooks(f"Entry 0 has terms that its mechanism refuses: {error}") from error


class SiloRules:
    """Follows one silo's records in order, and raises `Breach` at the first that is not owed."""

    def __init__(self, mechanism: Mechanism | None, *, observe: bool) -> None:
        self._mechanism, self._observe = mechanism, observe
        self._gated = mechanism is not None and mechanism.gated
        self._fee = mechanism.catch_up() if mechanism else None
        self._accepted: Offer | None = None
        self._holds: set[Charge] = set()
        self._round = 0
        self._arrears = 0
        self._rounds_billed = 0  # at a price or at the fee for a missed round

    def check(self, record: Line | Adjustment, round_number: int) -> Offer | None:
        """Check the next record, and return the offer under which it charges, if any."""
        if isinstance(record, Adjustment):
            if (record.kind == "credit") != (record.amount < 0):
                raise Breach(f"has a {record.kind} of {_money(record.amount)}")
            return None
        if round_number <= self._round:
            raise Breach("has a line for a round that is past")
        self._round = round_number
        bought = self._purchase(record, round_number)
        self._check_postings(record, bought, round_number)
        self._check_missed_fee(record, bought, round_number)
        if record.offer:
            self._check_offer(record.offer, round_number)
        self._accepted = record.offer if record.answer and record.answer.accept else None
        return bought

    def _purchase(self, line: Line, round_number: int) -> Offer | None:
        if self._observe or line.event is not Event.SERVED:
            return None
        if self._accepted and self._accepted.round == round_number:
            return self._accepted
        if self._gated:
            raise Breach("was served without having accepted an offer for the round")
        return None

    def _check_postings(self, line: Line, bought: Offer | None, round_number: int) -> None:
        most = 1 if line.reply in DELIVERED else 0
        if bought and not 0 <= line.delivered <= most:
            raise Breach(f"has a delivered share of {line.delivered}, its reply being {line.reply}")
        due: list[Posted] = []
        if bought:
            held = line.reply is Reply.MISSING
            charges = (
                ("price", bought.price, held),
                ("catch-up", bought.catch_up, held),
                ("on delivery", round(bought.on_delivery * line.delivered), False),
            )
            due = [(kind, round_number, amount, held) for kind, amount, held in charges if amount]
        posted: list[Posted] = [(p.kind, p.round, p.amount, p.held) for p in line.postings]
        if self._holds:
            # What is held may fall due in any round, and must before it gets another model.
            released = {hold for hold in self._holds if bought or (*hold, False) in posted}
            due += [(*hold, False) for hold in released]
            self._holds -= released
        if posted != due:
            for posting in Counter(posted) - Counter(due):
                raise Breach(f"has {_described(*posting)}, which no accepted offer supports")
            for posting in Counter(due) - Counter(posted):
                raise Breach(f"lacks {_described(*posting)}")
        self._holds.update(posting[:3] for posting in posted if posting[3])

    def _check_missed_fee(self, line: Line, bought: Offer | None, round_number: int) -> None:
        if bought:
            self._arrears -= bought.catch_up
            self._rounds_billed += 1
        if not line.missed_fee:
            return
        fee = line.missed_fee if self._fee is None else self._fee
        if line.event is Event.SERVED or line.missed_fee < 0 or not fee or line.missed_fee % fee:
            raise Breach(f"has a fee of {_money(line.missed_fee)} that no missed round explains")
        self._arrears += line.missed_fee
        self._rounds_billed += line.missed_fee // fee
        if self._rounds_billed > round_number:
            raise Breach("is billed for more rounds than have been run")

    def _check_offer(self, offer: Offer, round_number: int) -> None:
        mechanism = self._mechanism
        if offer.round != round_number + 1 or (mechanism and not mechanism.gated):
            raise Breach(f"has an offer for round {offer.round} that could not be made here")
        self._gated = True
        if not 0 <= offer.catch_up <= self._arrears:
            raise Breach(
                f"was asked a catch-up fee of {_money(offer.catch_up)}, "
                f"with arrears of {_money(self._arrears)}"
            )
        if mechanism is None:
            return
        try:
            right = mechanism.price(offer.figures), mechanism.on_delivery(offer.figures)
        except (KeyError, ValueError, ArithmeticError) as error:
            raise Breach(f"has an offer whose figures give no price ({error!r})") from error
        if (offer.price, offer.on_delivery) != right:
            raise Breach(
                f"was offered a price of {_money(offer.price)} and {_money(offer.on_delivery)} on "
                f"delivery, where the figures give {_money(right[0])} and {_money(right[1])}"
            )


def _money(minor: int) -> str:
    return f"{to_major(minor):.2f}"


def _described(kind: str, round_number: int, amount: int, held: bool) -> str:
    return f"a {'held ' * held}posting of {_money(amount)} ({kind}, round {round_number})"
