"""The silo's end of the exchange: it weighs offers, keeps to its budget and files receipts."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from fmfl_flower.errors import FmflError
from fmfl_flower.federation.models import Model, serialise
from fmfl_flower.federation.notices import Cargo, Notice, Response
from fmfl_flower.ledger.files import replace_file
from fmfl_flower.ledger.keys import load_or_create_key, public_hex
from fmfl_flower.ledger.receipts import ReceiptBox, receipt_holds, sign_acceptance
from fmfl_flower.ledger.records import Answer, Offer
from fmfl_flower.mechanism.participation import Forecast, Participation, utility
from fmfl_flower.mechanism.terms import DECIMALS, to_major, to_minor, to_text

PURSE_FILE = "purse.json"


class Dealings(BaseModel, defer_build=True):
    """A silo's own view of one run."""

    silo: str = ""  # its name in the books
    forecast: Forecast = Field(default_factory=Forecast)
    booked: int = 0  # paid and held, by the latest receipt
    booked_round: int = 0
    decimals: int = DECIMALS  # of all these amounts
    quoted: bool = False
    ceiling: int = 0  # the list price that it has accepted, until the run is settled
    promised: dict[int, int] = Field(default_factory=dict)  # accepted and not yet on a receipt

    @property
    def committed(self) -> int:
        return max(self.ceiling, self.booked + sum(self.promised.values()))


class Purse(BaseModel, defer_build=True):
    """All that a silo remembers. Its budget spans runs."""

    version: int = 1
    size: float = 0.0
    loss: float | None = None  # held out, of the latest model that it was sent
    runs: dict[str, Dealings] = Field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / PURSE_FILE
        return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()

    def save(self, folder: Path) -> None:
        replace_file(folder / PURSE_FILE, self.model_dump_json())

    def dealings(self, run: str, silo: str) -> Dealings:
        """Under a new name a silo has a new account. What it spent before still counts."""
        earlier = self.runs.get(run)
        if earlier and earlier.silo not in ("", silo):
            if earlier.ceiling:  # under a list price its account moves to the new name
                earlier.ceiling = earlier.booked = 0
            self.runs[f"{run}/{earlier.silo}"] = earlier
            fresh = Dealings(forecast=earlier.forecast.model_copy(deep=True))
            self.runs[run] = self.runs.pop(f"{run}/{silo}", fresh)
        dealings = self.runs.setdefault(run, Dealings())
        dealings.silo = silo
        return dealings

    @property
    def committed(self) -> int:
        return self.committed_in(DECIMALS)

    def committed_in(self, decimals: int) -> int:
        """Return the most that all its runs can still come to, in these minor units."""
        runs = self.runs.values()
        return to_minor(sum(to_major(run.committed, run.decimals) for run in runs), decimals)


