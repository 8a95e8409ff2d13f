"""Hashes of rows by their content: to find repeats, and to notice that data has changed."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from xxhash import xxh3_64_intdigest

from fmfl_flower.training.pictures import Scaled, reading
from fmfl_flower.training.rows import Indices, Rows

Hashes = NDArray[np.uint64]


@dataclass(frozen=True, eq=False)
class Fingerprints:
    exact: Hashes
    loose: Hashes
    """Equal for rows that count as the same, which texts do whatever their case and spacing."""
    unused_fields: frozenset[str]
    """The fields of chats' turns that were met on the way and are not read."""


def take_fingerprints(rows: Rows) -> Fingerprints:
    exact, loose = np.empty((2, len(rows)), np.uint64)
    unused: set[str] = set()
    examples = (example for block in rows.blocks() for example in block)
    for row, (place, value) in enumerate(examples):
        exact[row] = loose[row] = xxh3_64_intdigest(_content(place, value))
        if isinstance(value, str):
            loose[row] = xxh3_64_intdigest(_content(place, " ".join(value.casefold().split())))
        unused.update(getattr(value, "unused", ()))
    return Fingerprints(exact, loose, frozenset(unused))


def _content(place: str, value: Any) -> bytes:
    match value:
        case str():
            return value.encode(errors="surrogatepass")
        case bytes():
            return value
        case Scaled():
            return _content(place, value.source)
        case Path():
            with reading(place):
                return value.read_bytes()
        case Image.Image():
            return f"{value.mode}{value.size}".encode() + value.tobytes()
        case list():
            tools = getattr(value, "tools", None)
            return json.dumps([value, tools], sort_keys=True, default=str).encode()
    return np.asarray(value).tobytes()


def digest(rows: Rows, chosen: Indices, classes: Sequence[str]) -> str:
    """Return a digest of the chosen rows' inputs and labels, and of the gaps between them.

    It takes in the labels' names and not their numbers, so a new class elsewhere leaves it alone.
    """
    parts = [rows.fingerprints.exact[chosen], np.diff(chosen)]
    if rows.labels is not None:
        names = np.array([xxh3_64_intdigest(_content("", name)) for name in classes], np.uint64)
        parts.append(names[rows.labels[chosen]])
    return hashlib.sha256(b"".join(part.astype("<u8").tobytes() for part in parts)).hexdigest()
