"""A run in plain words: the three answers at the top of the report, and each silo's story."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fmfl_flower.ledger.records import Event, Reply, Status
from fmfl_flower.report.history import Change, History, SiloHistory
from fmfl_flower.report.wording import counted, money, sentence, spans

MOST_CHANGES = 8
EVENTS = {
    Event.FIRST_CONTACT: "Got the starting checkpoint, free, in",
    Event.SERVED: "Got the current model in",
    Event.AUDITED: "Audited, free, in",
    Event.DECLINED: "Declined",
    Event.BARRED: "Kept out of",
    Event.ABSENT: "Absent from",
    Event.IDLE: "Sat out",
}
TROUBLES = {Reply.MISSING: "No reply came in", Reply.MALFORMED: "Its reply was dropped in"}
CHANGES = {Status.SUSPENDED: "Suspended in", Status.LEFT: "Left in", Status.ACTIVE: "Back in"}
POSTED = {
    "price": "in prices",
    "catch-up": "in catch-up fees",
    "on delivery": "on delivery",
    "credit": "in credits",
}


class Finding(NamedTuple):
    question: str
    answer: str
    detail: str
    alarm: bool = False


def score(measure: str, value: float) -> str:
    return f"{value:.1%}" if measure == "accuracy" else f"{value:.4g}"


def findings(history: History) -> list[Finding]:
    return [_quality(history), _standings(history), _coverage(history)]


def _quality(history: History) -> Finding:
    question, measure = "How good did the model get?", history.measure
    if measure is None:
        why = "This run scored the model on no held-out data."
        return Finding(
            question, "Not measured", why if history.accounts.rounds else "No round has ended yet."
        )
    values = history.metrics[measure]
    first, last = min(values), max(values)
    best = (max if measure == "accuracy" else min)(reversed(values), key=values.__getitem__)
    detail = f"On held-out data after round {last}"
    if first < last:
        detail += f", from {score(measure, values[first])} after round {first}"
    if best not in (first, last):
        detail += f". Its best was {score(measure, values[best])}, after round {best}"
    return Finding(question, f"{score(measure, values[last])} {measure}", f"{detail}.")


def _standings(history: History) -> Finding:
    suspended, left = history.having(Status.SUSPENDED), history.having(Status.LEFT)
    detail = f"{len(history.having(Status.ACTIVE)):,} in good standing"
    detail += f", and {len(left):,} left." if left else "."
    back = sum(
        any(change.status is Status.SUSPENDED for change in silo.changes)
        for silo in history.having(Status.ACTIVE)
    )
    if back:
        detail += f" {counted(back, 'silo')} came back from a suspension."
    question = "Who was suspended?"
    if history.opening.observe:
        question = "Who would have been suspended?"
        detail += " This run only observed, and kept nobody out."
    answer = f"{len(suspended) or 'None'} of {counted(len(history.silos), 'silo')}"
    return Finding(question, answer, detail, alarm=bool(suspended))


def _coverage(history: History) -> Finding:
    question, accounts = "Did the operator cover its costs?", history.accounts
    cost = f"{money(accounts.cost)} {history.opening.currency}"
    if history.opening.observe:
        offered = sum(
            offer.amount
            for silo in history.silos
            for served in [set(silo.rounds[Event.SERVED])]
            for offer in silo.offers
            if offer.round in served
        )
        detail = f"Its cost was {cost}. Its offers, all accepted, would have brought in"
        return Finding(question, "Nobody was charged", f"{detail} {money(offered)}.")
    flow = "took in" if accounts.revenue >= 0 else "paid out"
    detail = f"It {flow} {money(abs(accounts.revenue))} net, and its own cost was {cost}."
    if held := sum(silo.account.held for silo in history.silos):
        detail += f" Another {money(held)} is held for silos that did not reply."
    surplus = accounts.revenue - accounts.cost
    if surplus < 0:
        return Finding(question, f"No, {money(-surplus)} short", detail, alarm=True)
    return Finding(question, f"Yes, {money(surplus)} over" if surplus else "Yes, exactly", detail)


def story(silo: SiloHistory, history: History) -> list[str]:
    """Return a silo's story as paragraphs: what it did, how it was judged, and what it paid."""
    parts = (_attendance(silo), _judgements(silo, history), _payments(silo, history))
    return [paragraph for part in parts if (paragraph := " ".join(part))]


def _attendance(silo: SiloHistory) -> Iterator[str]:
    if not silo.cells:
        yield "It is enrolled, and has not connected."
    for event, opening in EVENTS.items():
        if rounds := silo.rounds.get(event):
            yield f"{opening} {spans(rounds)}."
    for reply, rounds in silo.troubles.items():
        yield f"{TROUBLES[reply]} {spans(rounds)}."


def suspension(silo: SiloHistory) -> str:
    """Say when and why a silo was suspended, which may have been in an earlier run."""
    if silo.changes and silo.changes[-1].reason:
        return _told(silo.changes[-1])
    return sentence(silo.account.reason or "No reason is on record")


def _told(change: Change) -> str:
    what = f"{CHANGES[change.status]} round {change.round}"
    # A mechanism's reason may say as much itself.
    reason = re.sub(f"^.*{what}: ", "", change.reason, flags=re.IGNORECASE)
    return sentence(f"{what}: {reason}" if reason else what)


def _judgements(silo: SiloHistory, history: History) -> Iterator[str]:
    if (earlier := len(silo.changes) - MOST_CHANGES) > 0:
        yield f"Its standing changed {counted(earlier, 'time')} before what follows."
    yield from map(_told, silo.changes[-MOST_CHANGES:])
    for after, act in history.adjustments:
        if act.silo == silo.name:
            what = f"credited it {money(-act.amount)}" if act.amount else "reinstated it"
            yield sentence(f"After round {after} the operator {what}: {act.reason}")
    reason, last = silo.account.reason, silo.changes[-1] if silo.changes else None
    if reason and not (last and (last.status is Status.SUSPENDED or reason in last.reason)):
        yield sentence(f"Last on record: {reason}")


def _payments(silo: SiloHistory, history: History) -> Iterator[str]:
    account, closing = silo.account, history.accounts.closing
    parts = [f"{money(silo.posted[k])} {words}" for k, words in POSTED.items() if silo.posted[k]]
    total = f"{'Paid' if account.paid >= 0 else 'Was paid'} {money(abs(account.paid))}"
    total += f" {history.opening.currency}"
    yield f"{total}: {', '.join(parts)}." if len(parts) > 1 else f"{total}."
    if account.held:
        yield f"Another {money(account.held)} is held until it is heard from."
    offer = account.line.offer if account.line else None
    if offer and account.status is not Status.SUSPENDED and history.priced:
        what = (
            f"Its last offer, for round {offer.round}, was {money(offer.price + offer.on_delivery)}"
        )
        yield sentence(f"{what}: {offer.reason}" if offer.reason else what)
    if closing and silo.name in closing.undelivered:
        yield "It is entitled to the final model, which could not be delivered to it."
    elif closing:
        entitled = silo.name in closing.delivered_to
        yield f"It is {'' if entitled else 'not '}entitled to the final model."
