"""Settings for the model and a silo's local training. Loads no torch."""

from typing import Literal

from pydantic import Field

from fmfl_flower.frozen import Frozen


class ModelSettings(Frozen):
    name: str | None = Field(
        default=None,
        min_length=1,
        description="A model on the Hugging Face hub, or a folder. By default a small one that "
        "fits the task: dinov2-small, all-MiniLM-L6-v2 or SmolLM2-135M-Instruct.",
    )
    revision: str | None = Field(
        default=None,
        pattern=r"^\w[\w:-]*([./][\w-]+)*$",
        max_length=200,
        description="The branch, tag or commit of a model on the hub; by default its latest. A "
        "run records the commit, or the digest of a folder's weights, and uses only those weights.",
    )
    rank: int = Field(default=8, ge=1, le=1024, description="LoRA's rank r.")
    alpha: float | None = Field(
        default=None, gt=0, description="LoRA's α: BA is scaled by α / r. By default α = r."
    )
    targets: tuple[str, ...] = Field(
        default=(),
        description="The names of the layers that get LoRA, or `all-linear`. By default, "
        "attention's query and value projections, or the nearest that the architecture has.",
    )
    resolution: int | None = Field(
        default=None,
        ge=8,
        le=2048,
        description="The side in pixels to which images are resized. By default the model's own "
        "on a GPU, and a smaller one for small images or a CPU.",
    )
    max_length: int = Field(
        default=512,
        ge=8,
        le=131_072,
        description="Text is cut to this many tokens, or to fewer if the model takes fewer.",
    )

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


class TrainSettings(Frozen):
    optimiser: Literal["adamw", "sgd"] = Field(
        default="adamw", description="A silo's optimiser. It starts afresh in every round."
    )
    rate: float | None = Field(
        default=None,
        gt=0,
        le=100,
        description="The learning rate. By default, one that suits the optimiser and the task.",
    )
    head_rate: float | None = Field(
        default=None,
        gt=0,
        le=100,
        description="The learning rate of a classifier's last layer, which then trains by SGD on "
        "whitened features. By default it grows with the batch size. Under the papers' recipe "
        "and SCAFFOLD that layer trains as LoRA does.",
    )
    balance: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="How far a silo evens out its classes when it draws a batch, from not at all "
        "(0) to fully (1). By default 0.5 if the validation data is unbalanced, except under the "
        "papers' recipe.",
    )
    weight_decay: float = Field(default=0.0, ge=0, le=1, description="Decoupled weight decay.")
    steps: int | None = Field(
        default=None,
        ge=1,
        le=1_000_000,
        description="Local steps in a round. By default a silo takes enough for 16% of its rows, "
        "and at least 5. Under the papers' recipe every silo takes 10.",
    )
    epochs: float | None = Field(
        default=None,
        gt=0,
        le=1000,
        description="Passes over a silo's data in a round. It takes the place of `steps`.",
    )
    batch_size: int = Field(default=8, ge=1, le=65_536, description="Examples in a step.")
    aggregation: Literal["mean", "frozen-a", "refactor"] = Field(
        default="mean",
        description="`mean` averages A and B apart, as in the paper. `frozen-a` trains only B, "
        "which makes that mean exact. `refactor` averages BA and cuts it back to rank r.",
    )
    device: str | None = Field(
        default=None,
        pattern=r"^(cpu|cuda(:\d+)?)$",
        description="`cpu`, `cuda` or `cuda:N`. By default the GPU, if there is one.",
    )
    fast_path: bool = Field(
        default=True,
        description="Whether to train on the fast path, if it gives the stock model's output on a "
        "probe batch. If false, training uses plain transformers and PEFT, one silo at a time.",
    )
    compile: bool | None = Field(
        default=None,
        description="Whether a GPU compiles the model. By default only in a run that is long "
        "enough to repay it.",
    )
