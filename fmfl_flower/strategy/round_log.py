"""What the wrapper adds to Flower's log."""

import logging
from collections import Counter
from collections.abc import Set

from fmfl_flower.ledger.records import Reply, Round, Status
from fmfl_flower.terminal import printable

log = logging.getLogger("flwr")
REPLIES = {
    Reply.MEASURED: "only measured",
    Reply.MALFORMED: "dropped",
    Reply.MISSING: "missing",
}


def log_round(entry: Round, *, suspended_before: Set[str], observing: bool) -> None:
    """Log one line for the round, and one for each silo whose standing it changed."""
    replies = Counter(line.reply for line in entry.lines)
    out = {line.silo for line in entry.lines if line.status is Status.SUSPENDED}
    counts = [
        f"{replies[Reply.AGGREGATED]} of {replies.total() - replies[Reply.NOT_ASKED]} replies "
        "aggregated",
        *(f"{replies[reply]} {text}" for reply, text in REPLIES.items() if replies[reply]),
        f"{len(out)} of {len(entry.lines)} silos suspended",
    ]
    dropped = [f"{x.silo}: {x.reason}" for x in entry.lines if x.reply is Reply.MALFORMED]
    scores = ", ".join(f"{name} {value:.4g}" for name, value in entry.metrics.items())
    text = "; ".join(filter(None, [", ".join(counts), scores, entry.note, *dropped[:1]]))
    level = logging.WARNING if dropped and entry.note else logging.INFO
    log.log(level, "fmfl round %d: %s", entry.round, printable(text))
    for line in entry.lines:
        if (line.silo in out) != (line.silo in suspended_before):
            change = "suspended" if line.silo in out else "admitted again"
            verb = "would be" if observing else "is"
            log.info("fmfl: %s", printable(f"silo {line.silo} {verb} {change}: {line.reason}"))


def log_failure(silo: str | None, reason: object) -> None:
    log.info("fmfl: %s", printable(f"{f'silo {silo}' if silo else 'a client'} failed: {reason}"))
