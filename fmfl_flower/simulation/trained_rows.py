"""Fingerprints of the rows that a model has learnt, for a later run that goes on from it.

That run must neither validate nor test on them.
"""

import base64
import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fmfl_flower.errors import FmflError

Keys = NDArray[np.uint64]

TRAINED_ROWS = "trained-rows.json"
UNKNOWN = (
    "The earlier model may have trained on some of the validation and test rows, because its run's "
    "folder was not found. Name that folder in start_from, or set validation.path and data.test."
)


def trained_before(start_from: str | None) -> Keys | None:
    """None if there is an earlier model, but no record in its folder or the one above it."""
    if start_from is None:
        return np.empty(0, np.uint64)
    files = (folder / TRAINED_ROWS for folder in (Path(start_from), Path(start_from).parent))
    file = next(filter(Path.is_file, files), None)
    if file is None:
        return None
    try:
        return np.frombuffer(base64.b64decode(json.loads(file.read_bytes())["rows"]), "<u8")
    except (ValueError, KeyError, TypeError):
        raise FmflError(f"{file} is damaged") from None


def to_json(keys: Keys, start_from: str | None) -> str:
    earlier = trained_before(start_from)
    keys = keys if earlier is None else np.union1d(keys, earlier)
    rows = base64.b64encode(keys.astype("<u8").tobytes()).decode()
    return json.dumps({"version": 1, "rows": rows}) + "\n"
