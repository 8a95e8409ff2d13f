"""Price first and the randomized auction: adaptations, derived from their names alone.

Both buy one job size q₀ from k silos and pay each its bid, q₀²/(1 + 2θ) for the efficiency that it
reports. Neither is truthful: a winner gains by bidding more, so honest bids flatter them.
"""

from collections.abc import Mapping

import numpy as np
from pydantic import Field

from fmfl_flower.mechanism.auction.contracts import cost
from fmfl_flower.mechanism.auction.procurement import Procurement, ProcurementTerms
from fmfl_flower.mechanism.evidence import Figures


class FixedJobTerms(ProcurementTerms):
    job: float = Field(
        default=1.0,
        gt=0,
        le=1.5,
        description="q₀ in units of λ. At 1 it is the mean type's efficient output.",
    )


class PriceFirstTerms(FixedJobTerms):
    truthful: bool = Field(default=False, description="Pay each winner the lowest losing bid.")


class _FixedJob(Procurement):
    terms: FixedJobTerms

    def reward(self, figures: Figures) -> float:
        return cost(output=figures["output"], efficiency=figures["paid_as"])

    def _contract(self, efficiency: float, *, paid_as: float) -> Figures:
        output = self.terms.job * self.terms.worth
        return {"efficiency": efficiency, "paid_as": paid_as, "output": output}


class PriceFirst(_FixedJob):
    """The k lowest bids win, with ties by name."""

    name = "price-first"
    terms: PriceFirstTerms

    def award(self, bids: Mapping[str, float], rng: np.random.Generator) -> dict[str, Figures]:
        ranked = sorted(bids, key=lambda name: (-bids[name], name))
        winners, losers = ranked[: self.terms.winners], ranked[self.terms.winners :]
        rival = bids[losers[0]] if losers else 0.0
        return {
            name: self._contract(bids[name], paid_as=rival if self.terms.truthful else bids[name])
            for name in winners
        }


class RandomizedAuction(_FixedJob):
    """The k winners are drawn by lot, whatever they bid."""

    name = "randomized-auction"

    def award(self, bids: Mapping[str, float], rng: np.random.Generator) -> dict[str, Figures]:
        names = list(bids)
        winners = [names[index] for index in rng.permutation(len(names))[: self.terms.winners]]
        return {name: self._contract(bids[name], paid_as=bids[name]) for name in winners}
