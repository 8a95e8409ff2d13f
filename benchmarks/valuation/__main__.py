"""Do bills follow what each member's data is worth?

    python -m benchmarks.valuation ranking fairness cheats --data features/*.npz

The features come from `benchmarks.screening.features`. Seeds below 40 were used in tuning.
"""

import argparse
import logging
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.valuation.measures import MEASURES
from benchmarks.valuation.recipes import RECIPES

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=MEASURES)
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--seeds", nargs="+", type=int, default=[41, 42, 43])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--cache", type=Path, default=Path("runs/shapley"), help="for the truth")
    arguments = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    for measure in arguments.measures:
        figures = defaultdict(lambda: defaultdict(list))
        for data, recipe, seed in product(arguments.data, arguments.recipes, arguments.seeds):
            for name, figure in MEASURES[measure](data, recipe, seed, arguments.cache).items():
                figures[name][recipe].append(figure)
                figures[name]["all"].append(figure)
        columns = [*arguments.recipes, "all"]
        print(f"\n{measure + ': mean (least, most)':56}", *(f"{name:>22}" for name in columns))
        for name, by_recipe in figures.items():
            cells = (by_recipe[column] for column in columns)
            print(
                f"{name:56}", *(f"{np.mean(v):7.3f} ({min(v):5.2f}, {max(v):5.2f})" for v in cells)
            )
