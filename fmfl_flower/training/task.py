"""What a federation learns. The server fixes it once, and every silo follows it."""

from typing import Literal

from pydantic import Field

from fmfl_flower.frozen import Frozen

Kind = Literal["image-classification", "text-classification", "instruction-tuning"]
PixelRanges = tuple[tuple[str, float, float], ...]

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
    pixel_ranges: PixelRanges = Field(default=(), exclude_if=lambda ranges: not ranges)
    """For each of Pillow's modes that is deeper than 8 bits, the values of black and of white."""
