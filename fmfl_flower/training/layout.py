"""Where each of an adapter's tensors lies in its flat vector."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fmfl_flower.training.jobs import Vector

LORA_A, LORA_B = ".lora_A.weight", ".lora_B.weight"


@dataclass(frozen=True)
class Layout:
    shapes: Mapping[str, tuple[int, ...]]
    """By PEFT's name for the tensor. Every A comes first, then every B, then the head."""

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def count(self, *endings: str) -> int:
        """Return how many numbers the tensors hold whose names end in one of these."""
        return sum(math.prod(s) for name, s in self.shapes.items() if name.endswith(endings))

    def span(self, name: str) -> slice:
        place, sizes = list(self.shapes).index(name), self.sizes
        return slice(sum(sizes[:place]), sum(sizes[: place + 1]))

    def unpack(self, adapter: Vector) -> dict[str, Vector]:
        """Views into `adapter`: writing to one writes to the vector."""
        parts = np.split(adapter, np.cumsum(self.sizes)[:-1])
        return {
            name: part.reshape(shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }

    def pack(self, tensors: Mapping[str, Vector]) -> Vector:
        return np.concatenate([tensors[name].ravel() for name in self.shapes], dtype=np.float32)
