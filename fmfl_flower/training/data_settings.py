"""Settings that say where the data is and how to read it."""

from typing import Self

from pydantic import Field, model_validator

from fmfl_flower.frozen import Frozen
from fmfl_flower.training.task import Kind

DIGITS = "digits"


class DataSettings(Frozen):
    path: str = Field(
        default=DIGITS,
        min_length=1,
        description="A CSV, JSON Lines, Excel or Parquet file, a folder of them, a folder of "
        "images with one subfolder a class, or a data set on the Hugging Face hub. `digits` is "
        "scikit-learn's.",
    )
    silos: dict[str, str] = Field(
        default={}, description="Real silos, as name = path. They take the place of `path`."
    )
    silo_column: str | None = Field(
        default=None, description="A column of `path` that names each row's silo."
    )
    test: str | None = Field(
        default=None, description="Test data. By default, the source's own test split, if any."
    )
    subset: str | None = Field(default=None, description="The subset of a data set on the hub.")
    task: Kind | None = Field(
        default=None,
        description="The kind of task. By default it follows from the columns. Naming a "
        "classification also says that labels such as 0.5 or a;b are classes as they stand.",
    )
    input_column: str | None = Field(
        default=None, description="The column of images, texts, prompts or chat messages."
    )
    target_column: str | None = Field(
        default=None, description="The column of labels or responses."
    )

    @model_validator(mode="after")
    def _one_way_to_name_silos(self) -> Self:
        if self.silos and (self.silo_column or self.path != DIGITS):
            raise ValueError("give either data.silos, or data.path with or without a silo_column")
        return self
