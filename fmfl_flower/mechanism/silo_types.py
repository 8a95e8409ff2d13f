"""The private types of a silo, for the games that are declared to know them."""

from pydantic import Field

from fmfl_flower.frozen import Frozen
from fmfl_flower.mechanism.evidence import Silo
from fmfl_flower.mechanism.terms import Terms

COSTS_AND_VALUE = ("value", "compute_cost", "link_cost")


class SiloType(Frozen):
    value: float = Field(default=20_000.0, ge=0, description="α: the worth of the model's gain.")
    compute_cost: float = Field(default=0.0015, ge=0, description="β: cost an example a round.")
    link_cost: float = Field(default=5.5, ge=0, description="C: the fixed cost of a round.")
    round_time: float = Field(default=1.0, gt=0, description="The time that a round takes it.")
    size: float = Field(default=1000.0, gt=0, description="D: its number of examples.")

    @property
    def round_cost(self) -> float:
        """Return βD + C, the cost of one round on all its data."""
        return self.compute_cost * self.size + self.link_cost


class TypedTerms(Terms):
    assumed: SiloType = Field(
        default_factory=SiloType, description="Stands in for what a silo has not declared."
    )

    def type_of(self, silo: Silo) -> SiloType:
        """Return what is known of a silo, filled up with the assumed type."""
        known = {name: silo.declared[name] for name in SiloType.model_fields & silo.declared.keys()}
        if size := silo.weight or silo.size:
            known["size"] = size
        return SiloType(**(dict(self.assumed) | known))
