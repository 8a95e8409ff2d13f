"""The scenarios on which the default mechanism is measured."""

from dataclasses import replace
from itertools import cycle, islice, product

from benchmarks.screening.bed import Scenario

MIXED = [
    "hoarder",
    "label_flip",
    "noise",
    "periodic",
    "sign_flip",
    "lazy",
    "echo",
    "boost",
    "turns_lazy",
    "replay",
    "no_update",
    "false_accuracy",
    "false_size",
    "audit_replay",
]


def paper_mix(base):
    """30% hoarders and 20% periodic free-riders."""
    for optimiser, validation in product(("sgd", "adam"), (True, False)):
        scenario = replace(base, rounds=80, optimiser=optimiser, validation=validation)
        yield "50 silos", replace(scenario, silos=50, mix={"hoarder": 15, "periodic": 10})
        yield "5 silos", replace(scenario, silos=5, mix={"hoarder": 2, "periodic": 1})


def all_honest(base):
    variants = {
        "3 silos": {"silos": 3},
        "3 silos, Dirichlet 0.1": {"silos": 3, "dirichlet": 0.1},
        "100 silos": {"silos": 100, "rounds": 30},
        "Dirichlet 0.1": {"dirichlet": 0.1},
        "Dirichlet 100": {"dirichlet": 100},
        "epochs, sizes 50× apart": {"epochs": True},
        "epochs, 4 silos": {"epochs": True, "silos": 4},
        "five times the rate": {"rate_scale": 5},
        "decaying rate": {"decay": 0.95},
        "rate decayed by each client": {"decay": 0.97, "own_schedule": True},
        "half sampled": {"sampled": 0.5, "silos": 20},
        "no validation": {"validation": False},
        "sole holder of a class": {"sole_holder": True, "dirichlet": 1},
        "300 rounds": {"rounds": 300},
    }
    for optimiser, (name, changes) in product(("sgd", "adamw"), variants.items()):
        yield name, replace(base, **{"rounds": 60, "optimiser": optimiser} | changes)


def mixed(base):
    """Half the silos cheat, each in another way."""
    for optimiser, silos in product(("sgd", "adam"), (10, 28)):
        kinds = islice(cycle(MIXED), 5 * base.seed, 5 * base.seed + silos // 2)
        mix = dict.fromkeys(kinds, 1)
        yield f"{silos} silos", replace(base, silos=silos, mix=mix, rounds=60, optimiser=optimiser)


def innocents(base):
    for optimiser in ("sgd", "adam"):
        mix = {"outage": 2, "late": 2, "reformer": 2}
        yield "outage, late, reformer", replace(base, mix=mix, rounds=60, optimiser=optimiser)


def rescalers(base):
    for optimiser in ("sgd", "adam"):
        yield (
            optimiser,
            replace(base, silos=16, mix={"rescaler": 5}, rounds=60, optimiser=optimiser),
        )


def half_boosting(base):
    for optimiser, validation in product(("sgd", "adam"), (True, False)):
        scenario = replace(base, rounds=20, optimiser=optimiser, validation=validation)
        yield "5 of 10", replace(scenario, mix={"boost": 5})


SUITES = {
    suite.__name__: suite
    for suite in (paper_mix, all_honest, mixed, innocents, rescalers, half_boosting)
}


def scenarios(suite, data_sets, seeds):
    for data, seed in product(data_sets, seeds):
        yield from SUITES[suite](Scenario(data=data, seed=seed))
