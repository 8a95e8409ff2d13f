"""What is measured. Each function takes one data set, recipe and seed, and returns named figures.

Bills and gains are in list prices.
"""

from dataclasses import replace
from itertools import product

import numpy as np
from scipy.stats import spearmanr

from benchmarks.valuation.consortium import MEMBERS, copying, draw, unequal
from benchmarks.valuation.federate import Cheat, Federated
from benchmarks.valuation.truth import shapley_values
from fmfl_flower import participation_mod
from fmfl_flower.simulation.behaviours import Behaviour, mod_for

FALSE_SIZE = 1500


def like(data, seed, rows=500):
    return draw(data, [rows] * MEMBERS, np.random.default_rng(seed))


def one_giant(data, seed):
    return draw(data, [100] * 5 + [2500], np.random.default_rng(seed))


def ranking(data, recipe, seed, cache):
    """Spearman's correlation of the net bills, lowest first, with exact Shapley values."""
    consortium = unequal(data, seed)
    truth = shapley_values(consortium, cache)
    liars = np.random.default_rng(seed).choice(MEMBERS // 2, 2, replace=False).tolist()
    padded = consortium
    for liar in liars:
        rows = consortium.members[liar]
        padded = padded.with_member(liar, rows[np.arange(FALSE_SIZE) % len(rows)])
    runs = {
        "true sizes": Federated(consortium, recipe, seed=seed),
        "two pad their rows": Federated(padded, recipe, seed=seed),
        "two inflate their size": Federated(
            consortium, recipe, seed=seed, claims=dict.fromkeys(liars, FALSE_SIZE)
        ),
        "a validation loss alone": Federated(consortium, recipe, seed=seed, basis="loss"),
        "no validation": Federated(consortium, recipe, seed=seed, basis="size"),
    }
    bills = {name: run.run().bills for name, run in runs.items()}
    # A model that made no progress is free for all, which leaves nothing to rank.
    figures = {name: spearmanr(-b, truth).statistic for name, b in bills.items() if b.any()}
    for name, cohort in (("counting rows", consortium), ("counting padded rows", padded)):
        figures[name] = spearmanr([len(rows) for rows in cohort.members], truth).statistic
    honest, roles = runs["true sizes"].bills, consortium.roles
    return figures | {
        "copier's bill over its source's": honest[roles.index("copier")]
        - honest[roles.index("copied")],
        "gain by padding": np.mean((honest - runs["two pad their rows"].bills)[liars]),
        "gain by inflating": np.mean((honest - runs["two inflate their size"].bills)[liars]),
    }


def fairness(data, recipe, seed, cache):
    """How far bills move for reasons that should not move them."""

    def run(consortium, **options):
        return Federated(consortium, recipe, seed=seed, **options).run()

    def behaving(**conduct):
        answer = participation_mod()
        mod = mod_for(Behaviour("", **conduct), rounds=20, seed=seed)
        return {0: lambda *call: mod(*call[:2], lambda *inner: answer(*inner, call[2]))}

    alike, mixed = like(data, seed), unequal(data, seed)
    stays, short = run(alike, mods=behaving()), run(mixed)
    conducts = {
        "an outage in rounds 3 to 5": {"away": lambda silo: 3 <= silo.round <= 5},
        "leaving after round 10": {"declines": lambda silo: silo.round >= 10},
        "joining for the last round": {"declines": lambda silo: silo.round < 19},
    }
    # Two runs that share neither a validation row nor a batch.
    first, second = (
        Federated(replace(mixed, validation=mixed.validation[n::2]), recipe, seed=seed + n).run()
        for n in (0, 1)
    )
    errors = [
        abs(a.share - b.share) <= 2 * np.hypot(a.share_error, b.share_error)
        for a, b in zip(first.silos, second.silos, strict=True)
        if a.share and b.share
    ]
    return {
        "spread of like members, 500 rows each": np.ptp(stays.bills),
        "spread of like members, 150 rows each": np.ptp(run(like(data, seed, 150)).bills),
        "20 against 60 rounds, largest change": abs(
            short.bills - run(mixed, rounds=60).bills
        ).max(),
        **{
            f"cost of {name}": run(alike, mods=behaving(**conduct)).bills[0] - stays.bills[0]
            for name, conduct in conducts.items()
        },
        "shares within two standard errors of another run's": np.mean(errors),
    }


def cheats(data, recipe, seed, cache):
    """What one member gains by each cheat. A negative gain is a loss."""

    def bills(consortium, **options):
        return Federated(consortium, recipe, seed=seed, **options).run().bills

    alike = like(data, seed)
    honest, figures = bills(alike), {}
    grid = [
        *(Cheat(steps=share, disguised=d) for d, share in product((False, True), (0.5, 0.2))),
        *(Cheat(data=share) for share in (0.5, 0.2, 0.1)),
        *(Cheat(steps=0.2, disguised=True, echo=echo) for echo in (0.3, 0.7, 1.5)),
        *(Cheat(steps=0.2, disguised=True, mimic=mimic) for mimic in (0.3, 1.0)),
        Cheat(steps=0.2, data=0.1, disguised=True, echo=0.7),
    ]
    for cheat in grid:
        figures[str(cheat)] = honest[0] - bills(alike, cheats={0: cheat})[0]
    figures["claiming five times its size"] = honest[0] - bills(alike, claims={0: 2500})[0]
    both = {"claims": {0: 2500}, "cheats": {0: Cheat(steps=0.2, disguised=True, mimic=1.0)}}
    figures["that claim, with steps=0.2, disguised=True, mimic=1.0"] = (
        honest[0] - bills(alike, **both)[0]
    )
    # It has a fifth as many rows of its own, and takes 150 from another member twice over.
    own, source = alike.members[:2]
    copied = bills(alike.with_member(0, copying(own, source[np.arange(400) % 150], 0.8)))
    figures["copying, against the member copied"] = copied[1] - copied[0]
    cohorts = {
        "an average": alike,
        "the largest": unequal(data, seed),
        "a giant": one_giant(data, seed),
    }
    for name, consortium in cohorts.items():
        *others, last = consortium.members
        split = replace(consortium, members=(*others, last[::2], last[1::2]))
        whole = bills(consortium)[-1]
        figures[f"splitting {name} member"] = whole - bills(split)[-2:].sum()
        cloned = replace(consortium, members=(*others, last, last))
        figures[f"entering {name} member twice"] = whole - bills(cloned)[-2:].sum()
    return figures | {"(the giant's bill)": whole}


MEASURES = {measure.__name__: measure for measure in (ranking, fairness, cheats)}
