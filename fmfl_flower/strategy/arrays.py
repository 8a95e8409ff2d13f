"""Models in Flower's records and back. Both of its APIs carry each array as .npy bytes."""

from collections.abc import Mapping

import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.common import Parameters, ndarrays_to_parameters

from fmfl_flower.federation.checkpoint import as_at_the_start
from fmfl_flower.federation.models import Model
from fmfl_flower.federation.replies import SoundReply, decode

NUMPY = "numpy.ndarray"
OUR_RECORD = "fmfl"


def encoded_arrays(record: ArrayRecord) -> dict[str, bytes]:
    return {key: array.data for key, array in record.items()}


def encoded_tensors(parameters: Parameters) -> dict[str, bytes]:
    return {str(index): tensor for index, tensor in enumerate(parameters.tensors)}


def to_model(encoded: Mapping[str, bytes]) -> Model:
    return {key: decode(blob) for key, blob in encoded.items()}


def to_record(model: Model) -> ArrayRecord:
    return ArrayRecord({key: Array(np.asarray(array)) for key, array in model.items()})


def to_parameters(model: Model) -> Parameters:
    return ndarrays_to_parameters(list(model.values()))


def in_place_of(sent: Model, model: Model, current: Model) -> Model:
    """Return the arrays that a node is sent, with those of `model` in place of the current ones."""
    further = {key: array for key, array in sent.items() if key not in model}
    arrays = {**model, **as_at_the_start(further, current=current, start=model)}
    return {key: arrays[key] for key in sent}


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
