"""The check for form, which no malformed reply gets past."""

import io
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fmfl_flower.federation.models import LARGEST_VALUE, Model, in_range

HEADER_BYTES = 1024

Shapes = Mapping[str, tuple[int, ...]]
Faults = dict[str, str]
Item = TypeVar("Item")


class Malformed(Exception):
    """A reply cannot be used. The message says why."""


class Needs(Flag):
    """What an aggregation rule needs of a round's replies, or else it raises."""

    NOTHING = 0
    COUNT = auto()
    SAME_ARRAYS = auto()
    SAME_METRICS = auto()
    MODEL_ALONE = auto()  # all of the model's arrays, and no others
    ALL = COUNT | SAME_ARRAYS | SAME_METRICS | MODEL_ALONE


class Form(NamedTuple):
    arrays: frozenset[str]
    further_records: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class RawReply:
    """A reply as it came, in terms of neither Flower API. Arrays are still .npy bytes.

    `further` holds its other array and metric records by name, each with any arrays in it.
    """

    arrays: Mapping[str, bytes] = field(default_factory=dict)
    examples: object = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    further: Mapping[str, Mapping[str, bytes]] = field(default_factory=dict)
    response: object = None
    fault: str = ""  # what the face itself found wrong

    @property
    def form(self) -> Form:
        return Form(frozenset(self.arrays), frozenset(self.further))


@dataclass(frozen=True, kw_only=True)
class SoundReply:
    """A reply that may be aggregated. `encoded` is None once `model` is altered."""

    model: Model
    encoded: Mapping[str, bytes] | None
    examples: float
    metrics: Mapping[str, Any]
    further: Mapping[str, Shapes] = field(default_factory=dict)
    count_is_cut: bool = False


class FormCheck:
    """Checks one kind of reply, round after round.

    A reply may hold the arrays that its node was sent. It may also have the form that most replies
    have, as when every client keeps a layer to itself or adds a record. `masks` are the arrays
    that the starting model itself has out of range, such as an attention mask.
    """

    def __init__(self, shapes: Shapes, needs: Needs = Needs.ALL, masks: Model | None = None):
        self._shapes, self._needs, self._masks = shapes, needs, masks or {}
        self._usual: Form | None = None
        self.has_seen_a_fit = False

    def __call__(
        self, replies: Mapping[str, RawReply], sent: Mapping[str, Set[str]] | None = None
    ) -> tuple[dict[str, SoundReply], Faults]:
        """Return the sound replies and the fault of each other. `sent` names each node's arrays."""
        self._note_forms([reply.form for reply in replies.values() if not reply.fault])
        uncounted = Needs.COUNT not in self._needs and len(replies) > 1
        if uncounted and not any(reply.examples for reply in replies.values()):
            replies = {name: replace(reply, examples=1) for name, reply in replies.items()}

        def check(name: str, reply: RawReply) -> SoundReply:
            return self._check(reply, Form(frozenset((sent or {}).get(name, self._shapes))))

        sound, faults = _sift(replies, check)
        sound, unlike = conform(sound, self._needs)
        return sound, faults | unlike

    def _note_forms(self, forms: list[Form]) -> None:
        # The form so far has a vote too, so that a lone reply cannot set a new one.
        votes = [*forms, self._usual] if self._usual else forms
        for form in _of_most(([form] for form in votes), len(votes)):
            has_model = not self._shapes or form.arrays & self._shapes.keys()
            if has_model and Needs.MODEL_ALONE not in self._needs:
                self._usual = form

    def _check(self, reply: RawReply, as_sent: Form) -> SoundReply:
        if reply.fault:
            raise Malformed(reply.fault)
        if reply.form not in (as_sent, self._usual):
            raise Malformed(_misfit(reply.form, self._usual or as_sent))
        keys = dict.fromkeys([*(key for key in self._shapes if key in reply.arrays), *reply.arrays])
        model = {key: _array(key, reply.arrays[key], self._shapes.get(key)) for key in keys}
        if isinstance(reply.examples, bool) or not isinstance(reply.examples, int | float):
            raise Malformed("it gives no example count")
        self.has_seen_a_fit = True
        if not 0 < reply.examples < 2**63:
            raise Malformed(f"its example count is {reply.examples}")
        for key, array in model.items():
            if (mask := self._masks.get(key)) is not None:
                array = array[in_range(mask) | (np.isnan(array) & ~np.isnan(mask))]
            _require_in_range(key, array)
        return SoundReply(
            model=model,
            encoded=reply.arrays,
            examples=reply.examples,
            metrics=reply.metrics,
            further={name: _further_shapes(arrays) for name, arrays in reply.further.items()},
        )


def check_replies(
    replies: Mapping[str, RawReply], shapes: Shapes
) -> tuple[dict[str, SoundReply], Faults]:
    """Return the replies that hold just these arrays, all in one form, and the others' faults."""
    return FormCheck(shapes)(replies)


