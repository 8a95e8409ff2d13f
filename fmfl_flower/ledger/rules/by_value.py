"""What a silo owes when bills follow value: charges for progress, and its settlement."""

from fmfl_flower.ledger.records import Bill, Event, Line, Offer, Posting, Reply, Status
from fmfl_flower.ledger.rules.breach import Breach, require_equal
from fmfl_flower.mechanism.settlement import Stake, Tariff
from fmfl_flower.mechanism.terms import to_text

LINES, TOTALS = "its own lines", "the settlement's totals"


class BillsByValue:
    """One silo's charges and bills. It takes the other silos' totals from the bill itself."""

    def __init__(self, tariff: Tariff, *, observe: bool) -> None:
        self._tariff, self._observe = tariff, observe
        self._line: Line | None = None
        self._suspended = False
        self._progress = 0.0
        self._reached = 0  # the charge for the best model that it was sent, answered or not
        self._billed = 0

    def reinstate(self) -> None:
        self._suspended = False

    def check(self, line: Line, round_number: int, *, bought: Offer | None, first: bool) -> None:
        if line.offer:
            self._check_offer(line.offer)
        if line.missed_fee:
            raise Breach("has a fee for a missed round, which bills by value do not have")
        charge, earlier = self._tariff.charge, self._progress
        if line.replaced:
            if line.reply not in (Reply.MISSING, Reply.NOT_ASKED):
                raise Breach("is said to have gone, in a round in which it replied")
            self._progress, self._reached = 0.0, 0
        else:
            self._note_model(line, bought)
        require_equal("a progress", line.progress, self._progress, source=LINES)
        self._require("a held amount", line.held, self._reached - charge(self._progress))
        amount = charge(self._progress) - charge(earlier)
        self._require("a charge", sum(posting.amount for posting in line.postings), amount)
        due = Posting(kind="progress", round=round_number, amount=amount)
        if line.postings != (due,) * (amount != 0):
            raise Breach("has a posting that no accepted offer supports")
        self._billed += amount
        self._line, self._suspended = line, line.status is Status.SUSPENDED

    def check_bill(self, bill: Bill) -> None:
        tariff, pool, line = self._tariff, bill.pool, self._line
        if line is None or self._observe:
            raise Breach("has a bill, but has bought nothing")
        if bill.progress < self._progress or (
            bill.progress > self._progress and not line.takes_final
        ):
            raise Breach("is billed for a final model that it did not accept")
        credit = line.credit.value if line.credit and not self._suspended else 0.0
        require_equal("a credit", bill.credit, credit, source=LINES)
        stake = Stake(tariff.charge(bill.progress), credit)
        self._require("a charge", bill.charge, stake.charge)
        if pool.credit < credit or pool.contributors < (credit > 0):
            raise Breach("has more credit than the settlement's totals hold")
        require_equal("a share", bill.share, pool.share(stake), source=TOTALS)
        self._require("a discount", bill.discount, tariff.discount(stake, pool))
        if abs(bill.refund - (refund := tariff.exact_refund(stake, pool))) >= 1:
            self._require("a refund", bill.refund, round(refund))
        self._require("a net bill", bill.net, bill.charge - bill.discount - bill.refund)
        self._require("an amount", bill.amount, bill.net - self._billed)
        # A final model that did not reach it is held too, and only the closing says what it costs.
        most = tariff.list_price if line.takes_final else 0
        self._reached = max(self._reached, bill.charge, min(bill.charge + bill.held, most))
        self._require("a held amount", bill.held, self._reached - bill.charge)
        self._progress, self._billed = bill.progress, bill.net

    def _note_model(self, line: Line, bought: Offer | None) -> None:
        last = self._line
        # A model that it was not served in this round came with the last round's evaluation.
        evaluated = bool(last and last.accepted and last.status is not Status.SUSPENDED)
        if line.sent is None:
            if bought:
                raise Breach("was served a model whose progress is not on record")
            return
        if self._observe or not (bought or evaluated):
            raise Breach("is charged for a model that it did not accept")
        self._reached = max(self._reached, self._tariff.charge(line.sent))
        answered = line.event is Event.SERVED and line.reply is not Reply.MISSING
        if answered or (evaluated and line.progress > self._progress):
            self._progress = max(self._progress, line.sent)

    def _check_offer(self, offer: Offer) -> None:
        if not offer.by_progress or offer.decimals != self._tariff.decimals:
            raise Breach("has an offer that is not by progress, in the currency's decimals")
        self._require("an offer at a list price", offer.price, self._tariff.list_price)
        self._require("an offer with further fees", abs(offer.on_delivery) + abs(offer.catch_up), 0)

    def _require(self, what: str, given: int, right: int) -> None:
        if given != right:
            amounts = (to_text(amount, self._tariff.decimals) for amount in (given, right))
            raise Breach("has {} of {}, where the terms give {}".format(what, *amounts))
