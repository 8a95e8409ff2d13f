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
from benchmarks.screening.projects import HABITS, Project
from benchmarks.screening.suites import SUITES, scenarios
from benchmarks.screening.tally import print_screening, print_table
from fmfl_flower.mechanism.participation import Participation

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


def run_project(job):
    return Project(*job).run().tally()


def projects(arguments, pool):
    """Honest projects unlike the bed. Those that sample a twentieth are large, and so fewer."""
    totals = defaultdict(Counter)
    jobs = [
        (habit, seed)
        for seed in range(*arguments.projects)
        for habit in HABITS
        if habit != "a twentieth sampled" or seed % 4 == 0
    ]
    for job, counts in zip(jobs, pool.map(run_project, jobs), strict=True):
        totals[job[0]] += counts
        if counts["ever suspended"]:
            print(f"Project{job} suspended {counts['ever suspended']}", flush=True)
    print_screening(totals | {"all": sum(totals.values(), Counter())})


def bills(arguments, pool):
    """One silo of ten cheats. Its net bill is set against its own when it is honest."""
    results = merged(economics.bills, arguments, pool)
    rows = []
    for name in dict.fromkeys(name for name, _ in results):
        cells = []
        for validation in (True, False):
            out, extra = results[name, validation].T
            stayed = extra[out == 0]
            cells += [f"{int(out.sum())} of {out.size}"]
            cells += [f"{stayed.mean():+.0%} (least {stayed.min():+.0%})" if stayed.size else ""]
        rows.append((f"`{name}`", *cells))
    header = ["Out", "Extra bill if not", "Out, no validation", "Extra bill if not"]
    print_table(["Behaviour", *header], rows)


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
    others = {part.__name__: part for part in (projects, bills, accuracy, banzhaf, utility)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*SUITES, *others])
    parser.add_argument("--data", nargs="+", default=["digits"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[21, 22, 23, 24, 25])
    parser.add_argument(
        "--projects", nargs=2, type=int, default=[1000, 1072], help="seeds, from and to"
    )
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.workers) as pool:
        for part in arguments.parts:
            print(f"\n## {part}", flush=True)
            if part in SUITES:
                screening(part, arguments, pool)
            else:
                others[part](arguments, pool)
