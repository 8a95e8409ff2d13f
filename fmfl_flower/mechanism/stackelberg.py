"""The default mechanism, with its price bounds solved afresh in every round."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import Field

from fmfl_flower.mechanism.evidence import Evidence, Silo
from fmfl_flower.mechanism.game import solve
from fmfl_flower.mechanism.participation import Forecast
from fmfl_flower.mechanism.protocol import Assessment
from fmfl_flower.mechanism.silo_types import COSTS_AND_VALUE, TypedTerms
from fmfl_flower.mechanism.terms import to_major
from fmfl_flower.mechanism.verified.dossier import VerifiedState
from fmfl_flower.mechanism.verified.mechanism import Verified
from fmfl_flower.mechanism.verified.pricing import cost_share
from fmfl_flower.mechanism.verified.terms import VerifiedTerms


class StackelbergTerms(VerifiedTerms, TypedTerms):
    """`p_min` and `p_max` are the outer limits, within which the solved bounds move."""

    discount: float = Field(
        default=0.5,
        ge=0,
        lt=1,
        description="The least share of p_max that contribution can take off. At 0 the server "
        "may find a flat price best, which rewards no work.",
    )
    caution: float = Field(
        default=0.5,
        ge=0,
        lt=1,
        description="The share of its forecast of ΔL that the server does not count on, since "
        "each silo goes by its own data.",
    )

    @property
    def per_round(self) -> bool:
        return True


class StackelbergState(VerifiedState):
    forecast: Forecast = Field(default_factory=Forecast)


class Stackelberg(Verified):
    """Knows each silo's α, β and C, and forecasts ΔL on the validation data as a silo would."""

    name = "stackelberg"
    knows = COSTS_AND_VALUE
    terms: StackelbergTerms
    state: StackelbergState

    def bounds(self, silos: Sequence[Silo]) -> tuple[float, float]:
        terms = self.terms
        gain = (1 - terms.caution) * self.state.forecast.gain
        kinds = [terms.type_of(silo) for silo in silos]
        surpluses = np.array([kind.value * gain - kind.round_cost for kind in kinds])
        found = solve(
            # Less a minor unit, so that rounding a price cannot drive the marginal silo out.
            surpluses=surpluses - to_major(1),
            contributions=np.array(list(self._contributions(silos).values())),
            kappa=terms.kappa,
            floor=terms.p_min,
            ceiling=terms.p_max,
            discount=terms.discount,
            share=cost_share(
                unrecovered=self.state.unrecovered, buyers=len(silos), cap=terms.share_cap
            ),
        )
        # If nobody seems able to pay, all bounds are alike, and the lowest may still find a buyer.
        return (found.p_min, found.p_max) if found.joins.any() else (terms.p_min, terms.p_min)

    def review(self, evidence: Evidence, rng: np.random.Generator) -> Mapping[str, Assessment]:
        if evidence.current and math.isfinite(loss := evidence.current.loss()):
            self.state.forecast.observe(loss, evidence.round)
        return super().review(evidence, rng)
