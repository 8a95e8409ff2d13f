"""An adaptation of the multi-dimensional contract of Ding, Fang and Huang.

A type has a cost θ an example and a time t a round. Hiring it allows G = T/t rounds, and B examples
then cost the server J(B) = w(1/√(BG) + 1/G) + θB. That folds cost and delay into one index, and
only the type with the lowest is hired. The rule assumes IID data and known head counts.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from fmfl_flower.mechanism.evidence import Figures, Silo
from fmfl_flower.mechanism.protocol import Admission, Mechanism, Quote, State
from fmfl_flower.mechanism.silo_types import SiloType, TypedTerms
from fmfl_flower.mechanism.terms import MINOR_UNITS


@dataclass(frozen=True, kw_only=True)
class Group:
    """Silos that count as one type, with the cost and time of its dearest and slowest members."""

    cost: float
    time: float
    sizes: Sequence[float]


class ContractTerms(TypedTerms):
    total_time: float = Field(default=100.0, gt=0, description="T: the time for all the rounds.")
    weight: float = Field(default=20_000.0, gt=0, description="w: the server's worth of accuracy.")
    bands: int = Field(
        default=2, ge=1, le=100, description="Silos fall into this many bands of time, and of cost."
    )

    def examples(self, group: Group) -> list[float]:
        """Return each member's even share of B* = (w/(2θ√G))^⅔, up to what it holds."""
        root = math.sqrt(self.total_time / group.time)
        best = (self.weight / (2 * group.cost * root)) ** (2 / 3) if group.cost else math.inf
        return [min(best / len(group.sizes), size) for size in group.sizes]

    def index(self, group: Group) -> float:
        """Return J at the examples that the group would train on."""
        rounds, total = self.total_time / group.time, sum(self.examples(group))
        return self.weight * (1 / math.sqrt(total * rounds) + 1 / rounds) + group.cost * total


class ContractState(State):
    not_hired: list[str] = Field(default_factory=list)


class Contract(Mechanism):
    """Hires the best type and pays its members their costs, round by round, on delivery."""

    name = "contract"
    knows = ("compute_cost", "link_cost", "round_time")
    reads_claims = False
    terms: ContractTerms
    state: ContractState

    def screen(
        self, round_number: int, silos: Sequence[Silo], rng: np.random.Generator
    ) -> Mapping[str, Admission]:
        refusal = Admission(reason="not hired: another type has a lower index of cost and delay")
        return dict.fromkeys(self.state.not_hired, refusal)

    def quote(
        self, round_number: int, silos: Sequence[Silo], rng: np.random.Generator
    ) -> Mapping[str, Quote]:
        kinds = {silo.name: self.terms.type_of(silo) for silo in silos}
        groups = {
            names: Group(
                cost=max(kinds[name].compute_cost for name in names),
                time=max(kinds[name].round_time for name in names),
                sizes=[kinds[name].size for name in names],
            )
            for names in _banded(kinds, self.terms.bands)
        }
        names, group = min(groups.items(), key=lambda item: self.terms.index(item[1]))
        self.state.not_hired = [name for name in kinds if name not in names]
        reason = f"hired: its type has the lowest index, {self.terms.index(group):.4g}"
        return {
            name: Quote(
                figures={"examples": examples, "rate": group.cost, "link": kinds[name].link_cost},
                effort=examples / kinds[name].size,
                reason=reason,
            )
            for name, examples in zip(names, self.terms.examples(group), strict=True)
        }

    def on_delivery(self, figures: Figures) -> int:
        return -math.ceil((figures["rate"] * figures["examples"] + figures["link"]) * MINOR_UNITS)


def _banded(kinds: Mapping[str, SiloType], bands: int) -> list[tuple[str, ...]]:
    """Group the silos by quantile of time and of cost. Silos of equal types stay together."""
    traits = np.array([(kind.round_time, kind.compute_cost) for kind in kinds.values()])
    edges = np.quantile(traits, np.arange(1, bands) / bands, axis=0)
    groups: dict[tuple[int, ...], tuple[str, ...]] = {}
    for name, own in zip(kinds, traits, strict=True):
        band = tuple((own > edges).sum(axis=0))
        groups[band] = (*groups.get(band, ()), name)
    return list(groups.values())
