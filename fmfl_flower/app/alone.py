"""Training on one holder's data with no federation: a silo alone, or all the data pooled."""

from typing import Any

from fmfl_flower.training.jobs import Job, Vector, Worker, steps_a_round
from fmfl_flower.training.settings import TrainSettings
from fmfl_flower.training.whitening import is_refit_due

STAGES = 6
WHITENING_ROWS = 96


def train_alone(
    adapter: Vector,
    shard: Any,
    *,
    sample: Any,
    worker: Worker,
    settings: TrainSettings,
    rounds: float,
    seed: int,
) -> Vector:
    """Take as many steps as `rounds` rounds would, in stages whose rates fall toward zero.

    The optimisers and rates are those of a round. `sample` holds some of the rows of `shard`.
    """
    stages = max(1, min(STAGES, round(rounds * steps_a_round(len(shard), settings))))
    whitening = None
    for stage in range(stages):
        if settings.head_rate and is_refit_due(stage + 1):
            whitening = worker.whitening(adapter, sample)
        job = Job(
            adapter,
            shard,
            seed=seed + stage,
            effort=rounds / stages,
            rate_scale=1 - stage / stages,
            balance=settings.balance or 0.0,
            whitening=whitening,
        )
        [trained] = worker.train([job])
        adapter = trained.adapter
    return adapter
