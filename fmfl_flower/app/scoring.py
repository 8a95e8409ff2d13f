"""The server's own data at work: validation data judges updates, test data reports on the model."""

import math
from typing import TYPE_CHECKING

from flwr.app import ArrayRecord

from fmfl_flower import Validation
from fmfl_flower.app.wire import unpack
from fmfl_flower.mechanism.evidence import Vector
from fmfl_flower.settings import Settings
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


def examples_a_round(settings: Settings, *, silos: int, rows: float) -> float:
    """Return how many examples a round trains on, if `silos` hold `rows` between them."""
    train = settings.train
    everyone = train.epochs * rows if train.epochs else silos * train.steps * train.batch_size
    return settings.sampled * everyone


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


def validation_on(rows: "Rows", trainer: "Trainer") -> Validation:
    shard = trainer.prepare(rows)

    def gradient(model: ArrayRecord) -> Vector:
        return trainer.gradient(unpack(model), shard)

    if shard.labels is None:
        return Validation(
            loss=lambda model: trainer.score([(unpack(model), shard)])[0].loss, gradient=gradient
        )
    return Validation(
        predict=lambda model: trainer.logits(unpack(model), shard),
        labels=shard.labels,
        gradient=gradient,
    )


class Tester:
    """Scores the model on the test data every few rounds, and always after the last."""

    def __init__(self, rows: "Rows", trainer: "Trainer", *, every: int) -> None:
        self._trainer = trainer
        self._shard = trainer.prepare(rows)
        self._every = every

    def __call__(self, model: ArrayRecord, round_number: int, last: bool) -> dict[str, float]:
        if not last and (round_number - 1) % self._every:
            return {}
        [score] = self._trainer.score([(unpack(model), self._shard)])
        accuracy = {} if score.accuracy is None else {"accuracy": score.accuracy}
        return {"loss": score.loss, **accuracy}
