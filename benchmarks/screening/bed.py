"""A fast test bed: a linear head on frozen features, through the real strategy and Flower's FedAvg.

Its clients are ordinary ones that know nothing of offers, unless a scenario says otherwise.
"""

import logging
import random
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from benchmarks.screening.tally import tally
from fmfl_flower import IncentiveStrategy, Validation, participation_mod
from fmfl_flower.simulation.behaviours import behaviour_mod
from fmfl_flower.simulation.grid import LocalGrid

WIDTH = 64
BATCH = 32
STEPS = 10
RATES = {"sgd": 0.1, "adam": 0.01, "adamw": 0.01}
NEEDS_OFFERS = {"alternator", "last_minute"}


@dataclass(frozen=True)
class Scenario:
    data: str = "digits"  # or the path of a file written by `features`
    silos: int = 10
    mix: dict = field(default_factory=dict)  # behaviour -> number of silos; the rest are honest
    rounds: int = 40
    optimiser: str = "sgd"
    rate_scale: float = 1.0
    dirichlet: float = 0.3
    epochs: bool = False  # one epoch a round, with sizes 50 times apart
    decay: float = 1.0  # of the rate, each round
    own_schedule: bool = False  # the client counts rounds itself, so an audit cannot turn it back
    sampled: float = 1.0
    validation: bool = True
    sole_holder: bool = False  # the last silo alone holds class 0
    seed: int = 0


@cache
def load(data):
    """Return features with a constant column, and labels. Wide features are cut to WIDTH."""
    if data == "digits":
        from sklearn.datasets import load_digits

        features, labels = load_digits(return_X_y=True)
        features = features / 16
    else:
        with np.load(Path(data)) as stored:
            features, labels = stored["features"], stored["labels"]
        strongest = np.linalg.eigh(features.T @ features)[1][:, -WIDTH:]
        # Rotated, so that Adam does not meet the principal axes, which real features never are.
        rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, WIDTH)))[0]
        features = features @ strongest @ rotation
        features *= 4 / np.sqrt((features**2).sum(axis=1).mean())
    return np.c_[features, np.ones(len(labels))].astype(np.float32), labels


def softmax(logits):
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def fit(weights, x, y, *, steps, optimiser, rate, rng):
    weights, first, second = weights.copy(), 0, 0
    batches = np.resize(rng.permutation(len(y)), (steps, min(BATCH, len(y))))
    for step, rows in enumerate(batches, 1):
        errors = softmax(x[rows] @ weights)
        errors[np.arange(len(rows)), y[rows]] -= 1
        change = x[rows].T @ errors / len(rows)
        if optimiser != "sgd":
            first, second = 0.9 * first + 0.1 * change, 0.999 * second + 0.001 * change**2
            change = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
        weights -= rate * (change + 0.01 * weights if optimiser == "adamw" else change)
    return weights


