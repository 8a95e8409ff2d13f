"""What a silo owes under a price per round: prices, held charges and catch-up fees."""

from collections import Counter

from fmfl_flower.ledger.records import Event, Line, Offer, Reply, Status
from fmfl_flower.ledger.rules.breach import Breach, money
from fmfl_flower.mechanism.protocol import Mechanism

Charge = tuple[str, int, int]  # a posting's kind, round and amount
Posted = tuple[str, int, int, bool]  # and whether it is held


class PricePerRound:
    """One silo's charges. Without a `mechanism`, its prices and its fee are taken as recorded."""

    def __init__(self, mechanism: Mechanism | None, *, observe: bool) -> None:
        self._mechanism = mechanism
        self._charging = not observe and (mechanism is None or mechanism.gated)
        self._fee = mechanism.catch_up() if mechanism else None
        self._holds: set[Charge] = set()
        self._arrears = 0

    @property
    def paid_up(self) -> bool | None:
        """Whether it owes for no round; None if missed rounds are free, and so leave no trace."""
        if self._holds or self._arrears:
            return False
        return True if self._fee else None

    def check(self, line: Line, round_number: int, *, bought: Offer | None, first: bool) -> None:
        by_value = line.sent is not None or line.progress or line.held or line.replaced
        if by_value or (line.offer and line.offer.by_progress):
            raise Breach("is charged by progress, where the terms set a price per round")
        self._check_postings(line, bought, round_number)
        forfeited = self._check_missed_fee(line, round_number, first=first)
        self._arrears += line.missed_fee - (bought.catch_up if bought else 0)
        if line.offer:
            self._check_catch_up(line.offer, forfeited=forfeited)
            self._check_price(line.offer)

    def _check_postings(self, line: Line, bought: Offer | None, round_number: int) -> None:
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
        if self._holds and line.reply is not Reply.MISSING and line.event is not Event.ABSENT:
            # A silo that was not asked to train may have been heard from, in answer to an offer.
            released = [(*hold, False) for hold in self._holds]
            if line.reply is not Reply.NOT_ASKED or any(hold in posted for hold in released):
                due += released
                self._holds.clear()
        if bought and self._holds:
            raise Breach("was served while an earlier charge was still held")
        if posted != due:
            for posting in Counter(posted) - Counter(due):
                raise Breach(f"has {_described(*posting)}, which no accepted offer supports")
            for posting in Counter(due) - Counter(posted):
                raise Breach(f"lacks {_described(*posting)}")
        self._holds.update(posting[:3] for posting in posted if posting[3])

    def _check_missed_fee(self, line: Line, round_number: int, *, first: bool) -> bool:
        """Check the fee, and return whether it is for an audit, and so came after the offer."""
        least = most = 0
        forfeited = False
        if self._charging and round_number > 1:
            failed = line.status is Status.SUSPENDED or not line.reply.is_sound
            forfeited = line.event.sends_start and failed
            least = int(forfeited or line.event.misses_round)
            # A late joiner owes for the rounds since the first, less any under an earlier name.
            most = least + (round_number - 2 if first else 0)
        fee, charged = self._fee, line.missed_fee
        if fee is None:
            explained = charged == 0 or (charged > 0 and most > 0)
        else:
            explained = least * fee <= charged <= most * fee and charged % (fee or 1) == 0
        if not explained and fee and 0 <= charged < least * fee:
            raise Breach(f"lacks the fee of {money(fee)} for a round that it missed")
        if not explained:
            raise Breach(
                f"has a fee of {money(charged)} that no missed round explains: its line says "
                f"{line.event.value!r}"
            )
        return forfeited

    def _check_catch_up(self, offer: Offer, *, forfeited: bool) -> None:
        fee, asked = self._fee, offer.catch_up
        owed = self._arrears - forfeited * (fee or 0)
        if asked != owed and not (fee is None and forfeited and 0 <= asked <= owed):
            raise Breach(
                f"was asked a catch-up fee of {money(asked)}, with arrears of {money(owed)}"
            )
        if not 0 <= offer.missed < offer.round or (fee is not None and asked != offer.missed * fee):
            raise Breach(f"was asked {money(asked)} for {offer.missed} missed rounds")

    def _check_price(self, offer: Offer) -> None:
        if (mechanism := self._mechanism) is None:
            return
        try:
            right = mechanism.price(offer.figures), mechanism.on_delivery(offer.figures)
        except (KeyError, TypeError, ValueError, ArithmeticError) as error:
            raise Breach(f"has an offer whose figures give no price ({error!r})") from error
        if (offer.price, offer.on_delivery) != right:
            raise Breach(
                f"was offered a price of {money(offer.price)} and {money(offer.on_delivery)} on "
                f"delivery, where the figures give {money(right[0])} and {money(right[1])}"
            )


def _described(kind: str, round_number: int, amount: int, held: bool) -> str:
    return f"a {'held ' * held}posting of {money(amount)} ({kind}, round {round_number})"
