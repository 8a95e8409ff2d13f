"""The buyers' auction, under incomplete and under complete information."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from fmfl_flower.mechanism.auction.contracts import (
    Contract,
    cost,
    efficient_contract,
    screening_contract,
)
from fmfl_flower.mechanism.auction.procurement import Procurement, ProcurementTerms
from fmfl_flower.mechanism.evidence import Figures, Silo
from fmfl_flower.mechanism.protocol import Quote

FIRST_BID_ROUND = 3  # the offers for round 2 go out before any reply has come
UNTRIED = 1.0  # the best reputation, so that a newcomer gets a chance to earn its own


class AuctionTerms(ProcurementTerms):
    select: Literal["type", "reputation"] = Field(
        default="type", description="Whether the most efficient or the best reputed silos win."
    )


class Auction(Procurement):
    """Silos report their efficiency, and the k best get the contract meant for that type."""

    name = "auction"
    terms: AuctionTerms

    def contract(self, efficiency: float, *, rival: float) -> Contract:
        return screening_contract(efficiency, worth=self.terms.worth, rival=rival)

    def quote(
        self, round_number: int, silos: Sequence[Silo], rng: np.random.Generator
    ) -> Mapping[str, Quote]:
        quotes = super().quote(round_number, silos, rng)
        if round_number >= FIRST_BID_ROUND or any("efficiency" in s.declared for s in silos):
            return quotes
        # Type 0's contract is for a step or two. That wastes the round, and under SCAFFOLD it
        # leaves control variates of pure noise with silos that may never win again.
        figures = {"efficiency": 0.0, "output": self.terms.worth, "opening": 1.0}
        reason = "no bids are in yet: the mean type's job, at the dearest type's cost"
        opening = Quote(figures=figures, effort=self._effort(figures), reason=reason)
        return dict.fromkeys(quotes, opening)

    def award(self, bids: Mapping[str, float], rng: np.random.Generator) -> dict[str, Figures]:
        by_type = self.terms.select == "type"
        merits = bids if by_type else self.reputations
        # Shuffled first, so that ties fall by lot.
        names = list(bids)
        shuffled = [names[index] for index in rng.permutation(len(names))]
        ranked = sorted(shuffled, key=lambda name: -merits.get(name, UNTRIED))
        winners, losers = ranked[: self.terms.winners], ranked[self.terms.winners :]
        # Where the report decides who wins, the rent starts at the best report that lost.
        rival = bids[losers[0]] if by_type and losers else 0.0
        return {
            name: {
                "efficiency": bids[name],
                "rival": rival,
                "output": self.contract(bids[name], rival=rival).output,
            }
            for name in winners
        }

    def reward(self, figures: Figures) -> float:
        if "opening" in figures:
            return cost(output=figures["output"], efficiency=0)
        return self.contract(figures["efficiency"], rival=figures["rival"]).reward


class CompleteAuction(Auction):
    """The server knows each efficiency, buys the efficient output and pays just its cost."""

    name = "auction-complete"
    asks = ()
    knows = ("efficiency",)

    def contract(self, efficiency: float, *, rival: float) -> Contract:
        return efficient_contract(efficiency, worth=self.terms.worth)
