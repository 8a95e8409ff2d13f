"""Short stand-ins for updates, so that memory does not grow with the model."""

import base64
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator

from fmfl_flower.mechanism.evidence import Vector

# A prime, so that no layer's width folds onto itself. Cosines come out within about ±0.03.
LENGTH = 1021
COSINE_ERROR = LENGTH**-0.5
PRINT_LENGTH = 16


def _stored_as(dtype: type[np.floating]) -> tuple[PlainValidator, PlainSerializer]:
    def load(value: Any) -> Vector:
        return np.frombuffer(base64.b64decode(value), dtype) if isinstance(value, str) else value

    def dump(value: Vector) -> str:
        return base64.b64encode(value.astype(dtype).tobytes()).decode()

    return PlainValidator(load), PlainSerializer(dump)


Sketch = Annotated[Any, *_stored_as(np.float32)]
HalfPrecision = Annotated[Any, *_stored_as(np.float16)]


def sketch(vector: Vector, seed: int) -> Vector:
    """Return the count sketch of a vector: it keeps lengths and inner products on average."""
    if vector.size <= LENGTH:
        return vector.astype(np.float32) * _signs(vector.size, seed)
    signed = vector * _signs(vector.size, seed)
    whole = vector.size - vector.size % LENGTH
    folded = signed[:whole].reshape(-1, LENGTH).sum(axis=0, dtype=np.float32)
    folded[: vector.size - whole] += signed[whole:]
    return folded


def fingerprint(sketched: Vector) -> Vector:
    """Return a few numbers that keep the distance between two sketches, roughly."""
    return _projection(sketched.size) @ sketched


def cosine(first: Vector, second: Vector) -> float:
    lengths = float(np.linalg.norm(first)) * float(np.linalg.norm(second))
    return min(1.0, float(first.astype(np.float64) @ second) / lengths) if lengths else 0.0


def basis(vectors: list[Vector]) -> Vector:
    """Return orthonormal rows that span the vectors."""
    _, strengths, rows = np.linalg.svd(np.array(vectors, dtype=np.float64), full_matrices=False)
    return rows[strengths > 1e-6 * strengths[0]]


@lru_cache(maxsize=1)
def _projection(size: int) -> Vector:
    rows = np.random.default_rng(0).standard_normal((PRINT_LENGTH, size), dtype=np.float32)
    return rows / np.float32(PRINT_LENGTH**0.5)


@lru_cache(maxsize=1)
def _signs(size: int, seed: int) -> NDArray[np.int8]:
    return np.random.default_rng(seed).integers(0, 2, size, dtype=np.int8) * 2 - 1
