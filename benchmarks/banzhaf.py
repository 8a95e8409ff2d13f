"""How well each estimate ranks real updates, against the Banzhaf values themselves.

    python -m benchmarks.banzhaf [FEATURES.npz]...

With no argument it uses the digits. Maximum sample reuse (MSR) is Wang and Jia's estimate, as in
pyDVL: a player's mean score in random coalitions that hold it, less that in those that do not.
"""

import sys
from collections import defaultdict
from itertools import product

import numpy as np
from scipy.stats import spearmanr

from benchmarks.screening.bed import Bed, Scenario
from fmfl_flower.mechanism import banzhaf
from fmfl_flower.mechanism.auction.valuation import linear_values, update_game
from fmfl_flower.mechanism.protocol import Mechanism

SILOS = 10
ROUNDS = (1, 5, 20, 40)
SEEDS = (11, 12, 13)
REPEATS = 10
PASSES = SILOS + 1  # what the linear estimate takes without a gradient


def maximum_sample_reuse(game, players, *, evaluations, rng):
    inside = rng.random((evaluations, players)) < 0.5
    scores = np.array([game(coalition) for coalition in inside])
    with_it, without = (
        scores @ side / np.maximum(side.sum(axis=0), 1) for side in (inside, ~inside)
    )
    return with_it - without


def remembering(game):
    scores = {}

    def scored(coalition):
        if (key := coalition.tobytes()) not in scores:
            scores[key] = game(coalition)
        return scores[key]

    return scored


class Comparison(Mechanism):
    gated = False

    def __init__(self, agreements):
        super().__init__()
        self.agreements = agreements

    def review(self, evidence, rng):
        if evidence.round in ROUNDS:
            updates = [update.vector for update in evidence.live.values()]
            game = remembering(update_game(evidence.current, updates))
            truth = banzhaf.exact(game, SILOS)
            estimates = [(("linear", PASSES), linear_values(evidence.current, updates))]
            for _ in range(REPEATS):
                found = banzhaf.sampled(game, SILOS, evaluations=4 * SILOS, rng=rng)
                estimates.append((("sampled", 4 * SILOS), found.values))
                for budget in (PASSES, 10 * PASSES, 40 * SILOS, 100 * PASSES):
                    values = maximum_sample_reuse(game, SILOS, evaluations=budget, rng=rng)
                    estimates.append((("MSR", budget), values))
            for method, values in estimates:
                self.agreements[method].append(spearmanr(truth, values).statistic)
        return {}


def main(sources):
    agreements = defaultdict(list)
    for data, optimiser, seed in product(sources, ("sgd", "adam"), SEEDS):
        scenario = Scenario(data, SILOS, rounds=max(ROUNDS), optimiser=optimiser, seed=seed)
        Bed(scenario).run(Comparison(agreements))
    print(f"{len(agreements['linear', PASSES])} rounds of {SILOS} honest silos\n")
    print("| Estimate | Evaluations | Mean Spearman | Worst |\n| --- | --- | --- | --- |")
    for (method, budget), found in agreements.items():
        print(f"| {method} | {budget} | {np.mean(found):.3f} | {min(found):.2f} |")


if __name__ == "__main__":
    main(sys.argv[1:] or ["digits"])
