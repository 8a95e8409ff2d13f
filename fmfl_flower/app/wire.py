"""What our server and our silos put in Flower's messages."""

from typing import Literal

import numpy as np
from flwr.app import Array, ArrayRecord

from fmfl_flower.frozen import Frozen
from fmfl_flower.mechanism.evidence import Vector
from fmfl_flower.training.settings import ModelSettings, TrainSettings
from fmfl_flower.training.task import TaskSpec

PLAN = "fmfl-plan"
ROUND = "server-round"
RATE_SCALE = "rate-scale"
CORRECTION = "correction"
WHITENING = "whitening"
# In place of a round's work: train a model on your own data only, for this many rounds' steps.
ALONE = "rounds-alone"


class Plan(Frozen):
    """The server's resolved choices, so that every silo builds and trains the same model."""

    version: Literal[1, 2] = 2
    task: TaskSpec
    model: ModelSettings
    train: TrainSettings
    seed: int = 0
    proximal: float = 0.0
    scaffold: bool = False
    # Whether the mechanism reads "accuracy" and "loss-gain", which cost a silo two more passes.
    claims: bool = False


def pack(vector: Vector) -> ArrayRecord:
    """Return a vector as one array: under SuperNodes, each further array costs a round trip."""
    return ArrayRecord({"adapter": Array(np.asarray(vector, dtype=np.float32))})


def unpack(record: ArrayRecord) -> Vector:
    return record["adapter"].numpy()
