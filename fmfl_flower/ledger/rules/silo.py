"""Following one silo's records: each must fit the one before, and charge only what is owed."""

from collections.abc import Collection

from pydantic import ValidationError

from fmfl_flower.ledger.chain import BrokenBooks
from fmfl_flower.ledger.records import (
    Adjustment,
    Bill,
    Event,
    Line,
    Offer,
    Opening,
    Reply,
    SiloRecord,
    Status,
)
from fmfl_flower.ledger.rules.breach import Breach, money
from fmfl_flower.ledger.rules.by_value import BillsByValue
from fmfl_flower.ledger.rules.per_round import PricePerRound
from fmfl_flower.ledger.rules.quotes import Past, quote_rules
from fmfl_flower.mechanism.protocol import Mechanism
from fmfl_flower.mechanism.registry import BUILT_IN

# A reinstatement that is entered while a round is open takes effect in the one after.
LINES_TO_REINSTATE = 2


class Rulebook:
    """The rules that one run's terms set. `mechanism` is None if it is not built in or given.

    A ledger may come from anyone, so the name in it is only ever looked up, never imported.
    """

    def __init__(self, opening: Opening, custom: type[Mechanism] | None = None) -> None:
        kind = custom or BUILT_IN.get(opening.mechanism)
        try:
            self.mechanism = None if kind is None else kind(**opening.terms)
        except (ValidationError, TypeError) as error:
            raise BrokenBooks(f"Entry 0 has terms that its mechanism refuses: {error}") from error
        if self.mechanism and self.mechanism.tariff != opening.tariff:
            raise BrokenBooks("Entry 0 has a tariff that does not follow from its terms.")
        self.tariff, self.observe = opening.tariff, opening.observe
        gated = self.tariff or (self.mechanism and self.mechanism.gated)
        self.charging = bool(gated and not opening.observe)
        self.quotes = quote_rules(opening, self.mechanism)

    def charges(self) -> PricePerRound | BillsByValue:
        """Return the rules for one silo's charges, by the run's way of pricing."""
        if self.tariff:
            return BillsByValue(self.tariff, observe=self.observe)
        return PricePerRound(self.mechanism, observe=self.observe)

    def on_trust(self, silos: "Collection[SiloRules]") -> list[str]:
        """Return what no rule could confirm of these silos' records."""
        measured = "each model's progress" if self.tariff else "the server's cost"
        doubts = [f"the measurements and {measured}, since the updates are not kept"]
        if self.quotes.on_trust:
            doubts.append(self.quotes.on_trust)
        if offers := sum(silo.unconfirmed_offers for silo in silos):
            doubts.append(
                f"the contribution in {offers:,} of the offers, which follow a reinstatement or "
                "rest on other silos' agreed costs"
            )
        if fees := sum(silo.fees_on_trust for silo in silos):
            doubts.append(
                f"the absence, refusal or suspension behind {fees:,} of the fees for missed rounds"
            )
        return doubts


