"""One silo's passage through one round, from its admission to its line in the books."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fmfl_flower.federation.accounts import Account
from fmfl_flower.federation.notices import Cargo
from fmfl_flower.federation.replies import SoundReply
from fmfl_flower.ledger.records import Event, Line, Offer, Posting, Reply
from fmfl_flower.mechanism.protocol import Action, Admission, Assessment

MOST_CLAIMS = 16
CARGO = {
    Event.FIRST_CONTACT: Cargo.START,
    Event.AUDITED: Cargo.START,
    Event.SERVED: Cargo.CURRENT,
}


@dataclass
class Turn:
    name: str
    account: Account
    event: Event
    notes: list[str] = field(default_factory=list)
    audited_too: bool = False  # beside its work
    may_join: bool = False  # it is served in this round, if it answers the start and accepts
    bought: Offer | None = None
    missed: int = 0  # the rounds added to its arrears in this one
    reply: Reply = Reply.NOT_ASKED
    claims: Mapping[str, float] = field(default_factory=dict)
    admitted: bool = False  # its update went to the strategy
    weight: float | None = None
    assessment: Assessment | None = None
    replaced: bool = False  # in this round, under a tariff

    @property
    def cargo(self) -> Cargo:
        return CARGO.get(self.event, Cargo.NOTHING)

    @property
    def may_be_quoted(self) -> bool:
        """Whether it could be served next round. A suspended silo could, if it passes an audit."""
        if self.account.suspended or not self.account.contacted:
            return self.cargo is not Cargo.NOTHING
        return True

    @property
    def forfeits_presence(self) -> bool:
        """An audit counts as presence only if it is answered and leaves the silo admitted."""
        return self.cargo is Cargo.START and (self.account.suspended or not self.reply.is_sound)

    def miss(self, rounds: int = 1) -> None:
        self.missed += rounds
        self.account.missed += rounds

    def excuse(self, rounds: int, *, fee: int) -> None:
        """Take rounds that it had under another name off a newcomer's arrears, and its offer."""
        if rounds <= 0:
            return
        account = self.account
        self.miss(-rounds)
        self.notes.append("taken for a node that has gone, it does not pay again for its rounds")
        if account.offer:
            owed = {"missed": account.missed, "catch_up": account.missed * fee}
            account.offer = account.offer.model_copy(update=owed)
        if account.answer and not account.answer.standing_order:
            account.answer = None  # it answered for other amounts, and gets a new offer

    def take_over(self, earlier: "Turn") -> None:
        """Under a tariff, take on the credit that it had under another name, and the charges."""
        self.account.credit, earlier.account.credit = earlier.account.credit, None
        self.account.contribution, earlier.account.contribution = earlier.account.contribution, 0.0
        earlier.replaced = True
        self.notes.append("taken for a node that has gone, it takes over that node's account")
        earlier.notes.append("taken to be back under another name, which its account moves to")

    def join(self) -> None:
        """Serve it after all. The list price that it has just accepted covers any model."""
        first = self.event is Event.FIRST_CONTACT
        self.notes = [f"{'at first contact' if first else 'on its return'} it got the start too"]
        self.event = Event.SERVED
        self.buy()

    def buy(self) -> None:
        assert self.account.offer is not None
        self.bought = self.account.offer
        self.account.buy(self.bought)

    def receive(self, reply: SoundReply | None, fault: str | None) -> None:
        if fault:
            self.drop(fault)
        elif reply is None:
            self.reply = Reply.MISSING
            self.notes.append("no reply came")
        else:
            self.reply = Reply.MEASURED
            self.account.contacted = True
            self.account.size = self.account.size or reply.examples

    def drop(self, fault: str) -> None:
        self.reply, self.weight, self.admitted = Reply.MALFORMED, None, False
        self.notes.append(f"reply dropped: {fault}")

    def admit(self, weight: float, *, claimed: float) -> None:
        self.reply, self.weight, self.admitted = Reply.AGGREGATED, weight, True
        if weight < claimed:
            self.notes.append(f"its claim of {claimed:,.0f} examples counts as {weight:,.0f}")

    def withhold(self) -> None:
        if self.reply is Reply.AGGREGATED:
            self.reply, self.weight = Reply.MEASURED, None

    def assess(self, assessment: Assessment) -> None:
        self.assessment = assessment
        self.account.suspended = assessment.suspended
        self.account.verdict = assessment.reason
        self.account.credit = assessment.credit
        if assessment.contribution is not None and math.isfinite(assessment.contribution):
            self.account.contribution = float(assessment.contribution)

    def line(self, round_number: int, *, catch_up_fee: int) -> Line:
        """Settle the silo's account, and return what goes on record."""
        account, assessment = self.account, self.assessment or Assessment()
        postings = account.post(round_number)
        delivered = 0.0
        if self.bought and self.reply.is_sound:
            delivered = min(1.0, max(0.0, float(assessment.delivered)))
            if amount := round(self.bought.on_delivery * delivered):
                postings += (Posting(kind="on delivery", round=round_number, amount=amount),)
        account.note_presence(self.event)
        reasons = dict.fromkeys(filter(None, [*self.notes, account.verdict]))
        return Line(
            silo=self.name,
            event=self.event,
            reply=self.reply,
            status=account.status,
            reason="; ".join(reasons),
            contribution=account.contribution,
            figures=finite(assessment.figures),
            claims=dict(self.claims),
            size=account.size,
            weight=self.weight,
            delivered=delivered,
            postings=postings,
            missed_fee=self.missed * catch_up_fee,
            offer=account.offer,
            answer=account.answer,
            credit=account.credit,
        )


def before_screening(
    account: Account, *, connected: bool, chosen: bool, gated: bool
) -> tuple[Event, str] | None:
    """Return what happens to a silo whose case needs no mechanism, and why."""
    if not connected:
        return Event.ABSENT, "not connected"
    if not gated:
        return (Event.SERVED, "") if chosen else (Event.IDLE, "not sampled")
    if account.declined and not account.suspended:
        assert account.answer is not None
        return Event.DECLINED, f"declined: {account.answer.reason or 'no reason given'}"
    if not chosen:
        return (Event.BARRED, "") if account.suspended else (Event.IDLE, "not sampled")
    if not account.contacted:
        return Event.FIRST_CONTACT, ""
    return None


def after_screening(account: Account, admission: Admission) -> tuple[Event, str]:
    """Return what happens to a screened silo, and why. Only one that accepted is served."""
    if admission.action is Action.BAR:
        return Event.BARRED, admission.reason
    if admission.action is Action.AUDIT:
        return Event.AUDITED, admission.reason
    if account.silent:
        # Sending the model again would run up charges on a node that may be down.
        return Event.AUDITED, "it gets the starting checkpoint until it replies again"
    if not account.accepted:
        reason = "" if admission.audit else admission.reason
        return Event.IDLE, reason or "it holds no offer for this round"
    return Event.SERVED, admission.reason


def finite(figures: Mapping[str, object], most: int | None = None) -> dict[str, float]:
    """Return the figures that are finite numbers, which is all that the books can hold."""
    numbers = [
        (key[:64], float(value))
        for key, value in figures.items()
        if isinstance(value, int | float | np.number) and -math.inf < value < math.inf
        if not isinstance(value, int) or value.bit_length() <= 64
    ]
    return dict(numbers[:most])
