"""Does contribution follow exact Banzhaf values, and does honest work pay?"""

from collections import defaultdict
from dataclasses import replace
from itertools import product

import numpy as np
from scipy.stats import spearmanr

from benchmarks.screening.bed import Bed, Scenario
from fmfl_flower.ledger.records import Event, Status
from fmfl_flower.mechanism.participation import Participation
from fmfl_flower.mechanism.verified import Verified
from fmfl_flower.mechanism.verified.benefit import marginal_benefits
from fmfl_flower.simulation.behaviours import BEHAVIOURS

CHEATS = [name for name, behaviour in BEHAVIOURS.items() if behaviour.cheats]


def exact_banzhaf(referee, vectors):
    """Return the Banzhaf values of the game in which a coalition averages its updates."""
    count = len(vectors)
    members = (np.arange(2**count)[:, None] >> np.arange(count)) & 1
    steps = members @ np.array(vectors) / np.maximum(members.sum(axis=1, keepdims=True), 1)
    worth = -np.array([referee.loss(step) for step in steps])
    return (2 * members - 1).T @ worth / 2 ** (count - 1)


class Compared(Verified):
    """Sets the estimate beside the exact values in every tenth round."""

    def __init__(self):
        super().__init__(confidence=False, p_max=20)
        self.agreement = {}

    def review(self, evidence, rng):
        assessments = super().review(evidence, rng)
        if evidence.round % 10 == 0:
            vectors = [update.vector for update in evidence.live.values()]
            exact = exact_banzhaf(evidence.current, vectors)
            estimate = marginal_benefits(evidence.current, vectors)
            contributions = [assessments[name].contribution for name in evidence.live]
            self.agreement[evidence.round] = [
                spearmanr(values, exact).statistic for values in (estimate, contributions)
            ]
        return assessments


def banzhaf_agreement(base, rounds=60):
    """Return, by round, the rank agreement of the round's benefit and of the contribution."""
    by_round = defaultdict(list)
    for optimiser in ("sgd", "adam"):
        mechanism = Compared()
        Bed(replace(base, silos=10, rounds=rounds, optimiser=optimiser)).run(mechanism)
        for number, pair in mechanism.agreement.items():
            by_round[number].append(pair)
    return by_round


def outcome(bed, silo):
    """Return what a silo ends with: the share of its loss removed, work, trips and payments."""
    lines, rows = bed.lines(silo), bed.shards[silo]
    served = [number for number, line in enumerate(lines) if line.event is Event.SERVED]
    # It holds the best model that it was sent: the final one, or those of the rounds it bought.
    held = [bed.models[number] for number in [0, *served]]
    if bed.names[silo] in bed.delivered_to:
        held.append(bed.weights)
    losses = [bed.loss(weights, bed.test_rows) for weights in held]
    return np.array(
        [
            1 - min(losses) / losses[0],
            bed.steps_taken[silo] * len(rows),
            sum(line.reply in ("measured", "aggregated") for line in lines),
            sum(p.amount for line in lines for p in line.postings if not p.held) / 100,
        ]
    )


def deviations(base, rounds=40):
    """Return, by behaviour, what silo 0 ends with when it alone cheats, less when it is honest."""
    differences = defaultdict(list)
    for optimiser in ("sgd", "adam"):
        scenario = replace(base, silos=10, rounds=rounds, optimiser=optimiser)
        honest = outcome(Bed(scenario).run(Verified(p_max=20)), 0)
        for name in CHEATS:
            cheating = outcome(Bed(replace(scenario, mix={name: 1})).run(Verified(p_max=20)), 0)
            differences[name].append(cheating - honest)
    return differences


def bills(base, rounds=30):
    """Return, by behaviour and validation, whether silo 0 ends up out, and what more it pays.

    That is beside its own bill when honest, and as a share of the list price.
    """
    found, list_price = defaultdict(list), 100 * Verified().terms.list_price
    for validation in (True, False):
        optimiser = ("sgd", "adam")[base.seed % 2]
        scenario = replace(base, rounds=rounds, optimiser=optimiser, validation=validation)
        honest = Bed(scenario).run().net_bill(0)
        for name in CHEATS:
            bed = Bed(replace(scenario, mix={name: 1})).run()
            out = bed.lines(0)[-1].status is Status.SUSPENDED
            found[name, validation].append((out, (bed.net_bill(0) - honest) / list_price))
    return found


def gain(difference, silo: Participation):
    """Return what cheating adds to the utility (12) of a silo of this type."""
    return difference @ [silo.value, -silo.compute_cost, -silo.link_cost, -1]


def break_even(differences, silo: Participation):
    """Return the multiple of the silo's costs at which cheating first pays, on average."""
    mean = np.mean(differences, axis=0)
    lost = -gain(mean, silo.model_copy(update={"compute_cost": 0, "link_cost": 0}))
    saved = gain(mean, silo) + lost
    return lost / saved if saved > 0 else np.inf


def bases(data_sets, seeds):
    return [Scenario(data=data, seed=seed) for data, seed in product(data_sets, seeds)]
