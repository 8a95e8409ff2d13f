"""A run in plain words: the answers at the top of the report, and each silo's story."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fmfl_flower.ledger.outcome import Outcome
from fmfl_flower.ledger.records import Event, Reply, Status
from fmfl_flower.mechanism.settlement import Tariff
from fmfl_flower.report.benefit import WITHIN_NOISE, alternatives, is_doubtful, overall_gain
from fmfl_flower.report.history import Change, History, SiloHistory
from fmfl_flower.report.share import ShareExplanation
from fmfl_flower.report.wording import MEASURES, counted, measure_name, score, sentence, spans

MOST_CHANGES = 8
MEANINGS = {
    "accuracy": "Accuracy is the part of the rows that a model labelled correctly.",
    "f1_macro": "Macro F1 falls with misses and with false alarms, and counts every class equally.",
    "auc": "AUC is the chance that a model ranks two rows of different classes in the right order.",
    "exact_match": "Exact match is the part of the prompts that got exactly the expected answer.",
    "loss": "Loss measures how unlikely a model finds the right answers, so lower is better.",
}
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
    "progress": "for the model's progress",
    "discount": "as its discount",
    "refund": "as its refund",
    "credit": "in credits",
}


class Finding(NamedTuple):
    question: str
    answer: str
    detail: str
    alarm: bool = False


def findings(history: History) -> list[Finding]:
    return [_quality(history), *_benefit(history), _standings(history), _coverage(history)]


def measures(outcome: Outcome) -> list[str]:
    """Return the measures in which the final model was scored, the headline first."""
    ordered = dict.fromkeys([outcome.headline, *MEASURES, *outcome.metrics])
    return [measure for measure in ordered if measure in outcome.metrics]


def table_caption(history: History) -> Iterator[str]:
    """Explain the columns of the table of members."""
    yield "Rows are those trained on, as enrolled or else as the member stated them."
    if history.outcome and history.gains:
        lower = history.outcome.headline == "loss"
        yield (
            "The score alone is that of a model which the member trained on its own data and sent "
            "in. Nobody can check how it was trained, so it moves no money. The gain is how much "
            f"{'lower' if lower else 'higher'} the shared model's score is."
        )
        if any(is_doubtful(gain) for gain in history.gains.values()):
            yield f"A gain marked “{WITHIN_NOISE}” could be due to the choice of test rows."
    elif history.accounts.closing:
        yield "No member trained a model alone in this run, so gains were not measured."
    if history.shares:
        yield "The share is the member's part of all contributions, and lowers its bill."
        if any(share.error for share in history.shares.values()):
            yield "Its error is one standard error, in points."
    if any(silo.account.paid < 0 for silo in history.silos):
        yield "A negative bill is paid to the member."


def _benefit(history: History) -> Iterator[Finding]:
    if found := [gain for silo, gain in history.gains.items() if silo in history.entitled]:
        answer, detail = overall_gain(found)
        if uncounted := len(history.silos) - len(found):
            detail += (
                f" This leaves out {counted(uncounted, 'member')} with no final model or no "
                "score alone."
            )
        yield Finding("Who did better than alone?", answer, detail, answer.startswith("None"))


def _final_quality(outcome: Outcome) -> tuple[str, str]:
    measure = outcome.headline
    detail = [
        f"The run kept the model of round {outcome.round}, and scored it on "
        f"{counted(outcome.test_rows, 'test row')}.",
        *alternatives(measure, outcome),
    ]
    if measure == "f1_macro":
        detail.append(
            "Macro F1 counts every class equally. It comes first because the classes are "
            "unbalanced, so a model could miss the rare ones and still be accurate."
        )
    elif measure == "loss":
        detail.append("A lower loss is better.")
    if (exact := outcome.metrics.get("exact_match")) is not None:
        before = outcome.untuned.get("exact_match")
        detail.append(
            f"It gave exactly the expected answer to {exact:.1%} of the prompts"
            + ("." if before is None else f", and the untuned model to {before:.1%}.")
        )
    return f"{score(measure, outcome.metrics[measure])} {measure_name(measure)}", " ".join(detail)


def _quality(history: History) -> Finding:
    question, measure, outcome = "How good did the model get?", history.measure, history.outcome
    if outcome and outcome.headline in outcome.metrics:
        return Finding(question, *_final_quality(outcome))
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
        detail += f" {counted(back, 'member')} came back from a suspension."
    question = "Who was suspended?"
    if history.opening.observe:
        question = "Who would have been suspended?"
        detail += " This run only observed, and kept nobody out."
    answer = f"{len(suspended) or 'None'} of {counted(len(history.silos), 'member')}"
    return Finding(question, answer, detail, alarm=bool(suspended))


def _coverage(history: History) -> Finding:
    question, accounts = "Did the operator cover its costs?", history.accounts
    if history.tariff:
        return _coverage_by_value(question, history, history.tariff)
    cost = f"{history.money(accounts.cost)} {history.opening.currency}"
    if history.opening.observe:
        offered = sum(
            offer.amount
            for silo in history.silos
            for served in [set(silo.rounds[Event.SERVED])]
            for offer in silo.offers
            if offer.round in served
        )
        detail = f"Its cost was {cost}. Its offers, all accepted, would have brought in"
        return Finding(question, "Nobody was charged", f"{detail} {history.money(offered)}.")
    flow = "took in" if accounts.revenue >= 0 else "paid out"
    detail = f"It {flow} {history.money(abs(accounts.revenue))} net, and its own cost was {cost}."
    if held := sum(silo.account.held for silo in history.silos):
        detail += f" Another {history.money(held)} is held for members that did not reply."
    surplus = accounts.revenue - accounts.cost
    if surplus < 0:
        return Finding(question, f"No, {history.money(-surplus)} short", detail, alarm=True)
    return Finding(
        question, f"Yes, {history.money(surplus)} over" if surplus else "Yes, exactly", detail
    )


def _coverage_by_value(question: str, history: History, tariff: Tariff) -> Finding:
    accounts, money = history.accounts, history.money
    cost = f"{money(tariff.operator_cost)} {history.opening.currency}"
    if history.opening.observe:
        total = sum(history.would_pay.values())
        detail = f"Its cost is {cost}, and the bills would have added up to {money(total)}."
        return Finding(question, "Nobody was charged", detail)
    if accounts.settlement is None:
        detail = (
            f"Its cost is {cost}. The members have been charged {money(accounts.revenue)} so far. "
            "Their discounts and refunds follow when the run ends, or with fmfl settle."
        )
        return Finding(question, "Not settled yet", detail)
    pool = accounts.settlement.pool
    detail = f"Its cost was {cost}. After discounts, it took in {money(pool.prices)}"
    detail += f" and refunded {money(refunds)}." if (refunds := tariff.surplus(pool)) else "."
    if credited := history.total("credit"):
        detail += f" It also granted {money(-credited)} in credits, at its own expense."
    if accounts.settlement.shortfall:
        detail += " It bears the shortfall. More members or a higher list price would narrow it."
    if short := accounts.cost - accounts.revenue:
        return Finding(question, f"No, {money(short)} short", detail, alarm=True)
    return Finding(question, "Yes, exactly", detail)


def story(silo: SiloHistory, history: History) -> list[str]:
    """Return a silo's story as paragraphs: what it did, how it was judged, and what it paid."""
    parts = (
        _attendance(silo),
        _judgements(silo, history),
        _share(silo, history),
        _payments(silo, history),
    )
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
            what = f"credited it {history.money(-act.amount)}" if act.amount else "reinstated it"
            yield sentence(f"After round {after} the operator {what}: {act.reason}")
    reason, last = silo.account.reason, silo.changes[-1] if silo.changes else None
    if reason and not (last and (last.status is Status.SUSPENDED or reason in last.reason)):
        yield sentence(f"Last on record: {reason}")


