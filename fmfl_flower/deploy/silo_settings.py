"""A silo's own settings: what it will pay, what it will train, and on which data."""

from pathlib import Path
from typing import Self

from pydantic import Field, ValidationError

from fmfl_flower.errors import FmflError
from fmfl_flower.frozen import Frozen
from fmfl_flower.settings.faults import explain
from fmfl_flower.settings.sources import read_toml
from fmfl_flower.training.data_settings import DataSettings

SETTINGS_FILE = "silo.toml"
OPERATOR_KEY_FILE = "operator.pub"


class SiloData(Frozen):
    path: str = Field(default=".", description="A file or folder inside the silo's data folder.")
    input_column: str | None = Field(default=None, description="The column of inputs.")
    target_column: str | None = Field(default=None, description="The column of labels.")

    def inside(self, folder: Path) -> DataSettings:
        path = folder / self.path
        if not (path.is_file() or any(path.glob("*"))):
            raise FmflError(
                f"data.path is {self.path!r}, and the data folder holds nothing there. That folder "
                "is ./data, or the one that FMFL_DATA names in .env."
            )
        return DataSettings(path=str(path), **self.model_dump(exclude={"path"}))


class SiloSettings(Frozen):
    """Amounts are in the federation's currency. Strict, so that `budget = true` is no 1."""

    budget: float = Field(default=0, ge=0, strict=True, description="The most it pays in all.")
    price_limit: float | None = Field(
        default=None, ge=0, strict=True, description="The most it pays for a round."
    )
    catch_up_limit: float | None = Field(
        default=None, ge=0, strict=True, description="The most it pays for a missed round."
    )
    value: float | None = Field(
        default=None, ge=0, strict=True, description="α: the worth of the whole starting loss."
    )
    compute_cost: float = Field(default=0, ge=0, strict=True, description="β: cost per example.")
    link_cost: float = Field(default=0, ge=0, strict=True, description="C: fixed cost of a round.")
    declared: dict[str, float] = Field(default={}, description="Its types, bid if asked.")
    models: tuple[str, ...] = Field(default=(), description="The only models that it trains.")
    max_examples: int = Field(
        default=1_000_000, ge=1, strict=True, description="The most it trains on in a round."
    )
    device: str | None = Field(
        default=None, pattern=r"^(cpu|cuda(:\d+)?)$", description="By default the GPU, if any."
    )
    data: SiloData = Field(default_factory=SiloData)
    behaviour: str | None = Field(default=None, description="A cheat to act out, in a demo.")

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate(read_toml(folder / SETTINGS_FILE))
        except ValidationError as error:
            raise FmflError(f"{SETTINGS_FILE}: {explain(error, cls)}") from None

    @property
    def participation(self) -> dict[str, object]:
        """Return the settings that are `participation_mod`'s."""
        return self.model_dump(exclude={"models", "max_examples", "device", "data", "behaviour"})
