"""How good is the default model, beside pooled training and each member alone?

    python -m benchmarks.quality DATA_SET --seeds 11 12 --set compare.pooled=true

Each run is a whole `fmfl run` with honest silos. Seeds below 10 were used in tuning.
"""

import argparse
import logging
import tempfile
import time
from dataclasses import replace

import numpy as np

from fmfl_flower.settings import load_settings
from fmfl_flower.simulation.local import run_local
from fmfl_flower.training.corpus import Corpus, load_corpus

UNEQUAL_SHARES = (0.56, 0.25, 0.12, 0.056, 0.014)
WRONG_LABELS = 0.25
POSITIVES, POSITIVES_AT_THE_SMALLEST = 0.025, 0.7


def by_dirichlet(corpus: Corpus, rng: np.random.Generator) -> Corpus:
    return corpus


def unequal(corpus: Corpus, rng: np.random.Generator) -> Corpus:
    """Five members of very different sizes. A quarter of the middle one's labels are wrong."""
    rows = len(corpus.train)
    cuts = (rows * np.cumsum(UNEQUAL_SHARES[:-1])).astype(int)
    members = np.split(rng.permutation(rows), cuts)
    labels, classes = corpus.train.labels.copy(), len(corpus.task.classes)
    wrong = members[2][: int(WRONG_LABELS * len(members[2]))]
    labels[wrong] = (labels[wrong] + rng.integers(1, classes, len(wrong))) % classes
    return replace(corpus, train=replace(corpus.train, labels=labels), silos=_named(members))


def rare(corpus: Corpus, rng: np.random.Generator) -> Corpus:
    """Two classes. A few of the original ones are positive, and a small member has most of them."""
    classes = len(corpus.task.classes)
    chosen = rng.choice(classes, max(1, round(POSITIVES * classes)), replace=False)
    train, test = (
        replace(rows, labels=np.isin(rows.labels, chosen).astype(np.int64))
        for rows in (corpus.train, corpus.test)
    )
    order = rng.permutation(len(train))
    positives = order[train.labels[order] == 1]
    own = positives[: int(POSITIVES_AT_THE_SMALLEST * len(positives))]
    others = order[~np.isin(order, own)]
    members = [*np.array_split(others[len(own) :], 4), np.append(own, others[: len(own)])]
    task = corpus.task.model_copy(update={"classes": ("negative", "positive")})
    return Corpus(task, train, test, _named(members))


def _named(members: list[np.ndarray]) -> dict[str, np.ndarray]:
    return {f"member-{number}": np.sort(rows) for number, rows in enumerate(members, start=1)}


COHORTS = {cohort.__name__: cohort for cohort in (by_dirichlet, unequal, rare)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a hub name, a folder, or digits")
    parser.add_argument("--cohort", choices=COHORTS, default="by_dirichlet")
    parser.add_argument("--rows", type=int, help="use only so many training rows")
    parser.add_argument("--seeds", nargs="+", type=int, default=[11])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.WARNING)
    for seed in options.seeds:
        job = [f"data.path={options.data}", f"seed={seed}", "cheaters={}", *options.set]
        settings, rng = load_settings(None, job), np.random.default_rng(seed)
        corpus = load_corpus(settings.data)
        if options.rows:
            kept = np.sort(rng.permutation(len(corpus.train))[: options.rows])
            corpus = replace(corpus, train=corpus.train.select(kept))
        corpus, began = COHORTS[options.cohort](corpus, rng), time.process_time()
        with tempfile.TemporaryDirectory() as out:
            summary = run_local(
                settings, out, corpus=corpus, on_note=print if options.verbose else lambda _: None
            )
        alone = [silo.alone for silo in summary.silos if silo.alone is not None]
        figures = {name: summary.metrics.get(name) for name in ("accuracy", "f1_macro", "auc")}
        figures["pooled"] = summary.pooled and summary.pooled["accuracy"]
        figures["best alone"] = max(alone, default=None)
        shown = ", ".join(f"{name} {value:.1%}" for name, value in figures.items() if value)
        suspended = sum(silo.status == "suspended" for silo in summary.silos)
        print(
            f"seed {seed}: {shown}; round {summary.measured_in_round} kept; {suspended} suspended; "
            f"{time.process_time() - began:.0f} CPU seconds",
            *([f"  recall {summary.metrics['recall']}"] if "auc" in summary.metrics else []),
            *(f"  {note}" for note in summary.notes),
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
