"""The server's own data at work: validation data judges updates, test data reports on the model."""

import math
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from flwr.app import ArrayRecord

from fmfl_flower import Validation
from fmfl_flower.app import metrics
from fmfl_flower.app.recipe import with_work
from fmfl_flower.app.wire import unpack
from fmfl_flower.mechanism.evidence import Vector
from fmfl_flower.settings import Settings
from fmfl_flower.training.jobs import Score, steps_a_round
from fmfl_flower.training.task import TaskSpec

if TYPE_CHECKING:
    from fmfl_flower.training.corpus import Rows
    from fmfl_flower.training.trainer import Trainer

# Training on an example costs about as much as scoring this many.
SCORES_PER_TRAINING = 3
LEAST_TEST_SHARE, MOST_TEST_SHARE = 0.02, 0.1
POINTS_ON_THE_CURVE = 12
EXAMPLES_PER_VALIDATION_ROW = 64
FEWEST_VALIDATION_ROWS = 128
MOST_VALIDATION_ROWS = 1024
PASSES_KEPT = 6


def examples_a_round(settings: Settings, *, silos: int, rows: float) -> float:
    """Return how many examples a round trains on, if `silos` hold `rows` between them."""
    train = with_work(settings).train
    if train.epochs:
        return settings.sampled * train.epochs * rows
    return settings.sampled * silos * steps_a_round(rows / max(1, silos), train) * train.batch_size


def validation_size(settings: Settings, task: TaskSpec, *, examples: float) -> int:
    """Return a size at which validation is a small part of a round and still sees every class."""
    affordable = min(round(examples / EXAMPLES_PER_VALIDATION_ROW), MOST_VALIDATION_ROWS)
    return settings.validation.size or max(
        affordable, FEWEST_VALIDATION_ROWS, 2 * len(task.classes)
    )


def rounds_between_tests(settings: Settings, *, rows: int, examples: float) -> int:
    """Return a gap that draws a smooth curve for a small share of the training time."""
    cost = rows / (SCORES_PER_TRAINING * max(1, examples))
    wanted = min(settings.rounds // POINTS_ON_THE_CURVE, cost / LEAST_TEST_SHARE)
    return settings.validation.test_every or math.ceil(max(wanted, cost / MOST_TEST_SHARE))


class Scorer:
    """Scores adapters on one set of rows. A pass that was made lately is not made again."""

    def __init__(self, rows: "Rows", trainer: "Trainer") -> None:
        self.rows, self.shard = rows, trainer.prepare(rows)
        self._trainer = trainer
        self._logits = lru_cache(PASSES_KEPT)(lambda key: trainer.logits(_vector(key), self.shard))
        self._score = lru_cache(PASSES_KEPT)(
            lambda key: trainer.score([(_vector(key), self.shard)])[0]
        )

    def logits(self, adapter: Vector) -> metrics.Logits:
        return self._logits(adapter.tobytes())

    def score(self, adapter: Vector) -> Score:
        return self._score(adapter.tobytes())

    def selection_loss(self, adapter: Vector) -> float:
        """Return the loss by which a run chooses its best model."""
        if self.shard.labels is None:
            return self.score(adapter).loss
        return metrics.brier_score(self.logits(adapter), self.shard.labels)

    def selection_noise(self, loss: float) -> float:
        """Return about the standard error of a Brier score. Among few rows, the lowest is luck."""
        return 0.0 if self.shard.labels is None else math.sqrt(loss / len(self.shard))

    def training_loss(self, adapter: Vector) -> float:
        """Return a loss that sound training lowers, however common each class is in these rows."""
        if self.shard.labels is None:
            return self.score(adapter).loss
        return metrics.loss_at_own_priors(self.logits(adapter), self.shard.labels)

    def figures(self, adapter: Vector) -> dict[str, float]:
        """Return the loss, and a classifier's accuracy."""
        if self.shard.labels is None:
            return {"loss": self.score(adapter).loss}
        return metrics.loss_and_accuracy(self.logits(adapter), self.shard.labels)

    def as_validation(self) -> Validation:
        def gradient(model: ArrayRecord) -> Vector:
            return self._trainer.gradient(unpack(model), self.shard)

        if self.shard.labels is None:
            return Validation(loss=lambda model: self.score(unpack(model)).loss, gradient=gradient)
        return Validation(
            predict=lambda model: self.logits(unpack(model)),
            labels=self.shard.labels,
            gradient=gradient,
        )


def _vector(stored: bytes) -> Vector:
    return np.frombuffer(stored, np.float32)
