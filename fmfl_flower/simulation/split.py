"""Sets the server's validation and test data apart, from each other and from the silos' data.

Rows are told apart by their content: no copy of a row that the server holds is trained on.
"""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fmfl_flower.app.scoring import examples_a_round, validation_size
from fmfl_flower.errors import FmflError
from fmfl_flower.settings import Settings
from fmfl_flower.simulation import trained_rows
from fmfl_flower.simulation.partition import FEWEST_ROWS, Indices, stratified_order
from fmfl_flower.training.inventory import counted, listed

if TYPE_CHECKING:
    from fmfl_flower.training.corpus import Corpus, Rows

VERSION = 2
TRAIN = "train"
# The most of the training data that the server takes, where it has no data of its own.
TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1
# A rare class is topped up to so many validation rows, with no more than this share of its rows.
ROWS_A_CLASS = 20
RARE_CLASS_SHARE = 0.2
FEWEST_TO_JUDGE_BY = 10


@dataclass(frozen=True)
class Sample:
    source: str
    population: "Rows"
    indices: Indices

    @property
    def rows(self) -> "Rows":
        return self.population.select(self.indices)

    @property
    def keys(self) -> NDArray[np.uint64]:
        return self.population.fingerprints.loose[self.indices]


@dataclass(frozen=True)
class Split:
    validation: Sample
    test: Sample
    left: Indices  # the training rows that go to the silos
    copies: Indices  # the training rows that nobody gets, as they repeat a row of the server's
    notes: tuple[str, ...] = ()

    def to_json(self) -> str:
        """Return the rows used, so that anyone can check the reported accuracy."""
        samples = {"validation": self.validation, "test": self.test}
        rows = {key: {"from": s.source, "rows": s.indices.tolist()} for key, s in samples.items()}
        return json.dumps({"version": VERSION, **rows, "copies": self.copies.tolist()}) + "\n"

    def __str__(self) -> str:
        def held(sample: Sample, purpose: str) -> str:
            origin = "training" if sample.source == TRAIN else f"given {sample.source}"
            return f"{counted(len(sample.indices), 'row')} of the {origin} data for {purpose}"

        samples = f"{held(self.validation, 'validation')}, and {held(self.test, 'testing')}"
        return "\n".join([f"The server holds {samples}.", *self.notes])


