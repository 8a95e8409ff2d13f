"""What the books hold. Amounts are whole minor units, positive where the silo pays the server."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field, JsonValue

from fmfl_flower.frozen import Frozen
from fmfl_flower.ledger.outcome import Outcome
from fmfl_flower.mechanism.settlement import Credit, Pool, Tariff
from fmfl_flower.mechanism.terms import DECIMALS

Progress = Annotated[float, Field(ge=0, le=1)]


class Status(StrEnum):
    ACTIVE = "active"
    SUSPENDED = "suspended"
    LEFT = "left"


class Event(StrEnum):
    """What the server did with a silo in a round."""

    FIRST_CONTACT = "first contact"  # sent the starting checkpoint, free
    SERVED = "served"  # sent the current model
    AUDITED = "audited"  # sent the perturbed starting checkpoint, free
    DECLINED = "declined"  # it turned this round's offer down
    ABSENT = "absent"  # not connected, or it left this round's offer unanswered
    BARRED = "barred"  # the mechanism kept it out
    IDLE = "idle"  # not chosen, through no fault of its own

    @property
    def sends_start(self) -> bool:
        return self in (Event.FIRST_CONTACT, Event.AUDITED)

    @property
    def misses_round(self) -> bool:
        return self in (Event.DECLINED, Event.ABSENT, Event.BARRED)


class Reply(StrEnum):
    """What became of the training that a silo was asked for."""

    NOT_ASKED = "not asked"
    MISSING = "missing"
    MALFORMED = "malformed"
    MEASURED = "measured"  # sound, but not aggregated: an audit, or withheld
    AGGREGATED = "aggregated"

    @property
    def is_sound(self) -> bool:
        return self in (Reply.MEASURED, Reply.AGGREGATED)


class Enrolment(Frozen):
    """What the operator knows of a silo beforehand."""

    size: float | None = Field(default=None, gt=0)
    agreed_cost: float = Field(default=1.0, gt=0)
    declared: dict[str, float] = Field(default_factory=dict)
    key: str | None = None  # its Ed25519 public key in hex; else the first that it signs with
    suspended_because: str | None = None  # a standing carried over from an earlier run
    behaviour: str | None = None  # a simulation's label, for the report; no mechanism sees it


class Opening(Frozen):
    """The first entry: the terms, on record before round 1."""

    kind: Literal["opening"] = "opening"
    mechanism: str
    terms: dict[str, JsonValue]
    tariff: Tariff | None = None  # if bills follow value, and not a price per round
    observe: bool = False
    start_hash: str
    enrolments: dict[str, Enrolment] = Field(default_factory=dict)
    # The run's other settings. Resuming with different ones is refused.
    settings: dict[str, JsonValue] = Field(default_factory=dict)

    @property
    def currency(self) -> str:
        return str(self.terms.get("currency", "credits"))

    @property
    def decimals(self) -> int:
        return self.tariff.decimals if self.tariff else DECIMALS


class Offer(Frozen):
    """The terms on which one silo may buy one round.

    An offer `by_progress` has the list price as its `price`. The round's model then costs that
    times its progress beyond the best model that the silo holds.
    """

    round: int
    price: int
    on_delivery: int = 0
    catch_up: int = 0
    missed: int = 0  # the rounds that `catch_up` pays for
    effort: float = 1.0
    figures: dict[str, float] = Field(default_factory=dict)
    reason: str = ""
    by_progress: bool = False
    decimals: int = Field(default=DECIMALS, ge=0, le=4)


class Answer(Frozen):
    accept: bool
    reason: str = Field(default="", max_length=1000)
    standing_order: bool = False  # written by the server for a client that never answers offers
    key: str | None = Field(default=None, max_length=64)
    signature: str | None = Field(default=None, max_length=128)
    # It declines to train, but accepts the list price for the final model if the run ends here.
    takes_final: bool = False

    @property
    def agrees_to_pay(self) -> bool:
        return self.accept or self.takes_final


class Posting(Frozen):
    """One amount for one round.

    A `held` posting is not owed yet: the model was sent and no reply came. The same posting
    appears once more, no longer held, in the round in which it falls due.
    """

    kind: Literal["price", "catch-up", "on delivery", "progress"]
    round: int
    amount: int
    held: bool = False


class Line(Frozen):
    """One silo in one round. It holds no other silo's figures."""

    silo: str
    event: Event
    reply: Reply = Reply.NOT_ASKED
    status: Status = Status.ACTIVE
    reason: str = ""
    contribution: float = 0.0
    figures: dict[str, float] = Field(default_factory=dict)
    claims: dict[str, float] = Field(default_factory=dict)
    size: float | None = None
    weight: float | None = None  # what its update counted for, if it was aggregated
    delivered: float = 0.0  # the share of the amount on delivery that fell due
    postings: tuple[Posting, ...] = ()
    missed_fee: int = 0  # added to its arrears, which a later offer's catch-up fee clears
    offer: Offer | None = None  # for the next round
    answer: Answer | None = None
    # The rest is for bills by value.
    sent: Progress | None = None  # of the last round's model, if it was sent that
    progress: Progress = 0.0  # of the best model that it is known to have got
    held: int = 0  # what a better one would cost, which was sent and never answered; not owed
    credit: Credit | None = None
    replaced: bool = False  # it is back under another name, which takes over its charges

    @property
    def accepted(self) -> Offer | None:
        return self.offer if self.answer and self.answer.accept else None

    @property
    def agreed(self) -> Offer | None:
        """The offer whose price it agreed to, for the next round or for the final model alone."""
        return self.offer if self.answer and self.answer.agrees_to_pay else None

    @property
    def takes_final(self) -> bool:
        """Whether it is due the final model under a tariff, if this is its last line."""
        return self.agreed is not None and self.status is not Status.SUSPENDED


