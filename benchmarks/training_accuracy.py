"""Held-out accuracy of a federation of honest silos, for choosing training's defaults.

    python -m benchmarks.training_accuracy DATA [--aggregation mean refactor] [--rate 0.001 0.002]

Each class is dealt to 8 silos by a Dirichlet distribution with concentration 0.5.
"""

import argparse
from itertools import product

import numpy as np

from fmfl_flower.training.corpus import load_corpus
from fmfl_flower.training.data_settings import DataSettings
from fmfl_flower.training.jobs import Job, Score
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.settings import ModelSettings, TrainSettings
from fmfl_flower.training.trainer import Trainer

SILOS = 8


def federate(trainer: Trainer, rows: Rows, *, held_out: int, rounds: int, seed: int) -> Score:
    rng = np.random.default_rng(seed)
    test, train = map(rows.select, np.split(rng.permutation(len(rows)), [held_out]))
    labels = np.zeros(len(train)) if train.labels is None else train.labels
    owners = np.zeros(len(train), int)
    for label in np.unique(labels):
        members = labels == label
        owners[members] = rng.choice(SILOS, members.sum(), p=rng.dirichlet([0.5] * SILOS))
    shards = [trainer.prepare(train.select(np.flatnonzero(owners == n))) for n in range(SILOS)]
    adapter = trainer.initial_adapter(seed)
    for number in range(rounds):
        first_seed = 9999 * seed + 100 * number
        results = trainer.train([Job(adapter, s, first_seed + n) for n, s in enumerate(shards)])
        adapter = trainer.aggregate([r.adapter for r in results], [len(s) for s in shards])
    return trainer.score([(adapter, trainer.prepare(test))])[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model")
    parser.add_argument("--resolution", type=int)
    parser.add_argument("--rows", type=int, help="use a random sample of this size")
    parser.add_argument("--held-out", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--aggregation", nargs="+", default=["mean"])
    parser.add_argument("--rate", nargs="+", type=float, default=[None])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options = parser.parse_args()
    corpus = load_corpus(DataSettings(path=options.data))
    rows = corpus.train
    if options.rows:
        rows = rows.select(np.random.default_rng(0).permutation(len(rows))[: options.rows])
    model = ModelSettings(name=options.model, resolution=options.resolution)
    for aggregation, rate in product(options.aggregation, options.rate):
        trainer = Trainer(
            model, TrainSettings(steps=10, aggregation=aggregation, rate=rate), corpus.task
        )
        for seed in options.seeds:
            score = federate(
                trainer, rows, held_out=options.held_out, rounds=options.rounds, seed=seed
            )
            print(
                f"{aggregation} at {trainer.train_settings.rate}, seed {seed}: {score}", flush=True
            )


if __name__ == "__main__":
    main()
