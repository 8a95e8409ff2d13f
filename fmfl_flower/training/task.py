"""What a federation learns. The server fixes it once, and every silo follows it."""

from typing import Literal

from fmfl_flower.frozen import Frozen

Kind = Literal["image-classification", "text-classification", "instruction-tuning"]

DEFAULT_MODELS: dict[Kind, str] = {
    "image-classification": "facebook/dinov2-small",
    "text-classification": "sentence-transformers/all-MiniLM-L6-v2",
    "instruction-tuning": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


class TaskSpec(Frozen):
    """The facts about the data that shape the model, so that all parties build the same one."""

    kind: Kind
    classes: tuple[str, ...] = ()
    """The one label vocabulary: a class's number is its place here."""
    image_size: int | None = None
    """The shorter side of a typical image, in pixels."""
