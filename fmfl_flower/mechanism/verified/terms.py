"""The settings of the default mechanism."""

from typing import Any, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from fmfl_flower.mechanism.settlement import Tariff
from fmfl_flower.mechanism.terms import Terms, decimals_of, to_major, to_minor
from fmfl_flower.mechanism.verified.own_signal import Signal

BY_VALUE = frozenset({"list_price", "operator_cost", "decimals"})
PER_ROUND = frozenset({"p_min", "p_max", "share_cap", "xi"})
LARGEST_AMOUNT = 1e11


class VerifiedTerms(Terms):
    """Bills follow value, unless a term of the price per round is set. The two do not mix."""

    list_price: float = Field(
        default=20.0,
        ge=0,
        le=LARGEST_AMOUNT,
        description="The most that any member pays for a whole run.",
    )
    operator_cost: float | None = Field(
        default=None,
        ge=0,
        le=LARGEST_AMOUNT,
        description="What the operator needs for the run, margin included. The takings beyond it "
        "go back to the members. By default, one list price.",
    )
    decimals: int | None = Field(
        default=None,
        ge=0,
        le=4,
        description="The decimals of an amount. By default the currency's own, or else 2.",
    )
    p_min: float = Field(
        default=1.0,
        ge=0,
        description="A round's price for a very large contribution. Setting p_min, p_max, "
        "share_cap or xi puts a price per round in place of the list price.",
    )
    p_max: float = Field(default=20.0, ge=0, description="A round's price for no contribution.")
    share_cap: float = Field(
        default=2.0, ge=0, description="The most that a round's price adds for the server's cost."
    )
    kappa: float = Field(
        default=0.5, gt=0, description="κ: how fast contribution lowers the price."
    )
    gamma_benefit: float = Field(default=1.0, ge=0, le=10, description="γ₁: weight of benefit.")
    gamma_quality: float = Field(default=1.0, ge=0, le=10, description="γ₂: weight of quality.")
    gamma_continuity: float = Field(
        default=1.0, ge=0, le=10, description="γ₃: weight of continuity."
    )
    level: float = Field(
        default=0.001,
        gt=0,
        le=0.1,
        description="The chance that an honest silo is ever suspended in a run.",
    )
    delta: float = Field(
        default=1.96,
        ge=0,
        le=5,
        description="δ: the standard errors of noise that a silo is allowed in one audit. A "
        "larger δ widens the tolerance, and makes each strike count for more.",
    )
    own_margin: float = Field(
        default=0.7,
        gt=0,
        lt=1,
        description="A silo's work is plainly worse than it was when under this share of it.",
    )
    peer_margin: float = Field(
        default=0.5,
        gt=0,
        lt=1,
        description="A silo's work is plainly worse than its peers' when under this share of it.",
    )
    controls: int = Field(
        default=3, ge=2, description="The silos that are audited with a suspect, for comparison."
    )
    clip: float = Field(
        default=3.0,
        ge=1,
        description="An update is cut to this many times the norm of a long but ordinary one.",
    )
    signals: tuple[Signal, ...] = Field(default=(), description="Signals of your own.")
    decay: float = Field(default=0.2, ge=0, description="λ: how fast absence lowers standing.")
    threshold: float = Field(
        default=0.2,
        gt=0,
        lt=0.5,
        description="A suspect whose confidence is below this is audited in every round.",
    )
    prescreening: bool = Field(
        default=True,
        description="Watch live updates for warning signs; else every silo is audited in turn.",
    )
    confidence: bool = Field(default=True, description="Audit, suspend and bound updates.")
    contribution: bool = Field(default=True, description="Value each silo; else all count alike.")
    pricing: bool = Field(default=True, description="Charge for the model; else it is free.")

    @property
    def far_margin(self) -> float:
        """The margin for figures in which honest silos differ widely."""
        return self.peer_margin**2

    @property
    def per_round(self) -> bool:
        return bool(self.model_fields_set & PER_ROUND)

    @property
    def tariff(self) -> Tariff | None:
        if self.per_round or not self.pricing:
            return None
        decimals = decimals_of(self.currency) if self.decimals is None else self.decimals
        cost = self.list_price if self.operator_cost is None else self.operator_cost
        return Tariff(
            list_price=to_minor(self.list_price, decimals),
            operator_cost=to_minor(cost, decimals),
            kappa=self.kappa,
            decimals=decimals,
        )

    @model_serializer(mode="wrap")
    def _terms_in_force(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Only those go on record, and with the defaults worked out."""
        terms, tariff = dump(self), self.tariff
        if tariff is None:
            return {key: value for key, value in terms.items() if key not in BY_VALUE}
        cost = to_major(tariff.operator_cost, tariff.decimals)
        in_force = {key: value for key, value in terms.items() if key not in PER_ROUND}
        return in_force | {"operator_cost": cost, "decimals": tariff.decimals}

    @model_validator(mode="after")
    def _one_way_to_pay(self) -> Self:
        if self.per_round and (mixed := self.model_fields_set & BY_VALUE):
            other = min(self.model_fields_set & PER_ROUND, default="this mechanism")
            raise ValueError(
                f"{min(mixed)} is for bills by value, but {other} sets a price per round. "
                "Leave one of them out"
            )
        if tariff := self.tariff:
            for name in ("list_price", "operator_cost"):
                amount = getattr(self, name)
                if amount is not None and round(amount, tariff.decimals) != amount:
                    raise ValueError(
                        f"{name} is {amount}, but {self.currency} has {tariff.decimals} decimals"
                    )
        return self

    @model_validator(mode="after")
    def _ordered_bounds(self) -> Self:
        if self.p_min > self.p_max:
            raise ValueError(f"p_min ({self.p_min}) is above p_max ({self.p_max})")
        return self
