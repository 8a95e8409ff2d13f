"""What a study can measure. Every measure is read from a finished run's ledger."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

from fmfl_flower.ledger.reading import read_entries
from fmfl_flower.ledger.records import Event, Line, Offer, Opening, Reply, Round, Status
from fmfl_flower.mechanism.auction.contracts import cost
from fmfl_flower.mechanism.auction.mechanism import FIRST_BID_ROUND
from fmfl_flower.mechanism.terms import to_major

CLOSING_ROUNDS = 8

Chosen = Callable[[str | None], bool]


@dataclass(frozen=True)
class Books:
    opening: Opening
    rounds: list[Round]
    adapter_bytes: int

    @classmethod
    def read(cls, folder: Path, *, adapter_bytes: int) -> "Books":
        opening, *entries = read_entries(folder)
        assert isinstance(opening, Opening)
        return cls(opening, [e for e in entries if isinstance(e, Round)], adapter_bytes)

    def lines(self, chosen: Chosen, rounds: slice = slice(None)) -> list[Line]:
        """Return the lines of the silos whose simulated behaviour is chosen."""
        silos = {name for name, entry in self.opening.enrolments.items() if chosen(entry.behaviour)}
        return [line for one in self.rounds[rounds] for line in one.lines if line.silo in silos]

    def contracts(self, chosen: Chosen) -> Iterator[tuple[Offer, Line]]:
        """Yield each contract that was taken up once the bids were in, with how it ended."""
        offers: dict[str, Offer | None] = {}
        for line in self.lines(chosen):
            offer, offers[line.silo] = offers.get(line.silo), line.offer
            taken = line.event is Event.SERVED and offer and "output" in offer.figures
            if offer and taken and offer.round >= FIRST_BID_ROUND:
                yield offer, line


def _anyone(behaviour: str | None) -> bool:
    return True


def _honest(behaviour: str | None) -> bool:
    return behaviour == "honest"


def _cheater(behaviour: str | None) -> bool:
    return behaviour != "honest"


def _mean(numbers: Iterable[float]) -> float | None:
    numbers = list(numbers)
    return fmean(numbers) if numbers else None


def _paid(line: Line) -> float:
    return to_major(sum(posting.amount for posting in line.postings if not posting.held))


def _accuracy(books: Books) -> float | None:
    tested = [one.metrics["accuracy"] for one in books.rounds if "accuracy" in one.metrics]
    return 100 * tested[-1] if tested else None


def _left(chosen: Chosen, books: Books) -> float:
    """Count the silos that were served in the closing rounds, and do not end suspended."""
    closing = books.lines(chosen, slice(-CLOSING_ROUNDS, None))
    served = {line.silo for line in closing if line.event is Event.SERVED}
    last = books.lines(chosen, slice(-1, None))
    return sum(line.silo in served and line.status is not Status.SUSPENDED for line in last)


def _participation(books: Books) -> float | None:
    return _mean(100.0 * (line.reply is Reply.AGGREGATED) for line in books.lines(_anyone))


def _price(chosen: Chosen, books: Books) -> float | None:
    offers = [line.offer for line in books.lines(chosen) if line.status is Status.ACTIVE]
    return _mean(to_major(offer.price) for offer in offers if offer)


def _contribution(books: Books) -> float | None:
    return _mean(line.contribution for line in books.lines(_anyone) if line.event is Event.SERVED)


def _traffic(books: Books) -> float:
    trips = sum(line.reply is not Reply.NOT_ASKED for line in books.lines(_anyone))
    return 2 * trips * books.adapter_bytes / 1e6


def _server_utility(books: Books) -> float | None:
    """Σ(λq − R) a round, over the output that the server measured as delivered."""
    worth, rounds = books.opening.terms.get("worth"), len(books.rounds) - FIRST_BID_ROUND + 1
    if not isinstance(worth, float | int) or rounds < 1:
        return None
    gains = [
        worth * offer.figures["output"] * math.sqrt(line.delivered) + _paid(line)
        for offer, line in books.contracts(_anyone)
    ]
    return sum(gains) / rounds


def _winner_utility(books: Books) -> float | None:
    return _mean(
        -_paid(line) - cost(output=offer.figures["output"], efficiency=offer.figures["efficiency"])
        for offer, line in books.contracts(_honest)
    )


def _unpaid(chosen: Chosen, books: Books) -> float | None:
    return _mean(100 * (1 - line.delivered) for _, line in books.contracts(chosen))


def _cheaters_contracts(books: Books) -> float:
    served = books.lines(_cheater, slice(1, None))
    return sum(line.event is Event.SERVED for line in served)


def _reputations(chosen: Chosen, books: Books) -> list[float]:
    rated = [line for line in books.lines(chosen) if "reputation" in line.figures]
    return list({line.silo: line.figures["reputation"] for line in rated}.values())


def _cheaters_lowest(books: Books) -> float:
    lowest_honest = min(_reputations(_honest, books), default=math.inf)
    return sum(reputation < lowest_honest for reputation in _reputations(_cheater, books))


@dataclass(frozen=True)
class Measure:
    heading: str
    of: Callable[[Books], float | None]


MEASURES = {
    "accuracy": Measure("Accuracy, %", _accuracy),
    "rounds": Measure("Rounds run", lambda books: len(books.rounds)),
    "honest_left": Measure("Honest left", partial(_left, _honest)),
    "cheaters_left": Measure("Cheaters left", partial(_left, _cheater)),
    "hoarders_left": Measure("Hoarders left", partial(_left, lambda kind: kind == "hoarder")),
    "periodic_left": Measure("Free-riders left", partial(_left, lambda kind: kind == "periodic")),
    "participation": Measure("Aggregated, %", _participation),
    "contribution": Measure("Mean contribution", _contribution),
    "honest_price": Measure("Honest price", partial(_price, _honest)),
    "cheater_price": Measure("Cheater's price", partial(_price, _cheater)),
    "adapter_kb": Measure("Adapter, kB", lambda books: books.adapter_bytes / 1e3),
    "traffic_mb": Measure("Traffic, MB", _traffic),
    "server_utility": Measure("Server's utility a round", _server_utility),
    "winner_utility": Measure("Honest winner's gain", _winner_utility),
    "honest_unpaid": Measure("Honest work unpaid, %", partial(_unpaid, _honest)),
    "cheaters_unpaid": Measure("Cheaters' contracts unpaid, %", partial(_unpaid, _cheater)),
    "cheaters_contracts": Measure("Contracts to cheaters", _cheaters_contracts),
    "honest_reputation": Measure(
        "Lowest honest reputation", lambda books: min(_reputations(_honest, books), default=None)
    ),
    "cheater_reputation": Measure(
        "Highest cheater's reputation",
        lambda books: max(_reputations(_cheater, books), default=None),
    ),
    "cheaters_lowest": Measure("Cheaters under every honest silo", _cheaters_lowest),
}