class SiloRules:
    """Takes one silo's records in order, and raises `Breach` at the first that does not hold."""

    def __init__(self, rulebook: Rulebook) -> None:
        self._rulebook = rulebook
        self._charges = rulebook.charges()
        self._gated = rulebook.mechanism is not None and rulebook.mechanism.gated
        self._previous: Line | None = None
        self._round = 0
        self._reinstated = 0  # the lines to come in which a reinstatement may take effect
        self._lines_unsuspended = 0  # in a row
        self.purchases = 0
        self.unconfirmed_offers = 0  # those whose contribution its lines do not settle
        self.fees_on_trust = 0  # for rounds that the operator alone says it missed

    @property
    def due_final_model(self) -> bool | None:
        """Whether it is paid up and in good standing, or None if its lines do not tell."""
        line = self._previous
        if line is None:
            return False
        if not self._rulebook.charging:
            return True if self._rulebook.mechanism else None
        if isinstance(self._charges, BillsByValue):
            return line.takes_final
        customer = self.purchases or (self._round == 1 and line.accepted)
        return self._charges.paid_up if customer and line.status is not Status.SUSPENDED else False

    def check(self, record: SiloRecord, round_number: int) -> Offer | None:
        """Check the next record, and return the offer under which it charges, if any."""
        if isinstance(record, Bill):
            if not isinstance(self._charges, BillsByValue):
                raise Breach("has a bill by value, where the terms set a price per round")
            self._charges.check_bill(record)
            return None
        if isinstance(record, Adjustment):
            if (record.kind == "credit") != (record.amount < 0):
                raise Breach(f"has a {record.kind} of {money(record.amount)}")
            if record.kind == "reinstatement":
                if self._lines_unsuspended >= LINES_TO_REINSTATE:
                    raise Breach("was reinstated without being suspended")
                self._reinstated = LINES_TO_REINSTATE
                if isinstance(self._charges, BillsByValue):
                    self._charges.reinstate()
            return None
        if self._previous and round_number != self._round + 1:
            raise Breach(f"has a line for round {round_number} after one for round {self._round}")
        bought = self._purchase(record)
        self._check_event(record, round_number)
        self._check_offer(record, round_number)
        self._charges.check(record, round_number, bought=bought, first=self._previous is None)
        past = Past(self._previous, reinstated=self._reinstated > 0)
        self.unconfirmed_offers += not self._rulebook.quotes.check(record, past, bought)
        self.purchases += bought is not None
        self.fees_on_trust += record.missed_fee > 0
        self._previous, self._round = record, round_number
        self._reinstated = max(0, self._reinstated - 1)
        suspended = record.status is Status.SUSPENDED
        self._lines_unsuspended = 0 if suspended else self._lines_unsuspended + 1
        return bought

    def _purchase(self, line: Line) -> Offer | None:
        if self._rulebook.observe or line.event is not Event.SERVED:
            return None
        if self._previous and self._previous.accepted:
            return self._previous.accepted
        if self._rulebook.tariff and line.accepted:
            return line.accepted  # just before the work; a list price covers every model
        if self._gated:
            raise Breach("was served without having accepted an offer for the round")
        return None

    def _check_event(self, line: Line, round_number: int) -> None:
        event, reply, previous = line.event, line.reply, self._previous
        if not 0 <= line.delivered <= (line.event is Event.SERVED and reply.is_sound):
            raise Breach(f"has a delivered share of {line.delivered}, its reply being {reply}")
        asked = event is Event.SERVED or event.sends_start
        unasked = reply is Reply.NOT_ASKED
        stale = reply is Reply.AGGREGATED and event.sends_start and round_number > 1
        if (not asked and not unasked) or (asked and unasked and self._rulebook.charging) or stale:
            raise Breach(f"has the event {event.value!r} with the reply {reply.value!r}")
        answer = previous.answer if previous and previous.offer else None
        if event is Event.DECLINED and (answer is None or answer.accept):
            raise Breach("is said to have declined, where its last line shows no such answer")
        if event is Event.ABSENT and line.answer and not line.answer.standing_order:
            raise Breach("is said to have been absent, yet answered an offer in that round")
        if previous and previous.size not in (None, line.size):
            raise Breach(f"has a size of {line.size}, which was fixed at {previous.size}")
        if line.weight is not None:
            bounded = self._rulebook.observe or line.weight <= (line.size or 0)
            if reply is not Reply.AGGREGATED or not bounded:
                raise Breach(f"has a weight of {line.weight:g} that its reply or size rules out")

    def _check_offer(self, line: Line, round_number: int) -> None:
        mechanism, offer = self._rulebook.mechanism, line.offer
        if offer is None:
            return
        if offer.round != round_number + 1 or (mechanism and not mechanism.gated):
            raise Breach(f"has an offer for round {offer.round} that could not be made here")
        self._gated = True
