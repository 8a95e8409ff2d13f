"""Measure the default mechanism on the test bed, and print Markdown tables.

python -m benchmarks.screening --data digits mnist.npz --seeds 21 22 [PART...]
"""

import argparse
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from flwr.serverapp.strategy import FedAvg, FedMedian, FedTrimmedAvg, MultiKrum

from benchmarks.screening import economics
from benchmarks.screening.bed import Bed
from benchmarks.screening.suites import SUITES, scenarios
from benchmarks.screening.tally import print_screening, print_table
from fmfl_flower.mechanism.participation import Participation
from fmfl_flower.mechanism.verified.checks import CHECKS
from fmfl_flower.mechanism.verified.signals import SIGNALS

# The dearest costs of the paper, and the simulation's default value of the model.
DEAREST = Participation(value=20_000, compute_cost=0.002, link_cost=10)


def screen(scenario):
    return Bed(scenario).run().tally()


def screening(suite, arguments, pool):
    names, runs = zip(*scenarios(suite, arguments.data, arguments.seeds), strict=True)
    totals = defaultdict(Counter)
    for name, counts in zip(names, pool.map(screen, runs), strict=True):
        totals[name] += counts
    print_screening(totals)
    if suite == "all_honest":
        total = sum(totals.values(), Counter())
        rows = [
            (unit.name, f"{unit.false_alarms:.1%}", f"{total[prefix + unit.name] / total[of]:.2%}")
            for units, prefix, of in (
                (CHECKS, "failed.", "answers"),
                (SIGNALS, "raised.", "updates"),
            )
            for unit in units
        ]
        print_table(["Check or signal", "Stated false alarms", "Measured"], rows)


def rival_bed(scenario):
    """Flower's strategies raise on a metric that only one silo reports, so this bed has none."""
    bed = Bed(scenario)
    bed.behaviours = ["lazy" if name == "false_accuracy" else name for name in bed.behaviours]
    return bed


def accuracies(scenario):
    cheaters, quiet = sum(scenario.mix.values()), {"fraction_evaluate": 0}
    honest = range(cheaters, scenario.silos)
    rivals = {
        "FedAvg": FedAvg(**quiet),
        "FedTrimmedAvg": FedTrimmedAvg(beta=0.25, **quiet),
        "FedMedian": FedMedian(**quiet),
        "MultiKrum": MultiKrum(
            num_malicious_nodes=cheaters, num_nodes_to_select=len(honest), **quiet
        ),
    }
    return {
        "FedAvg over the honest silos alone": Bed(scenario).run_strategy(FedAvg(**quiet), honest),
        "verified": Bed(scenario).run().accuracy,
        **{name: rival_bed(scenario).run_strategy(rival) for name, rival in rivals.items()},
    }


def accuracy(arguments, pool):
    runs = [scenario for _, scenario in scenarios("mixed", arguments.data, arguments.seeds)]
    results = list(pool.map(accuracies, runs))
    rows = [(name, f"{np.mean([result[name] for result in results]):.2%}") for name in results[0]]
    print_table(["Strategy", f"Mean accuracy of {len(runs)} runs"], rows)


def merged(function, arguments, pool):
    results = list(pool.map(function, economics.bases(arguments.data, arguments.seeds)))
    return {key: np.concatenate([result[key] for result in results]) for key in results[0]}


def banzhaf(arguments, pool):
    by_round = merged(economics.banzhaf_agreement, arguments, pool)
    by_round["all"] = np.concatenate(list(by_round.values()))
    rows = [(key, *(f"{x:.3f}" for x in pairs.mean(axis=0))) for key, pairs in by_round.items()]
    print_table(["Round", "Spearman, benefit", "Spearman, contribution"], rows)


def utility(arguments, pool):
    rows = []
    for name, differences in merged(economics.deviations, arguments, pool).items():
        gains = economics.gain(differences, DEAREST)
        rows.append(
            (
                name,
                f"{gains.mean():+,.0f}",
                f"{(gains < 0).sum()} of {len(gains)}",
                f"{economics.break_even(differences, DEAREST):.1f}×",
            )
        )
    print_table(
        ["Behaviour", "Utility against honest", "Runs where it loses", "Pays at costs"], rows
    )


if __name__ == "__main__":
    others = {part.__name__: part for part in (accuracy, banzhaf, utility)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*SUITES, *others])
    parser.add_argument("--data", nargs="+", default=["digits"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[21, 22, 23, 24, 25])
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.workers) as pool:
        for part in arguments.parts:
            print(f"\n## {part}", flush=True)
            if part in SUITES:
                screening(part, arguments, pool)
            else:
                others[part](arguments, pool)
