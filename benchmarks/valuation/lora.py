"""The bills of real LoRA runs on text, against exact Shapley values.

    python -m benchmarks.valuation.lora BANKING77_FOLDER

Five members fine-tune MiniLM by `fmfl run`'s own recipe. The truth is the test accuracy of the
same federation trained afresh, without a mechanism, for each of the 31 coalitions.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

from benchmarks.valuation.truth import shapley
from fmfl_flower.settings import load_settings
from fmfl_flower.simulation.local import run_local

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLASSES, ROUNDS, VALIDATION_ROWS, TEST_ROWS = 30, 8, 240, 600
# name: (distinct rows, the share of wrong labels, how often each row is repeated)
MEMBERS = {
    "large": (1200, 0.0, 1),
    "medium": (400, 0.0, 1),
    "mislabelled": (600, 0.5, 1),
    "padded": (50, 0.0, 10),
    "small": (130, 0.0, 1),
}


def write_data(source: Path, folder: Path, seed: int) -> None:
    rng = np.random.default_rng(seed)
    train, test = (pd.read_parquet(source / f"{part}.parquet") for part in ("train", "test"))
    label = next(column for column in train if "label" in column)
    classes = rng.choice(train[label].unique(), CLASSES, replace=False)
    train, test = (
        rows[rows[label].isin(classes)][["text", label]].sample(frac=1, random_state=rng)
        for rows in (train, test)
    )
    test[:TEST_ROWS].to_csv(folder / "test.csv", index=False)
    test[TEST_ROWS:][:VALIDATION_ROWS].to_csv(folder / "validation.csv", index=False)
    for name, (count, wrong, repeats) in MEMBERS.items():
        rows, train = train[:count].copy(), train[count:]
        rows[label] = np.where(rng.random(count) < wrong, rng.choice(classes, count), rows[label])
        pd.concat([rows] * repeats).to_csv(folder / f"{name}.csv", index=False)


def run(folder: Path, names, *overrides):
    settings = [
        *(f"data.silos.{name}={folder / name}.csv" for name in names),
        f"data.test={folder / 'test.csv'}",
        f"validation.path={folder / 'validation.csv'}",
        f"model.name={MODEL}",
        f"rounds={ROUNDS}",
        f"validation.test_every={ROUNDS}",
        "compare.alone=false",
        *overrides,
    ]
    with tempfile.TemporaryDirectory() as out:
        return run_local(load_settings(None, settings), out, artefacts=False)


def accuracies(folder: Path):
    """Return each coalition's test accuracy, by its bit mask."""
    yield 1 / CLASSES
    for mask in range(1, 2 ** len(MEMBERS)):
        file = folder / f"coalition-{mask}.txt"
        if not file.exists():
            names = [name for index, name in enumerate(MEMBERS) if mask >> index & 1]
            file.write_text(str(run(folder, names, "mechanism.name=fedavg").accuracy))
        yield float(file.read_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds train.parquet and test.parquet")
    parser.add_argument("--seeds", nargs="+", type=int, default=[21], help="of the billed runs")
    parser.add_argument("--cache", type=Path, default=Path("runs/shapley/lora"))
    arguments = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    arguments.cache.mkdir(parents=True, exist_ok=True)
    write_data(arguments.data, arguments.cache, seed=21)
    truth = shapley(np.array(list(accuracies(arguments.cache))))
    for seed in arguments.seeds:
        silos = run(arguments.cache, MEMBERS, "mechanism.list_price=1000", f"seed={seed}").silos
        for silo, value in zip(silos, truth, strict=True):
            share = f"{silo.share:6.1%} ± {silo.share_error or 0:.1%}"
            print(f"{silo.name:12} Shapley {value:6.1%}  share {share}  net bill {silo.paid:8.2f}")
        agreement = spearmanr([-silo.paid for silo in silos], truth).statistic
        print(f"Seed {seed}: Spearman {agreement:.2f}\n")