class Round(Frozen):
    kind: Literal["round"] = "round"
    round: int
    model_hash: str
    cost: int  # ξ‖Δω‖²
    revenue: int  # the sum of the postings that are not held
    metrics: dict[str, float] = Field(default_factory=dict)  # "accuracy" and "loss", if measured
    note: str = ""
    progress: Progress | None = None  # of its model, if bills follow value
    best_hash: str | None = None  # of the earlier model that this round sets aside as the best
    lines: tuple[Line, ...]


class Adjustment(Frozen):
    """An act of the operator. A credit's `amount` is negative."""

    kind: Literal["reinstatement", "credit"]
    silo: str
    amount: int = Field(default=0, le=0)
    reason: str = Field(min_length=1)


class Closing(Frozen):
    """The end of a run. A later `--resume` with more rounds may follow it."""

    kind: Literal["closing"] = "closing"
    stopped_because: str
    delivered_to: tuple[str, ...] = ()  # the silos that got the final model
    undelivered: tuple[str, ...] = ()  # those that are due it, and could not be given it
    final_round: int | None = None  # whose model that is, if not the last round's
    progress: Progress | None = None  # of that model, if bills follow value
    outcome: Outcome | None = None

    def seen_by(self, silo: str) -> "Closing":
        """Return it without other silos' names and scores, or anyone's sample rows."""
        outcome = self.outcome
        if outcome:
            own = {name: scores for name, scores in outcome.alone.items() if name == silo}
            outcome = outcome.model_copy(update={"alone": own, "samples": ()})
        return self.model_copy(
            update={
                "delivered_to": (silo,) * (silo in self.delivered_to),
                "undelivered": (silo,) * (silo in self.undelivered),
                "outcome": outcome,
            }
        )


class Bill(Frozen):
    """One silo's part of a settlement. It covers the whole run, and replaces any earlier one."""

    silo: str
    progress: Progress  # of the best model that it got, the final one included
    charge: int
    discount: int
    refund: int
    net: int  # the charge less the discount and the refund
    amount: int  # what this entry adds to its account: the net bill less all billed before
    held: int = 0  # what a better model would cost, which it was sent or is due; not owed
    credit: float = Field(ge=0)  # as it counts: none for a suspended silo
    share: float
    share_error: float | None = None  # one standard error
    pool: Pool


class Settlement(Frozen):
    """Follows a closing, and any reinstatement after one, if bills follow value."""

    kind: Literal["settlement"] = "settlement"
    pool: Pool
    shortfall: int  # the operator's cost that the bills leave uncovered
    lines: tuple[Bill, ...]


Entry = Opening | Round | Adjustment | Closing | Settlement
SiloRecord = Line | Adjustment | Bill
