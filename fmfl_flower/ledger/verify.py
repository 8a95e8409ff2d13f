"""Checking a whole ledger: the chain, the signatures, every price and the balance."""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fmfl_flower.ledger import summary
from fmfl_flower.ledger.accounts import Accounts
from fmfl_flower.ledger.chain import BrokenBooks, Head, Row, require_pinned
from fmfl_flower.ledger.differences import differences, incompatibilities
from fmfl_flower.ledger.keys import local_operator
from fmfl_flower.ledger.reading import Reading
from fmfl_flower.ledger.receipts import acceptance_holds
from fmfl_flower.ledger.records import (
    Adjustment,
    Closing,
    Line,
    Offer,
    Opening,
    Reply,
    Round,
    Settlement,
    SiloRecord,
)
from fmfl_flower.ledger.rules.breach import Breach, money
from fmfl_flower.ledger.rules.silo import Rulebook, SiloRules
from fmfl_flower.ledger.settling import settlement_due
from fmfl_flower.mechanism.protocol import Mechanism

THREADS = min(os.cpu_count() or 1, 8)
SMALLEST_SHARE = 16  # of a round's lines, for one thread


@dataclass
class Verification:
    """What was checked, in books that hold."""

    head: Head
    accounts: Accounts
    prices_recomputed: bool = False
    # Offers by their answer: "signed", "unsigned" (as by a standing order) or "not accepted".
    offers: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    signer_known: bool = False  # the key was pinned, or is this machine's own
    unconfirmed: list[str] = field(default_factory=list)  # what rests on the signer's word alone


def verify(
    folder: str | Path, *, operator_key: str | None = None, mechanism: type[Mechanism] | None = None
) -> Verification:
    """Check the books in `folder`, or raise `BrokenBooks` naming the first bad entry.

    `operator_key` is the public key, in hex, that must have signed them. `mechanism` is the class
    of a mechanism that is not built in; without it, such a run's prices are not recomputed.
    """
    # Read first: a run that is going writes its summary after the entry that it sums up.
    claimed = _read_summary(Path(folder) / summary.FILE_NAME)
    reading = Reading(folder, check_checkpoint=True)
    require_pinned(reading.head.operator_key, operator_key)
    found = Verification(reading.head, reading.accounts)
    found.signer_known = operator_key is not None or local_operator() == found.head.operator_key
    summed_up = None
    with ThreadPoolExecutor(THREADS) as threads:
        auditor = _Auditor(found, mechanism, threads)
        for row in reading:
            auditor.check(row)
            if claimed and claimed.get("entries") == row.number + 1:
                summed_up = summary.summary_of(found.accounts)
    auditor.require_settled()
    found.unconfirmed = auditor.unconfirmed()
    if claimed is not None:
        _compare_summary(claimed, summed_up, found)
    return found


