"""Checking a whole ledger: the chain, the signatures, every price and the balance."""

import json
import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fmfl_flower.ledger import summary
from fmfl_flower.ledger.accounts import Accounts, silo_records
from fmfl_flower.ledger.chain import BrokenBooks, Head, Row, require_pinned
from fmfl_flower.ledger.differences import differences, incompatibilities
from fmfl_flower.ledger.keys import signature_holds
from fmfl_flower.ledger.reading import Reading
from fmfl_flower.ledger.receipts import agreement
from fmfl_flower.ledger.records import Opening, Round
from fmfl_flower.ledger.rules import Breach, SiloRules, pricing_of
from fmfl_flower.mechanism.protocol import Mechanism

THREADS = min(os.cpu_count() or 1, 8)
Signed = tuple[str, str, str, bytes]  # a silo, its key, its signature, and what it signed


@dataclass
class Verification:
    """What was checked, in books that hold."""

    head: Head
    accounts: Accounts
    prices_recomputed: bool = False
    offers: int = 0
    signed_acceptances: int = 0
    unsigned_acceptances: int = 0  # standing orders, and silos that keep no key
    notes: list[str] = field(default_factory=list)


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
    summed_up = None
    with ThreadPoolExecutor(THREADS) as threads:
        auditor = _Auditor(found, mechanism, threads)
        for row in reading:
            auditor.check(row)
            if claimed and claimed.get("entries") == row.number + 1:
                summed_up = summary.summary_of(found.accounts)
    if claimed is not None:
        _compare_summary(claimed, summed_up, found)
    return found


class _Auditor:
    def __init__(
        self, found: Verification, custom: type[Mechanism] | None, threads: ThreadPoolExecutor
    ) -> None:
        self._found, self._custom, self._threads = found, custom, threads
        self._rounds = 0

    def check(self, row: Row) -> None:
        entry = row.entry
        place = f"Entry {row.number}"
        try:
            if isinstance(entry, Opening):
                self._check_opening(entry, first=row.number == 0)
            elif isinstance(entry, Round):
                place += f" (round {entry.round})"
                self._check_round(entry)
            for record, _ in silo_records(row):
                try:
                    self._rules[record.silo].check(record, self._rounds)
                except Breach as breach:
                    raise Breach(f"silo {record.silo!r} {breach}") from breach
            if isinstance(entry, Round):
                self._check_acceptances(entry)
        except Breach as breach:
            raise BrokenBooks(f"{place}: {breach}.") from breach

    def _check_opening(self, opening: Opening, *, first: bool) -> None:
        if first:
            pricing = pricing_of(opening, self._custom)
            self._found.prices_recomputed = pricing is not None
            self._rules: dict[str, SiloRules] = defaultdict(
                lambda: SiloRules(pricing, observe=opening.observe)
            )
        elif changes := incompatibilities(self._opening, opening):
            raise Breach(f"the terms changed: {'; '.join(changes)}")
        elif self._opening.enrolments.keys() - opening.enrolments.keys():
            raise Breach("an enrolment was dropped")
        elif self._rounds and opening.start_hash != self._opening.start_hash:
            raise Breach("the starting model changed")
        self._opening: Opening = opening

    def _check_round(self, entry: Round) -> None:
        if entry.round != self._rounds + 1:
            raise Breach(f"it follows round {self._rounds}")
        self._rounds = entry.round
        posted = sum(p.amount for line in entry.lines for p in line.postings if not p.held)
        if entry.revenue != posted:
            raise Breach(f"its revenue is {entry.revenue} minor units, and its postings {posted}")

    def _check_acceptances(self, entry: Round) -> None:
        found, signed = self._found, list[Signed]()
        for line in entry.lines:
            found.offers += line.offer is not None
            if not (line.offer and line.answer and line.answer.accept):
                continue
            if key := found.accounts.silos[line.silo].key:
                agreed = agreement(run=found.head.run, silo=line.silo, offer=line.offer)
                signed.append((line.silo, key, line.answer.signature or "", agreed))
            else:
                found.unsigned_acceptances += 1
        found.signed_acceptances += len(signed)
        shares = [signed[at::THREADS] for at in range(min(THREADS, len(signed)))]
        for forged in self._threads.map(_forged, shares):
            if forged:
                raise Breach(f"silo {forged[0]!r} has an acceptance that lacks its signature")


def _forged(signed: list[Signed]) -> list[str]:
    return [silo for silo, key, mark, agreed in signed if not signature_holds(key, mark, agreed)]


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
    for path, given, right in differences(*sides):
        raise BrokenBooks(
            f"{summary.FILE_NAME} gives {path} as {given!r:.80}, and the ledger as {right!r:.80}. "
            + remedy
        )
    if true.entries < found.head.length:
        found.notes.append(
            f"{summary.FILE_NAME} is right up to entry {true.entries - 1} and lacks the later "
            "ones, as when a run is going or was killed."
        )
