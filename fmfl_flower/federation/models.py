"""A model as named arrays, and the flat vectors in which mechanisms see it."""

import math
from collections.abc import Mapping

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from fmfl_flower.errors import FmflError
from fmfl_flower.mechanism.evidence import Vector

Model = Mapping[str, NDArray]
# Far above any trained weight, and far enough below float32's limit for sums of squares.
LARGEST_VALUE = 1e12


class Layout:
    """Where each floating-point array of a model lies in the flat vector.

    Integer buffers, such as batch counters, travel with the model but are not measured. Nor are
    its `masks`: the arrays that hold infinity or its like from the start.
    """

    def __init__(self, model: Model) -> None:
        self.shapes = {key: array.shape for key, array in model.items()}
        self._spans: dict[str, slice] = {}
        self.size = 0
        floats = {key: array for key, array in model.items() if array.dtype.kind == "f"}
        self.masks = {key: array for key, array in floats.items() if not in_range(array).all()}
        for key, array in floats.items():
            if key not in self.masks:
                self._spans[key] = slice(self.size, self.size + array.size)
                self.size += array.size
        if not self.size:
            raise FmflError("the starting model holds no finite floating-point arrays to train")

    def difference(self, new: Model, old: Model) -> Vector:
        vector = np.empty(self.size, dtype=np.float32)
        for key, span in self._spans.items():
            np.subtract(new[key].ravel(), old[key].ravel(), out=vector[span], casting="unsafe")
        return vector

    def move(self, model: Model, step: Vector) -> Model:
        moved = dict(model)
        for key, span in self._spans.items():
            array = model[key]
            moved[key] = np.asarray(array + step[span].reshape(array.shape), dtype=array.dtype)
        return moved

    def perturb(self, model: Model, *, norm: float, rng: np.random.Generator) -> Model:
        """Return the model moved by `norm` in a random direction."""
        noise = rng.standard_normal(self.size, dtype=np.float32)
        # Zeros stay zero where enough else can move: under Adam, the least noise in LoRA's B
        # sends training another way.
        movable = np.concatenate([model[key].ravel() != 0 for key in self._spans])
        if movable.mean() >= 0.25:
            noise *= movable
        noise *= norm / length(noise)
        for key, span in self._spans.items():
            # An array that is all positive may be a variance, which has to stay so.
            if (model[key] > 0).all():
                np.abs(noise[span], out=noise[span])
        return self.move(model, noise)

    def rounding(self, model: Model) -> float:
        """Return how far rounding alone can move this model, in single precision at best."""
        single = float(np.finfo(np.float32).eps)
        arrays = (model[key].ravel() for key in self._spans)
        return math.hypot(*(max(float(np.finfo(a.dtype).eps), single) * length(a) for a in arrays))

    def restore(self, stored: bytes) -> Model:
        arrays = deserialise(stored)
        if {key: array.shape for key, array in arrays.items()} != self.shapes:
            raise FmflError("cannot resume: the ledger holds a model with other arrays or shapes")
        return {key: arrays[key] for key in self.shapes}


def in_range(array: NDArray) -> NDArray[np.bool_]:
    return np.abs(array) < np.float64(LARGEST_VALUE)


def length(vector: Vector) -> float:
    """Return the Euclidean norm; infinity, without a warning, if it overflows."""
    with np.errstate(over="ignore", invalid="ignore"):
        return float(np.linalg.norm(vector.astype(np.float32, copy=False)))


def deserialise(stored: bytes) -> Model:
    return safetensors.numpy.load(stored)


def serialise(model: Model) -> bytes:
    return safetensors.numpy.save(
        {key: np.require(array, requirements="C") for key, array in model.items()}
    )