def conform(sound: Mapping[str, SoundReply], needs: Needs) -> tuple[dict[str, SoundReply], Faults]:
    """Bring replies into the form that most have, as far as is needed, or give their faults."""
    replies = sound.values()
    # Of an array's number types, the commonest comes last and so stands.
    counts = Counter((key, array.dtype) for reply in replies for key, array in reply.model.items())
    dtypes = dict(pair for pair, _ in reversed(counts.most_common()))
    metrics = _of_most((_metric_forms(reply) for reply in replies), len(sound))
    layouts = Counter(_layout(reply) for reply in replies)

    def conformed(_: str, reply: SoundReply) -> SoundReply:
        if Needs.SAME_ARRAYS in needs and _layout(reply) != layouts.most_common(1)[0][0]:
            raise Malformed("its arrays differ from those of most replies")
        if Needs.SAME_METRICS in needs:
            reply = _with_metrics(reply, metrics)
        return _with_dtypes(reply, dtypes)

    return _sift(sound, conformed)


def decode(blob: bytes) -> NDArray:
    """Return the array in .npy bytes as a read-only view, allocating nothing on their word."""
    end = 10 + int.from_bytes(blob[8:10], "little")
    try:
        shape, fortran_order, dtype = _header(blob[: min(end, HEADER_BYTES)])
        order: Any = "F" if fortran_order else "C"
        return np.frombuffer(blob, dtype, offset=end).reshape(shape, order=order)
    except Exception as error:  # NumPy's header parser raises errors of many kinds
        raise Malformed("is not a readable NumPy array") from error


@lru_cache(maxsize=4096)
def _header(prefix: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    stream = io.BytesIO(prefix)
    np.lib.format.read_magic(stream)
    return np.lib.format.read_array_header_1_0(stream)


def _sift(
    replies: Mapping[str, Item], check: Callable[[str, Item], SoundReply]
) -> tuple[dict[str, SoundReply], Faults]:
    sound, faults = {}, {}
    for name, reply in replies.items():
        try:
            sound[name] = check(name, reply)
        except Malformed as fault:
            faults[name] = str(fault)
    return sound, faults


def _of_most(groups: Iterable[Iterable[Item]], count: int) -> list[Item]:
    """Return the items that more than half of `count` groups hold."""
    counts = Counter(item for group in groups for item in group)
    return [item for item, times in counts.items() if 2 * times > count]


def _misfit(form: Form, right: Form) -> str:
    if right.arrays and not form.arrays:
        return "it holds no arrays"
    differences = (
        ("it lacks the array", right.arrays - form.arrays),
        ("it has an extra array,", form.arrays - right.arrays),
        ("it has an extra record,", form.further_records - right.further_records),
        ("it lacks the record", right.further_records - form.further_records),
    )
    return next(f"{text} {min(names)[:40]!r}" for text, names in differences if names)


def _array(key: str, blob: bytes, shape: tuple[int, ...] | None) -> NDArray:
    """An array that is no part of the model may have any shape."""
    label = f"array {key[:200]!r}"
    if shape is not None and len(blob) > (limit := 8 * math.prod(shape) + HEADER_BYTES):
        raise Malformed(f"{label} takes {len(blob):,} bytes; its shape allows {limit:,}")
    try:
        array = decode(blob)
    except Malformed as fault:
        raise Malformed(f"{label} {fault}") from fault
    if array.dtype.kind not in "biuf" or not array.dtype.isnative:
        raise Malformed(f"{label} holds {str(array.dtype)[:40]}, not plain numbers")
    if shape not in (None, array.shape):
        raise Malformed(f"{label} has shape {array.shape}, not {shape}")
    return array


def _require_in_range(key: str, array: NDArray) -> None:
    if array.size and not -LARGEST_VALUE < float(array.min()) <= float(array.max()) < LARGEST_VALUE:
        raise Malformed(
            f"array {key[:200]!r} holds NaN, infinity or a value past {LARGEST_VALUE:g}"
        )


def _further_shapes(record: Mapping[str, bytes]) -> Shapes:
    """What such a record holds is the strategy's affair, but NaN would reach the model by it."""
    arrays = {}
    for key, blob in record.items():
        with suppress(Malformed):
            arrays[key] = decode(blob)
    for key, array in arrays.items():
        if array.dtype.kind == "f":
            _require_in_range(key, array)
    return {key: array.shape for key, array in arrays.items()}


def _layout(reply: SoundReply) -> Hashable:
    own = frozenset((key, array.shape) for key, array in reply.model.items())
    return own, frozenset((name, *sorted(shapes.items())) for name, shapes in reply.further.items())


def _metric_forms(reply: SoundReply) -> set[tuple[str, str]]:
    def form(value: object) -> str:
        if isinstance(value, list):
            return f"list of {len(value)}"
        return "number" if isinstance(value, int | float) else type(value).__name__

    return {(key, form(value)) for key, value in reply.metrics.items()}


def _with_metrics(reply: SoundReply, usual: list[tuple[str, str]]) -> SoundReply:
    if lacking := set(usual) - _metric_forms(reply):
        key, form = min(lacking)
        raise Malformed(f"it lacks the metric {key!r} ({form}) that most replies have")
    kept = dict(usual)
    return replace(reply, metrics={k: v for k, v in reply.metrics.items() if k in kept})


def _with_dtypes(reply: SoundReply, dtypes: Mapping[str, np.dtype]) -> SoundReply:
    others = {key: array for key, array in reply.model.items() if array.dtype != dtypes[key]}
    for key, array in others.items():
        with np.errstate(over="ignore", invalid="ignore"):
            others[key] = array.astype(dtypes[key])
        _require_in_range(key, others[key][in_range(array)])
    return replace(reply, model={**reply.model, **others}, encoded=None) if others else reply