class Member:
    """One silo, for the time of one notice. The caller keeps `purse` between messages."""

    def __init__(self, settings: Participation, purse: Purse, notice: Notice) -> None:
        if settings.operator_key not in (None, notice.operator_key):
            raise FmflError("this run is signed by another operator than the one this silo trusts")
        self._settings = settings
        self._purse = purse
        self._notice = notice
        self._dealings = purse.dealings(notice.run, notice.silo)
        self._box = ReceiptBox(settings.folder) if settings.folder else None
        self._file_receipt()

    def first_quote(self) -> str:
        """Return the run's quote if the silo has not been told of it yet, or else nothing."""
        offer, dealings = self._notice.offer, self._dealings
        if dealings.quoted or not (offer and offer.by_progress):
            return ""
        dealings.quoted = True
        return offer.reason

    def keep(self, model: Model) -> None:
        """Store a model that it has bought."""
        assert self._settings.folder is not None
        notice = self._notice
        folder = self._settings.folder / "models" / notice.run
        folder.mkdir(parents=True, exist_ok=True)
        name = "final" if notice.cargo is Cargo.FINAL else f"round-{notice.round:04}"
        (folder / f"{name}.safetensors").write_bytes(serialise(model))

    def note_loss(self, loss: float | None) -> None:
        """Take in the held-out loss of the model that came with the notice."""
        # After first contact, the starting checkpoint says nothing of the federation's progress.
        news = self._notice.cargo is Cargo.CURRENT or self._dealings.forecast.first_loss is None
        if loss is not None and news:
            self._purse.loss = loss

    def respond(self) -> Response:
        notice, declared = self._notice, self._settings.declared
        loss, self._purse.loss = self._purse.loss, None
        if loss is not None:
            self._dealings.forecast.observe(loss, notice.round)
        bid = {name: declared[name] for name in notice.asks if name in declared}
        return Response(answer=self._answer(notice.offer) if notice.offer else None, bid=bid)

    def _file_receipt(self) -> None:
        notice, dealings = self._notice, self._dealings
        receipt = notice.receipt
        if receipt and receipt_holds(receipt, notice.operator_key):
            if self._box:
                self._box.keep_receipt(receipt)
            if receipt.run == notice.run and receipt.round >= dealings.booked_round:
                dealings.booked, dealings.booked_round = receipt.paid + receipt.held, receipt.round
                dealings.promised = {
                    number: amount
                    for number, amount in dealings.promised.items()
                    if number > receipt.round and not notice.closing
                }
                if notice.closing:
                    dealings.ceiling = 0
        # A node that restarted has forgotten its promise.
        if notice.bought and notice.bought.round not in dealings.promised:
            self._promise(notice.bought)

    def _promise(self, offer: Offer) -> None:
        dealings = self._dealings
        dealings.decimals = offer.decimals
        if offer.by_progress:
            dealings.ceiling = max(dealings.ceiling, offer.price)
        else:
            # A restarted server offers a round again; the silo can be held to either acceptance.
            earlier = dealings.promised.get(offer.round, 0)
            dealings.promised[offer.round] = max(earlier, _most_due(offer))

    def _answer(self, offer: Offer) -> Answer:
        weigh = self._objection_to_list_price if offer.by_progress else self._objection
        if objection := weigh(offer):
            return Answer(accept=False, reason=objection)
        self._promise(offer)
        answer = Answer(accept=True)
        if offer.by_progress and not self._is_worth_training(offer):
            reason = "its expected gain does not cover the cost of training"
            answer = Answer(accept=False, takes_final=True, reason=reason)
        if not self._box or not self._settings.folder:
            return answer
        key = load_or_create_key(self._settings.folder / "silo.key")
        run, silo = self._notice.run, self._notice.silo
        self._box.keep_acceptance(run=run, silo=silo, offer=offer)
        signature = sign_acceptance(key, run=run, silo=silo, offer=offer)
        return answer.model_copy(update={"key": public_hex(key), "signature": signature})

    def _objection_to_list_price(self, offer: Offer) -> str:
        """Return why it declines, or nothing. It counts on no discount and no refund."""
        settings, decimals = self._settings, offer.decimals
        price, shown = to_major(offer.price, decimals), to_text(offer.price, decimals)
        rounds = offer.figures.get("rounds", offer.round)
        limit = settings.price_limit
        if limit is not None and offer.price > to_minor(limit * rounds, decimals):
            return f"the list price of {shown} over {rounds:.0f} rounds is above its limit"
        elsewhere = self._purse.committed_in(decimals) - self._dealings.committed
        budget = settings.budget
        if budget is not None and price and elsewhere + offer.price > to_minor(budget, decimals):
            return f"its budget does not cover the list price of {shown}"
        if settings.value is not None and settings.value < price:
            return f"the model is worth less to it than the list price of {shown}"
        return ""

    def _is_worth_training(self, offer: Offer) -> bool:
        """The list price is a rate on the gain, in the same unit as the silo's own value."""
        if (value := self._settings.value) is None:
            return True
        gain = self._dealings.forecast.gain
        price = to_major(offer.price, offer.decimals) * gain
        return utility(value=value, gain=gain, cost=self._cost(offer), price=price) >= 0

    def _objection(self, offer: Offer) -> str:
        """Return why it declines, or nothing. The operator reads this, so it names no limit."""
        settings = self._settings
        committed = self._purse.committed - self._dealings.promised.get(offer.round, 0)
        price = offer.price + max(0, offer.on_delivery)
        if settings.price_limit is not None and price > to_minor(settings.price_limit):
            return f"the price of {to_major(price):.2f} is above its limit"
        limit = settings.price_limit if settings.catch_up_limit is None else settings.catch_up_limit
        if limit is not None and offer.catch_up > max(0, to_minor(limit)) * offer.missed:
            fee = to_major(offer.catch_up)
            return f"the catch-up fee of {fee:.2f} for {offer.missed} rounds is above its limit"
        due = _most_due(offer)
        if settings.budget is not None and due and committed + due > to_minor(settings.budget):
            return f"its budget does not cover {to_major(due):.2f} more"
        if settings.value is None:
            return ""
        total = to_major(offer.price + offer.on_delivery + offer.catch_up)
        # The model is cumulative: it also brings the gains of the rounds that were missed.
        gain, cost = self._dealings.forecast.gain * (1 + offer.missed), self._cost(offer)
        # Amounts are rounded to the minor unit, which must not turn a break-even offer down.
        if utility(value=settings.value, gain=gain, cost=cost, price=total) < -to_major(1):
            return f"its expected gain does not cover its costs at a price of {total:.2f}"
        return ""

    def _cost(self, offer: Offer) -> float:
        size = self._purse.size
        return self._settings.cost(size=size, effort=offer.effort, figures=offer.figures)


def _most_due(offer: Offer) -> int:
    return max(0, offer.price + offer.catch_up + max(0, offer.on_delivery))
