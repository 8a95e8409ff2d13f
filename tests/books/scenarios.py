"""Honest runs with all that can befall one: cheaters, outages, refusals and late joiners."""

import logging
from contextlib import suppress

import numpy as np

from fmfl_flower import participation_mod
from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.acts import reinstate
from fmfl_flower.ledger.records import Enrolment
from fmfl_flower.mechanism.registry import BUILT_IN
from tests.strategy.harness import Run, inner, silent_in

SILOS, ROUNDS = 6, 9
BY_VALUE = "by value"


def mechanism_for(name):
    """Return a built-in mechanism: "verified" at a price per round, or else as `BY_VALUE`."""
    if name == BY_VALUE:
        return BUILT_IN["verified"]()
    return BUILT_IN[name](**{"p_max": 20} if name == "verified" else {})


def eventful_run(out, name, seed, *, boxes=None, observe=False):
    """Run the mechanism `name` into `out`. With `boxes`, each silo keeps its receipts there."""
    rng = np.random.default_rng(seed)
    mods = {
        silo: [
            silent_in(set(rng.integers(1, ROUNDS + 1, size=rng.integers(3)).tolist())),
            str(rng.choice(["honest", "honest", "honest", "lazy", "hoarder"])),
            participation_mod(
                budget=float(rng.choice([15, 1e6, 1e6])), folder=boxes and boxes / f"silo-{silo}"
            ),
        ]
        for silo in range(SILOS)
    }
    enrolments = {
        f"silo-{silo}": Enrolment(
            agreed_cost=rng.uniform(0.5, 2) if seed % 2 else 1,
            declared={"efficiency": rng.uniform(0.2, 0.9), "link_cost": rng.uniform(1, 9)},
            suspended_because="it cheated before" if rng.random() < 0.1 else None,
        )
        for silo in range(SILOS)
    }
    run = Run("message", SILOS, mods)
    nodes = dict(run.grid.contexts)

    def between_rounds(entry=None):
        run.grid.contexts.clear()
        run.grid.contexts |= {n: node for n, node in nodes.items() if n < 5 or rng.random() < 0.7}
        if entry and entry.round == 5:
            with suppress(FmflError):  # it may not be suspended
                reinstate(out, f"silo-{rng.integers(SILOS)}", reason="it has been put right")

    between_rounds()
    logging.disable(logging.CRITICAL)
    try:
        run.wrapped(
            ROUNDS,
            inner("message", fraction_train=0.8, fraction_evaluate=0),
            mechanism=mechanism_for(name),
            out=out,
            observe=observe,
            enrolments=enrolments,
            on_round=between_rounds,
        )
    finally:
        logging.disable(logging.NOTSET)
    return out
