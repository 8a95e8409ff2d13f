"""The check for form, which no malformed reply gets past."""

import io
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fmfl_flower.federation.models import Model

# Far above any trained weight, and far enough below float32's limit for sums of squares.
LARGEST_VALUE = 1e12
HEADER_BYTES = 1024

Shapes = Mapping[str, tuple[int, ...]]


class Malformed(Exception):
    """A reply cannot be used. The message says why."""


@dataclass(frozen=True, kw_only=True)
class RawReply:
    """A reply as it came, in terms of neither Flower API. Arrays are still .npy bytes."""

    arrays: Mapping[str, bytes] = field(default_factory=dict)
    examples: object = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    response: object = None
    fault: str = ""  # what the face itself found wrong


@dataclass(frozen=True, kw_only=True)
class SoundReply:
    """A reply that any aggregation rule can take. `encoded` is None once `model` is altered."""

    model: Model
    encoded: Mapping[str, bytes] | None
    examples: float
    metrics: Mapping[str, Any]


def check_replies(
    replies: Mapping[str, RawReply], shapes: Shapes
) -> tuple[dict[str, SoundReply], dict[str, str]]:
    """Return the sound replies, all in one form, and the fault of each other reply."""
    sound, faults = {}, {}
    for name, reply in replies.items():
        try:
            sound[name] = _check(reply, shapes)
        except Malformed as fault:
            faults[name] = str(fault)
    # Flower's strategies raise unless replies agree in form, so the majority's form rules.
    forms = Counter(form for reply in sound.values() for form in _metric_forms(reply))
    usual_metrics = {form for form, count in forms.items() if 2 * count > len(sound)}
    dtypes = Counter(_dtypes(reply.model) for reply in sound.values())
    for name in list(sound):
        try:
            sound[name] = _conform(sound[name], usual_metrics, dtypes.most_common(1)[0][0])
        except Malformed as fault:
            faults[name] = str(fault)
            del sound[name]
    return sound, faults


def _examples(examples: object) -> float:
    if isinstance(examples, bool) or not isinstance(examples, int | float):
        raise Malformed("it gives no example count")
    if not 0 < examples < 2**63:
        raise Malformed(f"its example count is {examples}")
    return examples


def decode(blob: bytes) -> NDArray:
    """Return the array in .npy bytes as a read-only view, allocating nothing on their word."""
    end = 10 + int.from_bytes(blob[8:10], "little")
    shape, fortran_order, dtype = _header(blob[: min(end, HEADER_BYTES)])
    order: Any = "F" if fortran_order else "C"
    return np.frombuffer(blob, dtype, offset=end).reshape(shape, order=order)


@lru_cache(maxsize=4096)
def _header(prefix: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    stream = io.BytesIO(prefix)
    np.lib.format.read_magic(stream)
    return np.lib.format.read_array_header_1_0(stream)


def _check(reply: RawReply, shapes: Shapes) -> SoundReply:
    if reply.fault:
        raise Malformed(reply.fault)
    if shapes and not reply.arrays:
        raise Malformed("it holds no arrays")
    if missing := shapes.keys() - reply.arrays.keys():
        raise Malformed(f"it lacks the array {min(missing)!r}")
    if extra := reply.arrays.keys() - shapes.keys():
        raise Malformed(f"it has an extra array, {min(extra)[:40]!r}")
    return SoundReply(
        examples=_examples(reply.examples),
        model={key: _array(key, reply.arrays[key], shape) for key, shape in shapes.items()},
        encoded=reply.arrays,
        metrics=reply.metrics,
    )


def _array(key: str, blob: bytes, shape: tuple[int, ...]) -> NDArray:
    limit = 8 * math.prod(shape) + HEADER_BYTES
    if len(blob) > limit:
        raise Malformed(f"array {key!r} takes {len(blob):,} bytes; its shape allows {limit:,}")
    try:
        array = decode(blob)
    except Exception as error:  # NumPy's header parser raises errors of many kinds
        raise Malformed(f"array {key!r} is not a readable NumPy array") from error
    if array.dtype.kind not in "biuf" or not array.dtype.isnative:
        raise Malformed(f"array {key!r} holds {str(array.dtype)[:40]}, not plain numbers")
    if array.shape != shape:
        raise Malformed(f"array {key!r} has shape {array.shape}, not {shape}")
    return _finite(key, array)


def _finite(key: str, array: NDArray) -> NDArray:
    if array.size and not -LARGEST_VALUE < float(array.min()) <= float(array.max()) < LARGEST_VALUE:
        raise Malformed(f"array {key!r} holds NaN, infinity or a value past {LARGEST_VALUE:g}")
    return array


def _metric_forms(reply: SoundReply) -> set[tuple[str, str]]:
    def form(value: object) -> str:
        if isinstance(value, list):
            return f"list of {len(value)}"
        return "number" if isinstance(value, int | float) else type(value).__name__

    return {(key, form(value)) for key, value in reply.metrics.items()}


def _dtypes(model: Model) -> tuple[np.dtype, ...]:
    return tuple(array.dtype for array in model.values())


def _conform(
    reply: SoundReply, metrics: set[tuple[str, str]], dtypes: tuple[np.dtype, ...]
) -> SoundReply:
    if lacking := metrics - _metric_forms(reply):
        key, form = min(lacking)
        raise Malformed(f"it lacks the metric {key!r} ({form}) that most replies have")
    if _dtypes(reply.model) != dtypes:
        with np.errstate(over="ignore", invalid="ignore"):
            model = {
                key: _finite(key, array.astype(dtype))
                for (key, array), dtype in zip(reply.model.items(), dtypes, strict=True)
            }
        reply = replace(reply, model=model, encoded=None)
    kept = {key for key, _ in metrics}
    return replace(reply, metrics={k: v for k, v in reply.metrics.items() if k in kept})
