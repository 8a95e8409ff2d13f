"""What the server remembers of one silo between rounds, and the rules for what it owes."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from fmfl_flower.ledger.records import Answer, Event, Offer, Posting, Status
from fmfl_flower.mechanism.settlement import Credit

# A silo counts as having left after this many rounds of declining or silence.
ROUNDS_TO_LEAVE = 3


def _tag_bytes(value: Any) -> Any:
    if isinstance(value, list):
        return [_tag_bytes(item) for item in value]
    return {"hex": value.hex()} if isinstance(value, bytes) else value


def _untag_bytes(value: Any) -> Any:
    if isinstance(value, list):
        return [_untag_bytes(item) for item in value]
    return bytes.fromhex(value["hex"]) if isinstance(value, dict) else value


# Flower's config values include bytes, which JSON would hand back as text.
ConfigValue = Annotated[Any, BeforeValidator(_untag_bytes), PlainSerializer(_tag_bytes)]
# The config records of one message, by record name.
Configs = dict[str, dict[str, ConfigValue]]


class Account(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants", defer_build=True)

    size: float | None = None
    key: str | None = None  # as enrolled, or the first that it signed with
    bid: dict[str, float] = Field(default_factory=dict)
    contacted: bool = False  # it has sent a sound reply to the starting checkpoint
    introduced: bool = False  # it has evaluated the starting checkpoint, with an offer beside it
    first_configs: Configs | None = None  # its own part of those that it got then, and in audits
    answers_offers: bool = False
    silent: bool = False  # the last message to it went unanswered
    away: int = 0  # rounds of declining or silence in a row

    suspended: bool = False
    contribution: float = 0.0
    credit: Credit | None = None
    verdict: str = ""

    offer: Offer | None = None
    answer: Answer | None = None
    has_bought: bool = False
    missed: int = 0  # rounds since its last purchase that it did not take part in
    held: tuple[Posting, ...] = ()
    replaced: bool = False  # a newcomer has been taken for this silo under another name

    @property
    def accepted(self) -> bool:
        return self.answer is not None and self.answer.accept

    @property
    def declined(self) -> bool:
        return self.answer is not None and not self.answer.accept

    @property
    def takes_final(self) -> bool:
        """Whether it is due the final model under a tariff, if the run ends now."""
        return self.answer is not None and self.answer.agrees_to_pay and not self.suspended

    @property
    def status(self) -> Status:
        if self.suspended:
            return Status.SUSPENDED
        return Status.LEFT if self.away >= ROUNDS_TO_LEAVE else Status.ACTIVE

    def deserves_final_model(self, rounds: int) -> bool:
        """Whether it is paid up and in good standing. A run of one round has nothing to buy."""
        customer = self.has_bought or (rounds == 1 and self.accepted)
        return customer and not (self.suspended or self.missed or self.held)

    def buy(self, offer: Offer) -> None:
        """Charge for an accepted offer. The charge is held until the silo is next heard from."""
        self.missed -= offer.missed
        self.has_bought = True
        if offer.by_progress:
            return  # charged when the round is booked
        charges = (
            Posting(kind="price", round=offer.round, amount=offer.price, held=True),
            Posting(kind="catch-up", round=offer.round, amount=offer.catch_up, held=True),
        )
        self.held += tuple(charge for charge in charges if charge.amount)

    def post(self, round_number: int) -> tuple[Posting, ...]:
        """Return this round's postings: all that is held falls due unless the silo is silent."""
        if self.silent:
            return tuple(charge for charge in self.held if charge.round == round_number)
        due, self.held = self.held, ()
        return tuple(charge.model_copy(update={"held": False}) for charge in due)

    def note_presence(self, event: Event) -> None:
        if self.silent or event is Event.DECLINED:
            self.away += 1
        elif event is not Event.IDLE or self.answers_offers:
            self.away = 0
