"""Nested values as JSON beside arrays. Unlike a pickle, reading them runs no code of theirs."""

import json
import math
import random
import sys
from collections import OrderedDict, deque
from importlib import import_module
from typing import Any

import numpy as np
import safetensors.numpy
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from flwr.common import Parameters
from numpy.typing import NDArray

# Past these, a value is more likely a data set than a strategy's state.
MOST_BYTES, MOST_ITEMS = 2**30, 100_000
SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, OrderedDict, ArrayRecord, ConfigRecord, MetricRecord)
}
TREE = "tree"


class Unpackable(Exception):
    """A value is of a kind that cannot be stored, or is too large."""


def pack(value: Any, *, limited: bool = False) -> bytes:
    """The same value always gives the same bytes, unless it holds a set."""
    packer = _Packer(*((MOST_BYTES, MOST_ITEMS) if limited else (math.inf, math.inf)))
    try:
        tree = json.dumps(packer.tree(value)).encode()
    except RecursionError as error:
        raise Unpackable from error
    return safetensors.numpy.save({**packer.arrays, TREE: np.frombuffer(tree, np.uint8)})


def unpack(packed: bytes) -> Any:
    arrays = safetensors.numpy.load(packed)
    return _value(json.loads(arrays[TREE].tobytes()), arrays)


class _Packer:
    def __init__(self, most_bytes: float, most_items: float) -> None:
        self.arrays: dict[str, NDArray] = {}
        self._bytes_left, self._items_left = most_bytes, most_items

    def tree(self, value: Any) -> Any:
        """Return a JSON scalar, or a list of the value's kind and its parts."""
        self._spend(0)
        kind, torch = type(value), sys.modules.get("torch")
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in SEQUENCES.values():
            return [kind.__name__, *map(self.tree, value)]
        if kind in MAPPINGS.values():
            return [kind.__name__, *map(self.tree, value.items())]
        if torch and kind is torch.Tensor and value.layout is torch.strided:
            self._spend(value.nbytes)
            raw = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            facts = str(value.dtype).removeprefix("torch."), [*value.shape], str(value.device)
            return ["tensor", self._stored(raw), *map(self.tree, facts)]
        match value:
            case np.ndarray() | np.generic() if value.dtype.kind in "biuf":
                self._spend(value.nbytes)
                stored = self._stored(np.require(value, requirements="C"))
                return stored if isinstance(value, np.ndarray) else ["scalar", stored]
            case bytes():
                return ["bytes", self.tree(np.frombuffer(value, np.uint8))]
            case Array():
                parts: Any = value.dtype, tuple(value.shape), value.stype, value.data
            case Parameters():
                parts = value.tensors, value.tensor_type
            case deque():
                parts = list(value), value.maxlen
            case random.Random() if kind is random.Random:
                parts = (value.getstate(),)
            case np.random.Generator():
                parts = (value.bit_generator.state,)
            case _:
                raise Unpackable
        return [kind.__name__, *map(self.tree, parts)]

    def _spend(self, size: int) -> None:
        self._bytes_left -= size
        self._items_left -= 1
        if min(self._bytes_left, self._items_left) < 0:
            raise Unpackable

    def _stored(self, array: NDArray) -> list[str]:
        key = str(len(self.arrays))
        self.arrays[key] = array
        return ["array", key]


def _value(tree: Any, arrays: dict[str, NDArray]) -> Any:
    if not isinstance(tree, list):
        return tree
    kind, parts = tree[0], [_value(part, arrays) for part in tree[1:]]
    if kind in SEQUENCES:
        return SEQUENCES[kind](parts)
    if kind in MAPPINGS:
        return MAPPINGS[kind](dict(parts))
    makers: dict[str, Any] = {
        "array": lambda key: arrays[key].copy(),
        "scalar": lambda array: array[()],
        "bytes": np.ndarray.tobytes,
        "tensor": _tensor,
        "Random": _random,
        "Generator": _generator,
        **{kind.__name__: kind for kind in (Array, Parameters, deque)},
    }
    return makers[kind](*parts)


def _tensor(raw: NDArray, dtype: str, shape: list[int], device: str) -> Any:
    torch = import_module("torch")
    return torch.from_numpy(raw).view(getattr(torch, dtype)).reshape(shape).to(device)


def _random(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _generator(state: dict[str, Any]) -> np.random.Generator:
    bits = getattr(np.random, state["bit_generator"])()
    bits.state = state
    return np.random.Generator(bits)
