"""Sets the server's validation and test data apart, from each other and from the silos' data."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fmfl_flower.app.scoring import examples_a_round, validation_size
from fmfl_flower.errors import FmflError
from fmfl_flower.settings import Settings
from fmfl_flower.simulation.partition import FEWEST_ROWS, Indices, stratified_order

if TYPE_CHECKING:
    from fmfl_flower.training.corpus import Corpus, Rows

# The most of the training data that the server takes, where it has no data of its own.
TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1


@dataclass(frozen=True)
class Sample:
    source: str
    population: "Rows"
    indices: Indices

    @property
    def rows(self) -> "Rows":
        return self.population.select(self.indices)


@dataclass(frozen=True)
class Split:
    validation: Sample
    test: Sample
    left: Indices  # the training rows that go to the silos

    def to_json(self) -> str:
        """Return the rows used, so that anyone can check the reported accuracy."""
        samples = {"validation": self.validation, "test": self.test}
        rows = {key: {"from": s.source, "rows": s.indices.tolist()} for key, s in samples.items()}
        return json.dumps({"version": 1, **rows}) + "\n"


def split_off(
    settings: Settings, corpus: "Corpus", *, silos: int, rng: np.random.Generator
) -> Split:
    total = len(corpus.train)
    spare = stratified_order(strata_of(corpus.train), rng)
    if corpus.silos:
        # However small a real silo is, the server leaves it something.
        kept = np.concatenate([rows[:FEWEST_ROWS] for rows in corpus.silos.values()])
        spare = spare[~np.isin(spare, kept)]

    def sample(source: str, own: "Rows | None", size: int, *, share: float) -> Sample:
        nonlocal spare
        if own is not None:
            return Sample(source, own, np.sort(stratified_order(strata_of(own), rng)[:size]))
        taken, spare = np.split(spare, [min(size, int(share * total))])
        if not len(taken):
            raise FmflError(f"{total} rows are too few to spare the server any {source} data")
        return Sample("train", corpus.train, np.sort(taken))

    test = sample("test", corpus.test, settings.validation.test_size, share=TEST_SHARE)
    examples = examples_a_round(settings, silos=silos, rows=total)
    size = validation_size(settings, corpus.task, examples=examples)
    validation = sample(
        "validation", _own_validation(settings, corpus), size, share=VALIDATION_SHARE
    )
    taken = [part.indices for part in (test, validation) if part.source == "train"]
    return Split(validation, test, np.setdiff1d(np.arange(total), np.concatenate([[], *taken])))


def strata_of(rows: "Rows") -> NDArray[np.integer]:
    return np.zeros(len(rows), dtype=int) if rows.labels is None else rows.labels


def _own_validation(settings: Settings, corpus: "Corpus") -> "Rows | None":
    if settings.validation.path is None:
        return None
    from fmfl_flower.training.corpus import load_corpus

    return load_corpus(settings.validation_data, task=corpus.task).train