def _share(silo: SiloHistory, history: History) -> Iterator[str]:
    account = silo.account
    if history.accounts.settlement and account.bill and account.status is not Status.SUSPENDED:
        reasons = ShareExplanation(account.bill, account, history.opening).reasons()
        yield f"Its statement says: “{' '.join(reasons)}”"


def _payments(silo: SiloHistory, history: History) -> Iterator[str]:
    account, closing = silo.account, history.accounts.closing
    parts = [
        f"{history.money(silo.posted[k])} {words}" for k, words in POSTED.items() if silo.posted[k]
    ]
    verb = "Paid" if account.paid >= 0 else "Was paid"
    if history.tariff and not history.accounts.settlement and account.paid > 0:
        verb = "So far it is charged"
    total = f"{verb} {history.money(abs(account.paid))}"
    total += f" {history.opening.currency}"
    yield f"{total}: {', '.join(parts)}." if len(parts) > 1 else f"{total}."
    if account.held:
        yield f"Another {history.money(account.held)} is held until it is heard from."
    offer = account.line.offer if account.line else None
    if offer and account.status is not Status.SUSPENDED and history.priced:
        amount = history.money(offer.price + offer.on_delivery)
        what = f"Its last offer, for round {offer.round}, was {amount}"
        yield sentence(f"{what}: {offer.reason}" if offer.reason else what)
    if closing and silo.name in closing.undelivered:
        yield "It is entitled to the final model, which could not be delivered to it."
    elif closing:
        entitled = silo.name in closing.delivered_to
        yield f"It is {'' if entitled else 'not '}entitled to the final model."
