import logging
from itertools import count

import numpy as np
import pytest
from sklearn.datasets import load_digits

from fmfl_flower.settings import load_settings
from fmfl_flower.simulation.local import run_local
from fmfl_flower.study.linear import LinearHead
from fmfl_flower.study.measures import Books
from fmfl_flower.training.corpus import Corpus
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.task import TaskSpec


@pytest.fixture(scope="session")
def digits():
    pixels, labels = load_digits(return_X_y=True)
    features = (pixels - pixels.mean(axis=0)) / pixels.std()
    task = TaskSpec(kind="image-classification", classes=tuple("0123456789"))
    return Corpus(task, Rows.of(features.astype(np.float32), labels), None, None)


@pytest.fixture
def simulate(digits, tmp_path, caplog):
    """Run a preset through the real strategy and ClientApp, with a linear head on the digits."""
    caplog.set_level(logging.WARNING, logger="flwr")
    numbers = count(1)

    def run(preset, *overrides, out=None):
        settings = load_settings(preset, ["rounds=10", "train.optimiser=sgd", *overrides])
        trainer = LinearHead(settings.model, settings.train, digits.task, width=64)
        out = out or tmp_path / f"run-{next(numbers)}"
        run_local(settings, out, corpus=digits, trainer=trainer, artefacts=False)
        return Books.read(out, adapter_bytes=trainer.initial_adapter(0).nbytes)

    return run
