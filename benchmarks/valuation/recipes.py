"""The ways in which the bed's members train a linear head, and the server aggregates it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import FedAvg
from scipy.special import softmax

from fmfl_flower.app.server_optimiser import Nesterov
from fmfl_flower.training.jobs import steps_a_round
from fmfl_flower.training.settings import TrainSettings
from fmfl_flower.training.whitening import Whitening


@dataclass(frozen=True, kw_only=True)
class Recipe:
    steps: Callable[[int], int] = lambda rows: 10
    batch: int = 32
    rate: float | None = None  # by default, one that suits plain SGD and the number of classes
    adam: bool = False
    tuned: bool = False  # whitened features, a falling rate, server momentum and the best model

    def features(self, validation):
        """Return the function that gives the features on which the head is trained."""
        if not self.tuned:
            return lambda x: x
        whitening = Whitening.fit(validation.x[:, :-1], centred=True)
        damping = np.eye(len(whitening.mean)) - whitening.damped.T @ whitening.damped
        root = (whitening.gain * np.linalg.cholesky(damping)).astype(np.float32)
        return lambda x: np.c_[(x[:, :-1] - whitening.mean) @ root, x[:, -1]]

    def strategy(self):
        return Accelerated(self.steps) if self.tuned else FedAvg(fraction_evaluate=0)

    def update(self, weights, rows, *, steps, elapsed, rng):
        """Train for some steps, when the share `elapsed` of the run has passed."""
        rate = self.rate or (0.3 if weights.shape[1] < 20 else 1.5)
        rate *= min(1.0, 2 * (1 - elapsed)) if self.tuned else 1.0
        trained, first, second = weights.copy(), 0, 0
        batches = np.resize(rng.permutation(len(rows)), (steps, min(self.batch, len(rows))))
        for step, batch in enumerate(map(rows.__getitem__, batches), 1):
            errors = softmax(batch.x @ trained, axis=1)
            errors[np.arange(len(batch)), batch.y] -= 1
            change = batch.x.T @ errors / len(batch)
            if self.adam:
                first, second = 0.9 * first + 0.1 * change, 0.999 * second + 0.001 * change**2
                change = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
            trained -= rate * change
        return trained - weights


class Accelerated(FedAvg):
    """As `fmfl run` does, it weights each update by its rows over its steps, and adds momentum."""

    def __init__(self, steps):
        super().__init__(fraction_evaluate=0)
        self._steps, self._optimiser = steps, Nesterov(rate=1.0, momentum=0.7)

    def configure_train(self, server_round, arrays, config, grid):
        self._sent = arrays["0"].numpy()
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        contents = [reply.content for reply in replies if reply.has_content()]
        sizes = [content["metrics"]["num-examples"] for content in contents]
        models = [content["arrays"]["0"].numpy() for content in contents]
        mean = np.average(models, axis=0, weights=[size / self._steps(size) for size in sizes])
        stepped = self._optimiser.step(self._sent, mean, server_round)
        return ArrayRecord([stepped.astype(np.float32)]), None


RECIPES = {
    "sgd": Recipe(),
    "adam": Recipe(adam=True, rate=0.01),
    "epochs": Recipe(steps=lambda rows: -(-rows // 32)),
    "tuned": Recipe(
        steps=lambda rows: steps_a_round(rows, TrainSettings()), batch=8, rate=0.064, tuned=True
    ),
}
