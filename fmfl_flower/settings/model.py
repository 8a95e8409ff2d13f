"""Every setting, with its default and its bounds."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fmfl_flower.frozen import Frozen
from fmfl_flower.reputation.settings import ReputationSettings
from fmfl_flower.settings.faults import nearest
from fmfl_flower.settings.mechanism import MechanismSettings
from fmfl_flower.training.data_settings import DataSettings
from fmfl_flower.training.settings import ModelSettings, TrainSettings

DEFAULT_SILOS = 8
MAX_SILOS = 10_000


def _as_range(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


Amount = Annotated[float, Field(ge=0)]
Range = Annotated[tuple[Amount, Amount], BeforeValidator(_as_range)]
Share = Annotated[float, Field(ge=0, le=1)]


class ValidationSettings(Frozen):
    path: str | None = Field(
        default=None,
        description="The server's own data, by which it measures updates. By default a "
        "simulation holds some back from the silos.",
    )
    size: int | None = Field(
        default=None,
        ge=1,
        description="The most validation rows to use. By default it grows with a round's work.",
    )
    test_size: int = Field(
        default=2000, ge=1, description="The most test rows on which accuracy is reported."
    )
    test_every: int | None = Field(
        default=None,
        ge=1,
        description="Rounds between tests. By default, enough to keep testing to a tenth of the "
        "training time at most. The last round is always tested.",
    )


class ServerSettings(Frozen):
    optimiser: Literal["mean", "momentum", "adam"] | None = Field(
        default=None,
        description="How the server applies the silos' mean update: as it is, with Nesterov "
        "momentum, or by FedAdam. By default `momentum`; `mean` under the papers' recipe and "
        "under SCAFFOLD.",
    )
    rate: float | None = Field(
        default=None,
        gt=0,
        le=100,
        description="The server's learning rate. By default 1, and 0.01 for `adam`.",
    )
    momentum: float = Field(
        default=0.7, ge=0, lt=1, description="The factor of `momentum`, and β₁ of `adam`."
    )


class CompareSettings(Frozen):
    alone: bool | None = Field(
        default=None,
        description="After the last round, each silo trains a model on its own data only, to "
        "show what it gained. This about doubles a run's time. It is on by default, except "
        "under the papers' recipe.",
    )
    pooled: bool = Field(
        default=False,
        description="A simulation also trains one model on all the silos' data together.",
    )


class PartitionSettings(Frozen):
    dirichlet: float = Field(
        default=0.5,
        ge=1e-4,
        le=1e6,
        description="The Dirichlet α by which each class is shared among simulated silos. The "
        "lower it is, the more their data differ.",
    )


class OwnLimits(Frozen):
    """One silo's own figures, in place of those that all share."""

    value: Amount | None = None
    price_limit: Amount | None = None
    budget: Amount | None = None


class ParticipationSettings(Frozen):
    """The simulated silos' private figures. Each draws its own, uniformly, from a range."""

    forced: bool = Field(
        default=False, description="Silos accept every offer, for a study of fixed length."
    )
    value: Range = Field(
        default=(20_000, 20_000), description="α: what removing the whole starting loss is worth."
    )
    link_cost: Range = Field(default=(1, 10), description="C: the cost of a round's traffic.")
    compute_cost: Range = Field(
        default=(0.001, 0.002), description="β: the cost of a round's training, for each example."
    )
    efficiency: Range = Field(default=(0, 1), description="θ: a silo's type in the auctions.")
    round_time: Range = Field(
        default=(1, 4), description="The time that a round takes a silo, in the contract baseline."
    )
    price_limit: Amount | None = Field(
        default=None,
        description="The most that a silo pays for a round. A list price counts as spread over "
        "the planned rounds.",
    )
    budget: Amount | None = Field(default=None, description="The most that a silo pays in all.")
    silos: dict[str, OwnLimits] = Field(
        default={},
        description="By a silo's name, its own `value`, `price_limit` or `budget`.",
    )

    def own(self, silo: str) -> dict[str, float]:
        return self.silos.get(silo, OwnLimits()).model_dump(exclude_none=True)

    @field_validator("value", "link_cost", "compute_cost", "efficiency", "round_time")
    @classmethod
    def _low_then_high(cls, bounds: tuple[float, float]) -> tuple[float, float]:
        if bounds[0] > bounds[1]:
            raise ValueError(f"write the lower bound first, as [{bounds[1]:g}, {bounds[0]:g}]")
        return bounds


