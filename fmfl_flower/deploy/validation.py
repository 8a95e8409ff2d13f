"""The operator's own rows: those by which a run measures updates, and those it reports on."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fmfl_flower.ledger.store import holds_run
from fmfl_flower.simulation.partition import stratified_order
from fmfl_flower.simulation.split import divide, strata_of

if TYPE_CHECKING:
    from fmfl_flower.training.corpus import Corpus, Rows

DRAW_FILE = "validation.json"


class Draw(NamedTuple):
    validation: "Rows"
    test: "Rows | None"  # updates are not judged on these, so they give an unbiased figure
    notes: list[str]
    files: dict[str, str]  # for the run's folder


def draw_rows(corpus: "Corpus", run: Path, *, size: int, test_size: int, seed: int) -> Draw:
    """Draw the rows. A run that began without `DRAW_FILE` keeps the plain draw that it had."""
    rng = np.random.default_rng(seed)
    if holds_run(run) and not (run / DRAW_FILE).exists():
        order = stratified_order(strata_of(corpus.train), rng)
        rest = order[size : size + test_size]
        test = corpus.train.select(np.sort(rest)) if len(rest) >= size else None
        return Draw(corpus.train.select(np.sort(order[:size])), test, [], {})
    if (run / DRAW_FILE).exists():
        # More silos would call for more rows, but credit adds up only on the same ones.
        size = json.loads((run / DRAW_FILE).read_bytes()).get("size", size)
    validation, test, notes = divide(corpus, size=size, test_size=test_size, rng=rng)
    counts = {"version": 1, "size": size, "validation": len(validation), "test": len(test or ())}
    return Draw(validation, test, notes, {DRAW_FILE: json.dumps(counts) + "\n"})
