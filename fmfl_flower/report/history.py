"""A run round by round, gathered from its ledger in one pass."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from fmfl_flower.ledger.accounts import Account
from fmfl_flower.ledger.gain import gains
from fmfl_flower.ledger.reading import Reading
from fmfl_flower.ledger.records import Adjustment, Event, Line, Reply, Round, Settlement, Status
from fmfl_flower.ledger.summary import entitled, natural_order, shares
from fmfl_flower.mechanism.settlement import Stake
from fmfl_flower.report.billing import bill_parts
from fmfl_flower.report.wording import money


class Cell(Enum):
    """What the map shows for one silo in one round. The colours differ in lightness too."""

    SERVED = "served", "#a5cdea"
    FIRST_CONTACT = "first contact", "#3b82c4"
    AUDITED = "audited", "#173f6b"
    DECLINED = "declined", "#f2c14e"
    SUSPENDED = "suspended", "#e0654a"
    RETESTED = "suspended and audited", "#9c2f1b"
    DROPPED = "reply dropped", "#a873c4"
    SILENT = "absent or silent", "#8b949e"
    IDLE = "sat out", "#e6e9ed"
    UNKNOWN = "not a member yet", "#ffffff"

    def __init__(self, label: str, colour: str) -> None:
        self.label, self.colour = label, colour

    @classmethod
    def of(cls, line: Line) -> "Cell":
        if line.status is Status.SUSPENDED:
            return cls.RETESTED if line.event is Event.AUDITED else cls.SUSPENDED
        return BY_REPLY.get(line.reply) or BY_EVENT.get(line.event, cls.IDLE)


BY_REPLY = {Reply.MISSING: Cell.SILENT, Reply.MALFORMED: Cell.DROPPED}
BY_EVENT = {
    Event.SERVED: Cell.SERVED,
    Event.FIRST_CONTACT: Cell.FIRST_CONTACT,
    Event.AUDITED: Cell.AUDITED,
    Event.DECLINED: Cell.DECLINED,
    Event.ABSENT: Cell.SILENT,
}


class Change(NamedTuple):
    round: int
    status: Status
    reason: str


class Quoted(NamedTuple):
    """An offer's amount with full delivery, and the contribution that it rests on."""

    round: int
    amount: int
    contribution: float | None  # None before anything was measured


@dataclass
class SiloHistory:
    name: str
    account: Account
    cells: dict[int, Cell] = field(default_factory=dict)
    rounds: dict[Event, list[int]] = field(default_factory=lambda: defaultdict(list))
    offers: list[Quoted] = field(default_factory=list)
    posted: Counter[str] = field(default_factory=Counter)
    changes: list[Change] = field(default_factory=list)
    troubles: dict[Reply, list[int]] = field(default_factory=lambda: defaultdict(list))
    contribution: float | None = None

    def add(self, line: Line, round_number: int) -> None:
        self.cells[round_number] = Cell.of(line)
        self.rounds[line.event].append(round_number)
        if line.reply in BY_REPLY:
            self.troubles[line.reply].append(round_number)
        # A suspended silo cannot take its offer up.
        if (offer := line.offer) and not offer.by_progress and line.status is not Status.SUSPENDED:
            basis = self.contribution
            if basis is not None:
                basis = offer.figures.get("contribution", basis)
            self.offers.append(Quoted(offer.round, offer.price + offer.on_delivery, basis))
        self.contribution = line.contribution
        for posting in line.postings:
            self.posted[posting.kind] += 0 if posting.held else posting.amount
        if line.status is not (self.changes[-1].status if self.changes else Status.ACTIVE):
            self.changes.append(Change(round_number, line.status, line.reason))

    @property
    def valued_offers(self) -> list[tuple[float, int]]:
        """The contribution and amount of each offer that came after a measurement."""
        return [(o.contribution, o.amount) for o in self.offers if o.contribution is not None]