class Settings(Frozen):
    rounds: int = Field(default=24, ge=1, le=1_000_000, description="The most rounds to run.")
    silos: int | None = Field(
        default=None,
        ge=1,
        le=MAX_SILOS,
        description=f"How many silos share the data. By default {DEFAULT_SILOS}, or those that "
        "the data names. Under `flwr run` there is one for each node.",
    )
    seed: int = Field(default=0, ge=0, lt=2**63, description="The same seed gives the same run.")
    aggregator: Literal["fedavg", "fedprox", "scaffold"] = Field(
        default="fedavg", description="The rule of training and aggregation under the mechanism."
    )
    recipe: Literal["tuned", "paper"] = Field(
        default="tuned",
        description="Where the training settings that you leave open come from. `paper` is plain "
        "federated averaging: ten steps a round, one optimiser, a constant rate, the last model.",
    )
    start_from: str | None = Field(
        default=None,
        min_length=1,
        description="An earlier run, its adapter or its exported model, from which to go on.",
    )
    schedule: Literal["linear", "constant"] | None = Field(
        default=None,
        description="`linear` lowers the learning rates toward zero over the second half of the "
        "rounds. It is the default, except under the papers' recipe.",
    )
    patience: int | None = Field(
        default=None,
        ge=0,
        description="The run stops after this many rounds without a better model, and "
        "never if it is 0. By default 12, and 0 under the papers' recipe.",
    )
    backtrack: bool | None = Field(
        default=None,
        description="Whether the server takes back a step that plainly raises the validation "
        "loss, and halves the learning rates. It does by default, except under the papers' recipe "
        "and SCAFFOLD.",
    )
    keep: Literal["best", "last"] | None = Field(
        default=None,
        description="The model that the run saves and delivers. By default `best`, as judged on "
        "the validation data; `last` under the papers' recipe.",
    )
    track: Literal["tensorboard", "mlflow", "wandb"] | None = Field(
        default=None,
        description="Where to send each round's metrics. By default they are sent nowhere.",
    )
    proximal: float = Field(default=0.01, gt=0, description="FedProx's μ.")
    sampled: float = Field(
        default=1.0, gt=0, le=1, description="The share of the silos that is drawn for a round."
    )
    rate_decay: float = Field(
        default=1.0, gt=0, le=1, description="The learning rate's factor from a round to the next."
    )
    data: DataSettings = Field(default_factory=DataSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    server: ServerSettings = Field(default_factory=ServerSettings)
    compare: CompareSettings = Field(default_factory=CompareSettings)
    validation: ValidationSettings = Field(default_factory=ValidationSettings)
    mechanism: MechanismSettings = Field(default_factory=MechanismSettings)
    partition: PartitionSettings = Field(default_factory=PartitionSettings)
    participation: ParticipationSettings = Field(default_factory=ParticipationSettings)
    reputation: ReputationSettings = Field(default_factory=ReputationSettings)
    cheaters: dict[str, Share] = Field(
        default={}, description="Simulated behaviours, each with its share of the silos."
    )

    @property
    def validation_data(self) -> DataSettings:
        """Return how to read `validation.path`: as the training data is read."""
        alone: dict[str, Any] = {"silos": {}, "silo_column": None, "test": None, "subset": None}
        return self.data.model_copy(update={"path": self.validation.path, **alone})

    @field_validator("cheaters")
    @classmethod
    def _known_behaviours(cls, shares: dict[str, float]) -> dict[str, float]:
        from fmfl_flower.simulation.behaviours import BEHAVIOURS

        for name in shares:
            if name not in BEHAVIOURS:
                raise ValueError(f"{name!r} is not a behaviour. {nearest(name, BEHAVIOURS)}")
        if (total := math.fsum(shares.values())) > 1 + 1e-9:
            raise ValueError(f"the shares add up to {total:g}, which is more than all the silos")
        return shares

    @model_validator(mode="after")
    def _scaffold_has_gradients(self) -> Self:
        if self.aggregator != "scaffold":
            return self
        if self.train.optimiser != "sgd" or self.train.aggregation == "refactor":
            raise ValueError(
                "SCAFFOLD reads gradients off plain SGD steps in fixed coordinates: set "
                "train.optimiser=sgd, and train.aggregation=mean or frozen-a"
            )
        if self.train.head_rate:
            raise ValueError("SCAFFOLD needs a single learning rate: leave train.head_rate out")
        return self
