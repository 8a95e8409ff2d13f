"""Whole runs against each aggregator's rule, written out with nothing but gradients."""

import numpy as np
import pytest
import safetensors.numpy

from benchmarks.miniature import patterns
from fmfl_flower.app.client import prepare_site
from fmfl_flower.app.server import load_trainer
from fmfl_flower.ledger.book import Ledger
from fmfl_flower.ledger.reading import read_entries
from fmfl_flower.simulation.cohort import assemble
from fmfl_flower.simulation.local import run_local

ROUNDS, STEPS, RATE, DECAY, MU = 4, 3, 0.2, 0.9, 0.5
# A batch holds a silo's every row, so that a step is a plain gradient step.
FULL_BATCH_SGD = [
    *(f"rounds={ROUNDS}", f"train.steps={STEPS}", f"train.rate={RATE}", f"rate_decay={DECAY}"),
    *("train.optimiser=sgd", "train.batch_size=100", "train.aggregation=mean", f"proximal={MU}"),
    *("recipe=paper", "mechanism.name=fedavg", "sampled=0.67"),
]


def by_the_book(rule, trainer, shards, chosen):
    x = trainer.initial_adapter(0)
    c, own = np.zeros_like(x), dict.fromkeys(shards, 0.0)
    for number, names in enumerate(chosen):
        rate, results, changes = RATE * DECAY**number, [], []
        for name in names:
            y = x
            for _ in range(STEPS):
                pull = MU * (y - x) if rule == "fedprox" else c - own[name]
                y = y - rate * (trainer.gradient(y, shards[name]) + pull)
            results.append(y)
            if rule == "scaffold" and number:
                changes.append((x - y) / (STEPS * rate) - c)
                own[name] = own[name] + changes[-1]
        x = np.average(results, axis=0, weights=[len(shards[name]) for name in names])
        x, c = x.astype(np.float32), c + sum(changes) / len(shards)
    return x


@pytest.mark.parametrize("rule", ["fedavg", "fedprox", "scaffold"])
def test_a_run_follows_its_aggregators_rule_and_no_other(rule, small, tmp_path):
    settings, corpus = small(*FULL_BATCH_SGD, f"aggregator={rule}"), patterns(120, side=8)
    trainer = load_trainer(settings, corpus.task)
    run_local(settings, tmp_path, corpus=corpus, trainer=trainer, artefacts=False)
    with Ledger(tmp_path, resume=True) as ledger:
        final = safetensors.numpy.load(ledger.checkpoint().model)["adapter"]

    rounds = [entry for entry in read_entries(tmp_path) if entry.kind == "round"]
    chosen = [[line.silo for line in entry.lines if line.weight] for entry in rounds]
    assert list(map(len, chosen)) == [3, 2, 2, 2]
    shards = {
        member.name: prepare_site(member.name, corpus.train.select(member.rows), trainer, seed=0)
        for member in assemble(settings, corpus).members
    }
    shards = {name: site.training for name, site in shards.items()}
    for candidate in ("fedavg", "fedprox", "scaffold"):
        distance = np.abs(final - by_the_book(candidate, trainer, shards, chosen)).max()
        assert distance < 1e-4 if candidate == rule else distance > 1e-3, candidate