class History:
    """`silos` come with the suspended first, then those that left. Amounts are minor units."""

    def __init__(self, folder: str | Path) -> None:
        reading = Reading(folder)
        self.name = Path(folder).resolve().name
        self.head, self.accounts = reading.head, reading.accounts
        self.metrics: dict[str, dict[int, float]] = defaultdict(dict)
        self.adjustments: list[tuple[int, Adjustment]] = []  # with the round that each follows
        self.notes: dict[str, list[int]] = defaultdict(list)
        self._costs, self._revenues = [0], [0]
        self._silos: dict[str, SiloHistory] = {}
        self.hashes: list[str] = []
        for row in reading:
            self.written = row.written
            self.hashes.append(row.hash)
            if row.number == 0:
                self.began = self.ended = row.written
                self._costs[0] = self.accounts.cost
            for name in self.accounts.silos.keys() - self._silos.keys():
                self._silos[name] = SiloHistory(name, self.accounts.silos[name])
            if isinstance(row.entry, Round):
                self._add_round(row.entry)
                self.ended = row.written
            elif isinstance(row.entry, Adjustment):
                self.adjustments.append((self.accounts.rounds, row.entry))
                self._revenues[-1] += row.entry.amount
                self._silos[row.entry.silo].posted["credit"] += row.entry.amount
            elif isinstance(row.entry, Settlement):
                self._settle(row.entry)
        self.opening = self.accounts.opening
        self.decimals, self.tariff = self.opening.decimals, self.opening.tariff
        self.shares = shares(self.accounts)
        self.outcome = self.accounts.closing.outcome if self.accounts.closing else None
        self.gains, self.entitled = gains(self.outcome), entitled(self.accounts.closing)
        self.by_name = [self._silos[name] for name in sorted(self._silos, key=natural_order)]
        order = [Status.SUSPENDED, Status.LEFT, Status.ACTIVE]
        self.silos = sorted(self.by_name, key=lambda silo: order.index(silo.account.status))
        # Running totals, from round 0.
        self.costs, self.revenues = list(accumulate(self._costs)), list(accumulate(self._revenues))

    def _add_round(self, entry: Round) -> None:
        self._costs.append(entry.cost)
        self._revenues.append(entry.revenue)
        if entry.note:
            self.notes[entry.note].append(entry.round)
        for name, value in entry.metrics.items():
            self.metrics[name][entry.round] = value
        for line in entry.lines:
            self._silos[line.silo].add(line, entry.round)

    def _settle(self, entry: Settlement) -> None:
        for bill in entry.lines:
            self._revenues[-1] += bill.amount
            for kind, total in bill_parts(bill).items():
                self._silos[bill.silo].posted[kind] = total

    def total(self, kind: str) -> int:
        """Return what all the silos together were posted of one kind of amount."""
        return sum(silo.posted[kind] for silo in self.silos)

    @cached_property
    def would_pay(self) -> dict[str, int]:
        """The net bills that a run by value would have come to, had it not only observed."""
        if not (self.tariff and self.opening.observe):
            return {}
        stakes, progress = {}, self.accounts.progress
        for silo in self.silos:
            # One that was suspended or left would have kept the last model that it was served.
            served = [number for number, cell in silo.cells.items() if cell is Cell.SERVED]
            got = (
                progress
                if silo.account.status is Status.ACTIVE
                else progress[: max(served, default=1)]
            )
            charge = self.tariff.charge(max(got)) if silo.cells else 0
            stakes[silo.name] = Stake(charge, silo.account.standing_credit)
        _, portions = self.tariff.settle(stakes)
        return {name: stakes[name].charge - p.discount - p.refund for name, p in portions.items()}

    def money(self, minor: int) -> str:
        return money(minor, self.decimals)

    @property
    def rows(self) -> float:
        return sum(silo.account.size or 0 for silo in self.silos)

    def having(self, status: Status) -> list[SiloHistory]:
        return [silo for silo in self.silos if silo.account.status is status]

    @property
    def measure(self) -> str | None:
        """The metric that says how good the model is, if any was recorded."""
        return next((name for name in ("accuracy", "loss") if self.metrics.get(name)), None)

    @property
    def priced(self) -> bool:
        """Whether the run has a price per round that was ever more than nothing."""
        return any(offer.amount for silo in self.silos for offer in silo.offers)