class Bed:
    def __init__(self, scenario):
        self.scenario = scenario
        self.x, self.y = load(scenario.data)
        self.classes = self.y.max() + 1
        rng = np.random.default_rng(scenario.seed)
        order, tenth = rng.permutation(len(self.y)), len(self.y) // 10
        self.validation_rows, self.test_rows = order[: min(tenth, 500)], order[tenth : 3 * tenth]
        self.shards = self._split(order[3 * tenth :], rng)
        mix = [name for name, count in scenario.mix.items() for _ in range(count)]
        self.behaviours = mix + ["honest"] * (scenario.silos - len(mix))
        self.names = [f"silo-{index:03}" for index in range(scenario.silos)]
        self.start = rng.normal(0, 0.01, (self.x.shape[1], self.classes)).astype(np.float32)
        self.steps_taken = np.zeros(scenario.silos)
        self.calls = np.zeros(scenario.silos, dtype=int)
        self.rounds, self.models = [], [self.start]

    def _split(self, rows, rng):
        scenario = self.scenario
        appetite = np.ones(scenario.silos)
        if scenario.epochs:
            appetite = rng.permutation(np.geomspace(1, 50, scenario.silos))
        owners = np.empty(len(rows), dtype=int)
        for label in range(self.classes):
            members = self.y[rows] == label
            shares = rng.dirichlet([scenario.dirichlet] * scenario.silos) * appetite
            owners[members] = rng.choice(scenario.silos, members.sum(), p=shares / shares.sum())
        owners[: 2 * scenario.silos] = np.arange(2 * scenario.silos) // 2  # nobody goes without
        if scenario.sole_holder:
            owners[self.y[rows] == 0] = scenario.silos - 1
        return [rows[owners == silo] for silo in range(scenario.silos)]

    def train(self, silo, weights, config):
        scenario, rows = self.scenario, self.shards[silo]
        self.calls[silo] += 1
        age = self.calls[silo] if scenario.own_schedule else config["server-round"]
        usual = -(-len(rows) // BATCH) if scenario.epochs else STEPS
        effort = config.get("fmfl-effort", 1.0)
        steps = max(1, round(usual * effort)) if effort else 0
        self.steps_taken[silo] += steps / usual
        return fit(
            weights,
            self.x[rows],
            (self.y[rows] + config.get("fmfl-flip-labels", False)) % self.classes,
            steps=steps,
            optimiser=scenario.optimiser,
            rate=RATES[scenario.optimiser] * scenario.rate_scale * scenario.decay ** (int(age) - 1),
            rng=np.random.default_rng([scenario.seed, silo, self.calls[silo]]),
        )

    def client_app(self, participation=None):
        def behave(message, context, call_next):
            behaviour = self.behaviours[context.node_config["silo"]]
            if participation is not None or behaviour in NEEDS_OFFERS:
                inner, answer = call_next, participation_mod(**participation or {})
                call_next = lambda *call: answer(*call, inner)  # noqa: E731
            mod = behaviour_mod(behaviour, rounds=self.scenario.rounds, seed=self.scenario.seed)
            return mod(message, context, call_next)

        app = ClientApp(mods=[behave])

        @app.train()
        def train(message, context):
            silo = context.node_config["silo"]
            weights = message.content["arrays"]["0"].numpy()
            rows = self.shards[silo]
            metrics = {"num-examples": len(rows)}
            if participation is not None:
                metrics["held-out-loss"] = self.loss(weights, rows)
            trained = ArrayRecord([self.train(silo, weights, message.content["config"])])
            content = RecordDict({"arrays": trained, "metrics": MetricRecord(metrics)})
            return Message(content, reply_to=message)

        return app

    def loss(self, weights, rows):
        chances = softmax(self.x[rows] @ weights)[np.arange(len(rows)), self.y[rows]]
        return float(-np.log(np.maximum(chances, 1e-30)).mean())

    def validation(self):
        x, y = self.x[self.validation_rows], self.y[self.validation_rows]
        return Validation(predict=lambda arrays: x @ arrays["0"].numpy(), labels=y)

    def run(self, mechanism=None, participation=None, **options):
        """Run the federation under a mechanism. Its rounds collect in `self.rounds`."""

        def note(entry):
            self.rounds.append(entry)
            self.models.append(strategy.federation.model["0"])

        strategy = IncentiveStrategy(
            FedAvg(fraction_train=self.scenario.sampled, fraction_evaluate=0),
            self.validation() if self.scenario.validation else None,
            mechanism,
            seed=self.scenario.seed,
            names=lambda grid: dict(zip(grid.get_node_ids(), self.names, strict=True)),
            on_round=note,
            **options,
        )
        self.run_strategy(strategy, participation=participation)
        self.ledger = strategy.federation.ledger
        self.delivered_to = strategy.federation.entitled()
        return self

    def run_strategy(self, strategy, silos=None, participation=None):
        """Run any strategy on these silos, and return its accuracy on the test rows."""
        silos = range(self.scenario.silos) if silos is None else silos
        grid = LocalGrid(self.client_app(participation), [{"silo": silo} for silo in silos])
        random.seed(self.scenario.seed)  # Flower samples from the global generator
        result = strategy.start(grid, ArrayRecord([self.start]), self.scenario.rounds)
        self.weights = result.arrays["0"].numpy()
        self.accuracy = self.test_accuracy()
        return self.accuracy

    def test_accuracy(self):
        predictions = (self.x[self.test_rows] @ self.weights).argmax(axis=1)
        return float((predictions == self.y[self.test_rows]).mean())

    def lines(self, silo):
        """Return one silo's line in each round."""
        return [entry.lines[silo] for entry in self.rounds]

    def net_bill(self, silo):
        """Return what a silo has paid in all, less its refund, in minor units."""
        return self.ledger.account(self.names[silo]).paid

    def tally(self):
        return tally(self.rounds, dict(zip(self.names, self.behaviours, strict=True)))


logging.getLogger("flwr").setLevel(logging.ERROR)