class _Auditor:
    """Holds each entry, in order, to the rules."""

    _opening: Opening
    _rulebook: Rulebook
    _rules: dict[str, SiloRules]

    def __init__(
        self, found: Verification, custom: type[Mechanism] | None, threads: ThreadPoolExecutor
    ) -> None:
        self._found, self._custom, self._threads = found, custom, threads
        self._members: set[str] = set()  # the silos that have had a line
        self._due: Settlement | None = None  # the entry that has to come next
        self._model_hash = ""

    def unconfirmed(self) -> list[str]:
        found = self._found
        doubts = self._rulebook.on_trust(self._rules.values())
        if found.offers["signed"]:
            doubts.append(
                "that the keys which signed acceptances are the silos' own: only the books say so, "
                "until each silo runs `fmfl check`"
            )
        if found.offers["unsigned"]:
            doubts.append("that the silos gave the acceptances which are unsigned")
        return doubts

    def require_settled(self) -> None:
        if self._due:
            raise BrokenBooks("The books are closed, and lack the settlement that must follow.")

    def check(self, row: Row) -> None:
        entry = row.entry
        if not isinstance(entry, Settlement):
            self.require_settled()
        try:
            match entry:
                case Opening() if row.number == 0:
                    self._open(entry)
                case Opening():
                    self._check_amendment(entry)
                case Round():
                    self._check_round(entry)
                case Adjustment():
                    if entry.silo not in self._members | self._opening.enrolments.keys():
                        raise Breach(f"its {entry.kind} is for {entry.silo!r}, which is no member")
                    self._check_records([entry])
                case Closing():
                    self._check_closing(entry)
                case Settlement():
                    self._check_settlement(entry)
        except Breach as breach:
            which = f" (round {entry.round})" if isinstance(entry, Round) else ""
            raise BrokenBooks(f"Entry {row.number}{which}: {breach}.") from breach
        self._due = settlement_due(self._found.accounts)

    def _open(self, opening: Opening) -> None:
        self._rulebook = Rulebook(opening, self._custom)
        self._found.prices_recomputed = self._rulebook.mechanism is not None
        self._rules = defaultdict(lambda: SiloRules(self._rulebook))
        self._opening = opening

    def _check_amendment(self, opening: Opening) -> None:
        if changes := incompatibilities(self._opening, opening):
            raise Breach(f"the terms changed: {'; '.join(changes)}")
        if opening.tariff != self._opening.tariff:
            raise Breach("the tariff changed")
        if self._opening.enrolments.keys() - opening.enrolments.keys():
            raise Breach("an enrolment was dropped")
        if self._found.accounts.rounds and opening.start_hash != self._opening.start_hash:
            raise Breach("the starting model changed")
        self._opening = opening

    def _check_round(self, entry: Round) -> None:
        lines, found = entry.lines, self._found
        quotes, enrolments = self._rulebook.quotes, self._opening.enrolments
        silos = {line.silo for line in lines}
        if len(silos) < len(lines):
            raise Breach("a silo has two lines")
        if dropped := self._members - silos:
            raise Breach(f"silo {min(dropped)!r} has no line")
        self._members = silos
        posted = sum(p.amount for line in lines for p in line.postings if not p.held)
        if entry.revenue != posted:
            raise Breach(f"its revenue is {entry.revenue} minor units, and its postings {posted}")
        self._check_cost(entry)
        self._check_progress(entry)
        quotes.open_round(entry, enrolments)
        # Signatures take most of the time, and are checked outside the interpreter's lock.
        size = max(SMALLEST_SHARE, math.ceil(len(lines) / THREADS))
        shares = [lines[at : at + size] for at in range(0, len(lines), size)]
        for counts in self._threads.map(self._check_records, shares):
            found.offers += counts
        quotes.check_round(entry, enrolments)

    def _check_cost(self, entry: Round) -> None:
        moved = any(line.reply is Reply.AGGREGATED for line in entry.lines)
        costless = self._opening.tariff or self._opening.terms.get("xi") == 0
        free = costless or (self._rulebook.charging and not moved)
        if entry.cost < 0 or (entry.cost and free):
            raise Breach(f"its cost of {money(entry.cost)} is not ξ times the model's change")

    def _check_progress(self, entry: Round) -> None:
        if (entry.progress is None) != (self._opening.tariff is None):
            raise Breach("it states its model's progress only if the terms have a list price")
        if entry.progress is None:
            return
        before = self._found.accounts.progress[-2]
        frozen = entry.model_hash == (self._model_hash or self._opening.start_hash)
        if frozen and entry.progress != before:
            raise Breach("its progress has changed, and its model has not")
        self._model_hash = entry.model_hash
        for line in entry.lines:
            if line.sent not in (None, before):
                raise Breach(
                    f"silo {line.silo!r} is charged for a progress of {line.sent}, and the model "
                    f"that it was sent has {before}"
                )

    def _check_settlement(self, entry: Settlement) -> None:
        if self._due is None:
            raise Breach("no closing or reinstatement calls for this settlement")
        self._check_records(entry.lines)
        given, right = (
            side.model_dump()
            | {"lines": {repr(bill.silo): bill.model_dump() for bill in side.lines}}
            for side in (entry, self._due)
        )
        for path, stated, recomputed in differences(given, right):
            raise Breach(f"it gives {path} as {stated!r:.80}, and the books as {recomputed!r:.80}")
        if len(entry.lines) != len(self._due.lines):
            raise Breach("a silo has two bills")

    def _check_closing(self, entry: Closing) -> None:
        accounts, final = self._found.accounts, entry.final_round
        if final is not None and not 0 < final < accounts.rounds:
            raise Breach(f"its final model is of round {final}, which is no earlier round")
        progress = accounts.progress[final or -1] if self._opening.tariff else None
        if entry.progress != progress:
            raise Breach(f"it gives the final model a progress of {entry.progress}, not {progress}")
        listed = Counter((*entry.delivered_to, *entry.undelivered))
        for silo in sorted({*listed, *self._members}):
            due = self._rules[silo].due_final_model
            if listed[silo] > (due is not False):
                raise Breach(f"silo {silo!r} is listed for a final model that it is not due")
            if due and self._rulebook.charging and not listed[silo]:
                raise Breach(f"silo {silo!r} is paid up, and is not listed for the final model")

    def _check_records(self, records: Sequence[SiloRecord]) -> Counter[str]:
        counts = Counter[str]()
        for record in records:
            try:
                self._rules[record.silo].check(record, self._found.accounts.rounds)
                if isinstance(record, Line) and record.offer:
                    counts[self._check_answer(record, record.offer)] += 1
            except Breach as breach:
                raise Breach(f"silo {record.silo!r} {breach}") from breach
        return counts

    def _check_answer(self, line: Line, offer: Offer) -> str:
        if not (line.answer and line.answer.agrees_to_pay):
            return "not accepted"
        key = self._found.accounts.silos[line.silo].key
        if key is None:
            return "unsigned"
        run, signature = self._found.head.run, line.answer.signature or ""
        if not acceptance_holds(key, signature, run=run, silo=line.silo, offer=offer):
            raise Breach("has an acceptance that lacks its signature")
        return "signed"


def _read_summary(path: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        return {}


def _compare_summary(
    claimed: dict[str, Any], true: summary.Summary | None, found: Verification
) -> None:
    remedy = "Delete it to check the ledger alone."
    if true is None:
        raise BrokenBooks(
            f"{summary.FILE_NAME} does not sum up any part of this ledger of {found.head.length} "
            f"entries: it was edited, or the ledger was put back to an earlier state. {remedy}"
        )
    sides = [claimed, true.model_dump(mode="json")]
    if isinstance(claimed.get("silos"), list) and len(claimed["silos"]) == len(true.silos):
        names = [repr(silo.name) for silo in true.silos]
        sides = [side | {"silos": dict(zip(names, side["silos"], strict=True))} for side in sides]
    for path, given, right in differences(sides[0], sides[1]):
        raise BrokenBooks(
            f"{summary.FILE_NAME} gives {path} as {given!r:.80}, and the ledger as {right!r:.80}. "
            + remedy
        )
    if true.entries < found.head.length:
        found.notes.append(
            f"{summary.FILE_NAME} is right up to entry {true.entries - 1} and lacks the later "
            "ones, as when a run is going or was killed."
        )
