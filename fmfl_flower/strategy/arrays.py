"""Models in Flower's records and back. Both of its APIs carry each array as .npy bytes."""

from collections.abc import Mapping

import numpy as np
from flwr.app import Array, ArrayRecord

from fmfl_flower.federation.models import Model
from fmfl_flower.federation.replies import SoundReply, decode

NUMPY = "numpy.ndarray"
OUR_RECORD = "fmfl"


def encoded_arrays(record: ArrayRecord) -> dict[str, bytes]:
    return {key: array.data for key, array in record.items()}


def to_model(encoded: Mapping[str, bytes]) -> Model:
    return {key: decode(blob) for key, blob in encoded.items()}


def to_record(model: Model) -> ArrayRecord:
    return ArrayRecord({key: Array(np.asarray(array)) for key, array in model.items()})


def reply_record(reply: SoundReply) -> ArrayRecord:
    """Return a reply's arrays in the model's order, without copying those that are unaltered."""
    if reply.encoded is None:
        return to_record(reply.model)
    return ArrayRecord(
        {
            key: Array(str(array.dtype), array.shape, NUMPY, reply.encoded[key])
            for key, array in reply.model.items()
        }
    )
