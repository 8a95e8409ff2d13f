"""The screening scenarios with real LoRA training, through the engine of `fmfl run`.

    python -m benchmarks.screening.lora paper_mix all_honest mixed --set silos=50 --set rounds=80

Our own client draws the same batches in an audit as at first contact, which makes audits easy.
Here every job draws new ones, as another project's client might.
"""

import argparse
import itertools
import logging
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.screening.tally import print_screening, tally
from fmfl_flower.settings import load_settings
from fmfl_flower.simulation.local import run_local
from fmfl_flower.training.corpus import load_corpus
from fmfl_flower.training.trainer import Trainer

KINDS = "hoarder periodic lazy turns_lazy noise echo replay label_flip sign_flip boost".split()  # noqa: SIM905
MIXES = {
    "paper_mix": {"hoarder": 0.3, "periodic": 0.2},
    "all_honest": {},
    "mixed": dict.fromkeys(KINDS, 0.05),
    "rescalers": {"rescaler": 0.3},
}


class FreshBatches(Trainer):
    draws = itertools.count()

    def train(self, jobs):
        return super().train([replace(job, seed=job.seed + next(self.draws)) for job in jobs])


def measure(name, overrides, folder):
    cheaters = [f"cheaters.{kind}={share}" for kind, share in MIXES[name].items()]
    job = ["partition.dirichlet=0.3", "participation.forced=true", "cheaters={}", *cheaters]
    settings = load_settings(None, [*job, *overrides])
    corpus, rounds, started = load_corpus(settings.data), [], time.perf_counter()
    trainer = FreshBatches(settings.model, settings.train, corpus.task, rounds=settings.rounds)
    summary = run_local(
        settings, folder, corpus=corpus, trainer=trainer, artefacts=False, on_round=rounds.append
    )
    print(f"{name}: accuracy {summary.accuracy:.1%} in {time.perf_counter() - started:.0f} s")
    return tally(rounds, {silo.name: silo.behaviour for silo in summary.silos})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mixes", nargs="+", choices=MIXES)
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    parser.add_argument("--out", type=Path, help="keep the ledgers here")
    arguments = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        totals = {mix: measure(mix, arguments.overrides, out / mix) for mix in arguments.mixes}
    print_screening(totals)