def split_off(
    settings: Settings, corpus: "Corpus", *, silos: int, rng: np.random.Generator
) -> Split:
    train, notes = corpus.train, list[str]()
    learnt = trained_rows.trained_before(settings.start_from)
    if learnt is None and not (corpus.test and settings.validation.path):
        notes.append(trained_rows.UNKNOWN)
    spare, distinct = _spare_rows(corpus, rng, learnt=() if learnt is None else learnt)
    test_size = min(settings.validation.test_size, max(1, int(TEST_SHARE * distinct)))
    examples = examples_a_round(settings, silos=silos, rows=len(train))
    size = validation_size(settings, corpus.task, examples=examples)
    cut_size = min(size, max(1, int(VALIDATION_SHARE * distinct)))

    test = _unseen(corpus.test, "test", train, rng, notes, instead=test_size)
    own = _unseen(
        _own_validation(settings, corpus), "validation", train, rng, notes, instead=cut_size
    )
    if test is None:
        # Where little is spare, a third of it is left for validation.
        count = min(test_size, len(spare) - (0 if own else -(-len(spare) // 3)))
        test, spare = Sample(TRAIN, train, spare[:count]), spare[count:]
    if own is None:
        strata = strata_of(train)
        untested = np.bincount(strata, weights=~np.isin(train.fingerprints.loose, test.keys))
        chosen = _covering(spare, strata, cut_size, RARE_CLASS_SHARE * untested)
        validation = Sample(TRAIN, train, chosen)
    else:
        validation = _beside(own, test, size)
    apart = test.indices[~np.isin(test.keys, validation.keys)]
    test = Sample(test.source, test.population, np.sort(apart[: settings.validation.test_size]))

    for name, sample in (("test", test), ("validation", validation)):
        if not len(sample.indices):
            raise FmflError(
                f"{counted(distinct, 'different row')} are too few to spare the server any {name} "
                "data. Bring more, or set data.test and validation.path"
            )
    held = np.isin(train.fingerprints.loose, np.concatenate([test.keys, validation.keys]))
    for part in (test, validation):
        if part.source == TRAIN:
            held[part.indices] = False
    return _split(corpus, validation, test, np.flatnonzero(held), notes)


def restore_split(stored: str, settings: Settings, corpus: "Corpus") -> Split:
    """Return the split that `Split.to_json` wrote. Version 1 set no copies aside."""
    sources = {TRAIN: corpus.train, "test": corpus.test}
    sources["validation"] = _own_validation(settings, corpus)

    def sample(source: str, rows: list[int]) -> Sample:
        population, indices = sources[source], np.array(rows, np.intp)
        if population is None or not np.all((indices >= 0) & (indices < len(population))):
            raise FmflError(f"split.json names rows that the {source} data no longer has")
        return Sample(source, population, indices)

    try:
        record = json.loads(stored)
        if record["version"] > VERSION:
            raise FmflError("split.json was written by a newer fmfl. Upgrade to resume this run")
        validation, test = (
            sample(record[k]["from"], record[k]["rows"]) for k in ("validation", "test")
        )
        copies = sample(TRAIN, record.get("copies", [])).indices
    except FmflError:
        raise
    except (ValueError, KeyError, TypeError):
        raise FmflError("split.json is damaged, so the run's split cannot be restored") from None
    return _split(corpus, validation, test, copies, [])


def divide(
    corpus: "Corpus", *, size: int, test_size: int, rng: np.random.Generator
) -> tuple["Rows", "Rows | None", list[str]]:
    """Cut an operator's own data into validation rows and, if enough are left, test rows."""
    rows = corpus.train
    whole = Sample("validation", rows, stratified_order(strata_of(rows), rng))
    validation = _beside(whole, whole if len(rows) >= 2 * size else None, size)
    rest = whole.indices[~np.isin(whole.keys, validation.keys)][:test_size]
    test = rows.select(np.sort(rest)) if len(rest) >= size else None
    return validation.rows, test, _thin_classes(corpus, validation)


def strata_of(rows: "Rows") -> NDArray[np.integer]:
    return np.zeros(len(rows), dtype=int) if rows.labels is None else rows.labels


def _own_validation(settings: Settings, corpus: "Corpus") -> "Rows | None":
    if settings.validation.path is None:
        return None
    from fmfl_flower.training.corpus import load_corpus

    return load_corpus(settings.validation_data, task=corpus.task).train


def _spare_rows(
    corpus: "Corpus", rng: np.random.Generator, *, learnt: ArrayLike
) -> tuple[Indices, int]:
    """Return the rows that the server may take, in order, and how many different rows there are.

    Every stretch of them has each silo's classes in proportion, and no row comes twice. A silo
    keeps at least half of its rows of each class, and all its rows if it has only a few. Rows
    whose fingerprints are in `learnt` are never taken.
    """
    train = corpus.train
    owners = np.zeros(len(train), int)
    for number, rows in enumerate((corpus.silos or {}).values()):
        owners[rows] = number
    cells = strata_of(train) * (owners.max() + 1) + owners
    _, firsts, groups = np.unique(train.fingerprints.loose, return_index=True, return_inverse=True)
    originals = np.sort(firsts[~np.isin(train.fingerprints.loose[firsts], learnt)])
    order = originals[stratified_order(cells[originals], rng)]

    turn = np.full(len(train), len(train))
    turn[order] = np.arange(len(order))
    by_cell = np.lexsort((turn[firsts[groups]], cells))
    _, starts, counts = np.unique(cells[by_cell], return_index=True, return_counts=True)
    later_half = np.arange(len(train)) >= np.repeat(starts + counts // 2, counts)
    in_tiny_silo = np.bincount(owners)[owners] <= FEWEST_ROWS
    kept = np.concatenate([groups[by_cell[later_half]], groups[in_tiny_silo]])
    return order[~np.isin(groups[order], kept)], len(firsts)


def _unseen(
    own: "Rows | None",
    name: str,
    train: "Rows",
    rng: np.random.Generator,
    notes: list[str],
    *,
    instead: int,
) -> Sample | None:
    """Return the rows of the server's own data that no silo trains on, in stratified order.

    If they are a minority, and fewer than the training data could give `instead`, return None.
    """
    if own is None:
        return None
    fresh = np.flatnonzero(~np.isin(own.fingerprints.loose, train.fingerprints.loose))
    found = (
        f"The training data also holds {len(own) - len(fresh):,} of the {len(own):,} {name} rows"
    )
    if len(fresh) < min(len(own) / 2, instead):
        notes.append(f"{found}, so the {name} rows are cut from the training data instead.")
        return None
    if len(fresh) < len(own):
        notes.append(f"{found}. They are left out of the {name} sample.")
    return Sample(name, own, fresh[stratified_order(strata_of(own)[fresh], rng)])


def _beside(own: Sample, test: Sample | None, size: int) -> Sample:
    """Draw validation rows from `own`. Of the rows that it shares with `test`, half are left."""
    strata = strata_of(own.population)
    shared = np.isin(own.keys, test.keys) if test else np.zeros(len(own.indices), bool)
    counts = np.bincount(strata[own.indices])
    most = counts - np.bincount(strata[own.indices[shared]], minlength=len(counts)) // 2
    chosen = _covering(own.indices, strata, min(size, int(most.sum())), most)
    return Sample(own.source, own.population, chosen)


def _covering(order: Indices, strata: NDArray[np.integer], size: int, most: NDArray) -> Indices:
    """Return the first `size` rows of `order`, after rare classes have had up to `most` each."""
    labels = strata[order]
    counts = np.bincount(labels)
    earlier = np.empty(len(order), int)
    earlier[np.argsort(labels, kind="stable")] = np.arange(len(order)) - np.repeat(
        np.cumsum(counts) - counts, counts
    )
    floor = min(ROWS_A_CLASS, max(1, size // max(1, int(np.count_nonzero(counts)))))
    first = earlier < np.minimum(floor, np.maximum(1, most.astype(int)))[labels]
    return np.sort(order[np.argsort(~first, kind="stable")[:size]])


def _split(
    corpus: "Corpus", validation: Sample, test: Sample, copies: Indices, notes: list[str]
) -> Split:
    taken = [part.indices for part in (test, validation) if part.source == TRAIN]
    left = np.setdiff1d(np.arange(len(corpus.train)), np.concatenate([copies, *taken]))
    if len(copies):
        notes.append(f"Copies of those rows that are kept out of training: {len(copies):,}.")
    return Split(validation, test, left, copies, (*notes, *_thin_classes(corpus, validation)))


def _thin_classes(corpus: "Corpus", validation: Sample) -> list[str]:
    classes = corpus.task.classes
    counts = np.bincount(strata_of(validation.rows), minlength=len(classes))[: len(classes)]
    thin = [
        f"{classes[number]!r} ({counts[number]})"
        for number in np.argsort(counts, kind="stable")
        if counts[number] < FEWEST_TO_JUDGE_BY
    ]
    if not thin:
        return []
    return [
        f"For {len(thin):,} of the {len(classes):,} classes, the validation sample has under "
        f"{FEWEST_TO_JUDGE_BY} rows, which is too few to judge by: {listed(thin)}. The operator "
        "can raise validation.size, or bring more such rows in validation.path."
    ]
