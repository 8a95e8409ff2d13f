"""The settings of the default mechanism."""

from typing import Self

from pydantic import Field, model_validator

from fmfl_flower.mechanism.terms import Terms


class VerifiedTerms(Terms):
    p_min: float = Field(default=1.0, ge=0, description="The price of a very large contribution.")
    p_max: float = Field(default=20.0, ge=0, description="The price of no contribution.")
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
    delta: float = Field(
        default=1.96, ge=0, description="δ: standard errors of doubt that a silo is allowed."
    )
    decay: float = Field(default=0.2, ge=0, description="λ: how fast absence lowers standing.")
    threshold: float = Field(
        default=0.2, gt=0, lt=0.5, description="A silo whose confidence is below this is audited."
    )
    prescreening: bool = Field(default=True, description="Watch live updates for warning signs.")
    confidence: bool = Field(default=True, description="Audit, suspend and bound updates.")
    contribution: bool = Field(default=True, description="Value each silo; else all count alike.")
    pricing: bool = Field(default=True, description="Charge for the model; else it is free.")

    @model_validator(mode="after")
    def _ordered_bounds(self) -> Self:
        if self.p_min > self.p_max:
            raise ValueError(f"p_min ({self.p_min}) is above p_max ({self.p_max})")
        return self
