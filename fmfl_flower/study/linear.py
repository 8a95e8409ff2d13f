"""A stand-in for the trainer that fits only a linear head, on features that are computed once.

A round then costs milliseconds, and everything else in a run is the real thing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fmfl_flower.training.jobs import Job, Score, Trained, Vector, draw_batches
from fmfl_flower.training.rows import Indices, Rows
from fmfl_flower.training.settings import ModelSettings, TrainSettings
from fmfl_flower.training.task import TaskSpec

Matrix = NDArray[np.float32]

DEFAULT_RATES = {"adamw": 0.01, "sgd": 0.1}  # for features of unit variance
BETAS = (0.9, 0.999)


@dataclass(frozen=True, eq=False)
class Features:
    values: Matrix  # with a last column of ones, for the bias
    labels: Indices
    lengths: Indices

    def __len__(self) -> int:
        return len(self.labels)


class LinearHead:
    """Its rows' inputs are feature vectors of the given `width`."""

    def __init__(
        self, model: ModelSettings, train: TrainSettings, task: TaskSpec, *, width: int
    ) -> None:
        self._rate = train.rate or DEFAULT_RATES[train.optimiser]
        self._shape = (width + 1, len(task.classes))
        self.model_settings = model
        self.train_settings = train.model_copy(update={"rate": self._rate, "head_rate": None})

    def prepare(self, rows: Rows) -> Features:
        assert rows.labels is not None
        values = np.ones((len(rows), self._shape[0]), np.float32)
        values[:, :-1] = [features for _, features in rows.read(rows.indices)]
        return Features(values, rows.labels, np.ones(len(rows), np.int64))

    def initial_adapter(self, seed: int) -> Vector:
        return np.zeros(self._shape, np.float32).ravel()

    def train(self, jobs: Sequence[Job]) -> list[Trained]:
        return [self._train(job) for job in jobs]

    def score(self, pairs: Sequence[tuple[Vector, Features]]) -> list[Score]:
        scores = []
        for adapter, shard in pairs:
            logs = _log_softmax(self.logits(adapter, shard))
            accuracy = float(np.mean(logs.argmax(axis=1) == shard.labels))
            scores.append(Score(-float(logs[np.arange(len(shard)), shard.labels].mean()), accuracy))
        return scores

    def logits(self, adapter: Vector, shard: Features) -> Matrix:
        return shard.values @ adapter.reshape(self._shape)

    def gradient(self, adapter: Vector, shard: Features) -> Vector:
        return self._differentiate(adapter, shard.values, shard.labels)[1]

    def aggregate(self, adapters: Sequence[Vector], weights: Sequence[float]) -> Vector:
        return np.average(adapters, axis=0, weights=np.asarray(weights, np.float32))

    def _differentiate(self, head: Vector, values: Matrix, labels: Indices) -> tuple[float, Vector]:
        logs, true = _log_softmax(values @ head.reshape(self._shape)), (range(len(labels)), labels)
        errors = np.exp(logs)
        errors[true] -= 1
        gradient = np.asarray(values.T @ (errors / len(labels)), np.float32)
        return -float(logs[true].mean()), gradient.ravel()

    def _train(self, job: Job) -> Trained:
        settings, rate = self.train_settings, self._rate * job.rate_scale
        labels = (np.asarray(job.shard.labels) + job.flip_labels) % self._shape[1]
        head, losses = job.adapter.copy(), []
        mean, square = np.zeros_like(head), np.zeros_like(head)
        for step, rows in enumerate(draw_batches(job, settings), start=1):
            loss, direction = self._differentiate(head, job.shard.values[rows], labels[rows])
            losses.append(loss)
            if job.proximal:
                direction += job.proximal * (head - job.adapter)
            if job.correction is not None:
                direction += job.correction
            if settings.optimiser == "adamw":
                mean += (1 - BETAS[0]) * (direction - mean)
                square += (1 - BETAS[1]) * (direction**2 - square)
                spread = np.sqrt(square / (1 - BETAS[1] ** step)) + 1e-8
                direction = mean / (1 - BETAS[0] ** step) / spread
            head -= rate * (direction + settings.weight_decay * head)
        return Trained(head, len(losses), sum(losses) / max(1, len(losses)))


def _log_softmax(logits: Matrix) -> Matrix:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
