"""What a trainer is asked and what it answers, and the batches that a job's seed stands for."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fmfl_flower.training.rows import Indices
from fmfl_flower.training.settings import TrainSettings
from fmfl_flower.training.shard import Shard
from fmfl_flower.training.whitening import Whitening

Vector = NDArray[np.float32]
"""A whole adapter, head included, as one flat array."""

# A round's work by default: about four passes over a silo's data in 24 rounds.
EPOCHS_A_ROUND = 0.16
FEWEST_STEPS = 5


@dataclass(frozen=True, eq=False)
class Job:
    """One silo's local training in one round.

    The optimiser is given g + proximal · (w − adapter) + correction in place of the gradient g.
    """

    adapter: Vector
    shard: Shard
    seed: int
    effort: float = 1.0
    """Scales the number of steps."""
    rate_scale: float = 1.0
    balance: float = 0.0
    """A row of a class with n rows is drawn with a chance in proportion to 1 / n^balance."""
    flip_labels: bool = False
    """Train on the next class, or the next token of the vocabulary, in place of the right one."""
    proximal: float = 0.0
    """FedProx's μ."""
    correction: Vector | None = None
    """SCAFFOLD's c − cᵢ."""
    whitening: Whitening | None = None
    """The coordinates in which the head learns. Without it, the head trains as LoRA does."""


@dataclass(frozen=True, eq=False)
class Trained:
    adapter: Vector
    steps: int
    loss: float
    """The mean training loss over the steps; 0 if there were none."""


@dataclass(frozen=True)
class Score:
    loss: float
    """Mean cross-entropy for an example, or for a token of a response."""
    accuracy: float | None
    exact_match: float | None = None
    """The share of the chats in which every token of every answer is the likeliest one."""


class Worker(Protocol):
    """The part of a `Trainer` that a silo needs."""

    def train(self, jobs: Sequence[Job]) -> list[Trained]: ...

    def score(self, pairs: Sequence[Any]) -> list[Score]: ...

    def whitening(self, adapter: Vector, shard: Any) -> Whitening | None: ...


def steps_a_round(rows: float, settings: TrainSettings) -> int:
    """Return the steps that a silo with this many training rows is asked to take."""
    if settings.epochs is not None:
        return math.ceil(settings.epochs * rows / settings.batch_size)
    by_size = math.ceil(EPOCHS_A_ROUND * rows / settings.batch_size)
    return settings.steps or max(FEWEST_STEPS, by_size)


def count_steps(job: Job, settings: TrainSettings) -> int:
    if job.effort <= 0 or not len(job.shard):
        return 0
    return max(1, round(job.effort * steps_a_round(len(job.shard), settings)))


def draw_batches(job: Job, settings: TrainSettings) -> Iterator[Indices]:
    """Yield the rows of each step, drawn without replacement within a pass, unless balanced.

    The rows of a pass are grouped by length, which about halves the padding of text.
    """
    rng = np.random.default_rng(job.seed)
    rows = len(job.shard)
    size = min(rows, settings.batch_size)
    remaining = count_steps(job, settings)
    chances = None
    if job.balance and (labels := job.shard.labels) is not None:
        chances = np.bincount(labels)[labels] ** -float(job.balance)
        chances /= chances.sum()
    while remaining:
        steps = min(remaining, rows // size)
        drawn = rng.choice(rows, steps * size, replace=chances is not None, p=chances)
        by_length = drawn[np.argsort(job.shard.lengths[drawn], kind="stable")]
        yield from rng.permutation(by_length.reshape(steps, size))
        remaining -= steps
