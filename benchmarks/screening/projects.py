"""Honest Flower projects that look nothing like the test bed. A seed draws each at random.

Every project has the habit that it is named for, and every other one a second habit too.
"""

import random
from collections import defaultdict
from functools import cache

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, FedAvgM, FedMedian
from sklearn import datasets

from benchmarks.screening import network
from benchmarks.screening.bed import softmax
from benchmarks.screening.tally import tally
from fmfl_flower import IncentiveStrategy, Validation
from fmfl_flower.simulation.grid import LocalGrid

HABITS = (
    "tiny and noisy",
    "personal layers",
    "optimiser state",
    "own schedule",
    "steps set by the strategy",
    "sparsified",
    "quantised",
    "privacy noise",
    "batch norm",
    "mixed precision",
    "changing data",
    "a twentieth sampled",
    "unreliable links",
    "an odd one out",
)
RATES = {"sgd": (0.01, 0.5), "momentum": (0.003, 0.1), "adam": (0.001, 0.03)}
SCHEDULES = (
    lambda call: 0.9**call,
    lambda call: 0.98**call,
    lambda call: 0.1 ** (call // 12),
    lambda call: 0.5 ** (call // 5),
    lambda call: min(1, (call + 1) / 8),
    lambda call: 0.51 + 0.5 * np.cos(np.pi * (call % 10) / 10),
)


@cache
def bundled(name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    y = (y - y.mean()) / y.std() if name == "diabetes" else y
    return x / 16 if name == "digits" else (x - x.mean(axis=0)) / x.std(axis=0), y


def clusters(rng):
    classes, width = rng.choice([2, 5, 10, 30]), rng.choice([8, 32, 100])
    y = rng.integers(classes, size=6000)
    centres = rng.normal(size=(classes, width)) * rng.uniform(1, 4) / width**0.5
    return (centres[y] + rng.normal(size=(len(y), width))) * min(1, 4 / width**0.5), y


class Project:
    def __init__(self, habit, seed):
        self.rng = rng = np.random.default_rng([seed, HABITS.index(habit)])
        second = [h for h in HABITS if h != "a twentieth sampled"]
        self.habits = habits = {habit, str(rng.choice(second)) if seed % 2 else habit}
        self.seed, self.variant = seed, int(rng.integers(60))
        self.silos = int(rng.choice([3, 4, 5, 8, 10, 10, 16, 24]))
        self.rounds, self.sampled = int(rng.choice([20, 30, 40])), rng.choice([1, 1, 1, 0.5, 0.3])
        if "a twentieth sampled" in habits:
            self.silos, self.sampled, self.rounds = 60, 0.05, 120
        tiny = "tiny and noisy" in habits
        source = rng.choice(
            ["iris", "wine", "breast_cancer", "diabetes"] if tiny else ["digits", ""]
        )
        x, y = bundled(str(source)) if source else clusters(rng)
        self.x, self.y = x.astype(np.float32), y.astype(np.float32) if y.dtype.kind == "f" else y
        self.outputs = 1 if y.dtype.kind == "f" else y.max() + 1
        order = rng.permutation(len(y))
        self.held_out, self.pool = np.split(order, [min(300, len(y) // 6)])
        self.skew = rng.choice([0.1, 0.3, 1, 100])
        self.shards = self._split()

        deep = habits & {"personal layers", "batch norm"} or (not tiny and rng.random() < 0.5)
        self.start = network.initial(
            x.shape[1],
            int(rng.choice([8, 24])) if deep else 0,
            self.outputs,
            rng,
            batch_norm="batch norm" in habits,
            zeros=not deep and rng.random() < 0.5,
        )
        self.optimiser = rng.choice(list(RATES)[1:] if "optimiser state" in habits else list(RATES))
        self.rate = float(np.exp(rng.uniform(*np.log(RATES[self.optimiser]))))
        self.batch = int(rng.choice([1, 2, 4] if tiny and not deep else [8, 32, 64]))
        self.steps = int(rng.choice([0, 0, 1, 3, 10]))  # 0 is an epoch, of 25 steps at most
        self.seeded = rng.random() < 0.25  # its batches follow from the round
        self.chosen = rng.random(self.silos) < rng.choice([0.15, 0.4, 1])  # for habits of a few
        self.memory = defaultdict(dict)

    def _split(self):
        rng, rows = self.rng, self.pool
        appetite = rng.lognormal(0, rng.choice([0, 0.3, 1.2]), self.silos)
        groups = (self.y[rows] > 0) if self.outputs == 1 else self.y[rows]
        odd = self.variant % 4 if "an odd one out" in self.habits else None
        appetite[0] *= {2: 0.04, 3: 25}.get(odd, 1)
        owners = np.empty(len(rows), dtype=int)
        for group in np.unique(groups):
            shares = (rng.dirichlet([self.skew] * self.silos) + 1e-9) * appetite
            members = groups == group
            owners[members] = rng.choice(self.silos, members.sum(), p=shares / shares.sum())
        if odd == 1:  # it holds one class, and alone
            owners[owners == 0] = 1
            owners[groups == groups[0]] = 0
        owners[: 2 * self.silos] = np.arange(2 * self.silos) // 2
        shards = [rows[owners == silo] for silo in range(self.silos)]
        if odd == 0:  # it alone is balanced
            shards[0] = rng.choice(rows, len(rows) // self.silos, replace=False)
        return shards

    def _rows(self, silo, call):
        rows = self.shards[silo]
        if "changing data" not in self.habits or not self.chosen[silo]:
            return rows
        other = np.resize(self.shards[(silo + 1) % self.silos], len(rows))
        fresh = np.random.default_rng([self.seed, silo]).choice(self.pool, len(rows))
        replaced = min(len(rows), len(rows) * call // 20)
        return (
            other if call > 4 + silo % 7 else rows,
            np.r_[other[:replaced], rows[replaced:]],
            np.r_[fresh[:replaced], rows[replaced:]],
            rows[: max(2, len(rows) * (call + 2) // 30)],
            np.roll(rows[np.argsort(self.y[rows])], call * len(rows) // 7)[: 2 + len(rows) // 3],
        )[self.variant % 5]

    def train(self, silo, sent, config):
        habits, memory = self.habits, self.memory[silo]
        call = memory["calls"] = memory.get("calls", -1) + 1
        rng = np.random.default_rng(
            [self.seed, silo, config["server-round"] if self.seeded else call]
        )
        rows, model = self._rows(silo, call), [array.copy() for array in sent]
        personal = slice(0)
        if "personal layers" in habits:
            personal = slice(-2, None)
        elif "batch norm" in habits and self.variant % 2:
            personal = slice(2, 4)
        model[personal] = memory.get("personal", model[personal])

        order = rng.permutation(rows)
        steps = self.steps or min(25, -(-len(rows) // self.batch))
        if self.steps:
            order = np.resize(order, steps * min(self.batch, len(rows)))
        size = min(self.batch, len(rows))
        batches = [order[at * size :][:size] for at in range(steps)] * config.get("passes", 1)
        schedule = SCHEDULES[self.variant % len(SCHEDULES)] if "own schedule" in habits else None
        network.train(
            model,
            self.x,
            self.y,
            batches,
            optimiser=self.optimiser,
            rate=self.rate * (float(schedule(call)) if schedule else 1),
            moments=memory.setdefault("moments", {}) if "optimiser state" in habits else {},
        )
        memory["personal"] = [array.copy() for array in model[personal]]
        if "personal layers" in habits and self.variant % 2:
            model[personal] = sent[personal]  # it keeps them to itself
        return self._encode(silo, sent, model, rng), len(rows)

    def _encode(self, silo, sent, model, rng):
        habits, memory, variant = self.habits, self.memory[silo], self.variant
        update = np.concatenate([(new - old).ravel() for new, old in zip(model, sent, strict=True)])
        if "privacy noise" in habits:
            bound = self.memory["all"].setdefault("bound", np.linalg.norm(update) + 1e-6)
            noise = (0.3, 1, 5, 30)[variant % 4] * (1 + self.chosen[silo] * (variant % 3 == 0))
            update *= min(1, bound / (np.linalg.norm(update) + 1e-12))
            update += self.rng.normal(0, noise * bound / update.size**0.5, update.size)
        if "sparsified" in habits:
            update += memory.get("residue", 0)
            ranks = np.abs(update) if variant % 3 else rng.random(update.size)
            kept = update * (ranks >= np.quantile(ranks, (0.9, 0.99)[variant // 3 % 2]))
            memory["residue"], update = (update - kept) * (variant % 3 == 1), kept
        if "quantised" in habits and update.any():
            grain = np.abs(update).max() / (1, 7)[variant % 2]
            rounded = grain * np.floor(update / grain + rng.random(update.size))
            update = rounded if variant % 3 else np.sign(update) * np.abs(update).mean()
        parts = np.split(update, np.cumsum([array.size for array in sent])[:-1])
        model = [old + part.reshape(old.shape) for old, part in zip(sent, parts, strict=True)]
        if "mixed precision" in habits:
            overflow = np.nan if variant % 2 and self.rng.random() < 0.08 else 0
            model = [array.astype(np.float16) + overflow for array in model]
        return [np.asarray(array, np.float32) for array in model]

    def _is_down(self, silo):
        if "unreliable links" not in self.habits or not self.chosen[silo]:
            return False
        fails, stays_down = ((0.1, 0.1), (0.3, 0.3), (0.5, 0.5), (0.2, 0.7))[self.variant % 4]
        memory = self.memory[silo]
        memory["down"] = self.rng.random() < (stays_down if memory.get("down") else fails)
        return memory["down"]

    def _client_app(self):
        app = ClientApp()

        @app.train()
        def train(message, context):
            silo, content = context.node_config["silo"], message.content
            if self._is_down(silo):
                return Message(Error(0, "down"), reply_to=message)
            with np.errstate(all="ignore"):
                model, rows = self.train(
                    silo, content["arrays"].to_numpy_ndarrays(), content["config"]
                )
            records = {
                "arrays": ArrayRecord(model),
                "metrics": MetricRecord({"num-examples": rows}),
            }
            return Message(RecordDict(records), reply_to=message)

        return app

    def _strategy(self):
        sets_steps, varies = "steps set by the strategy" in self.habits, self.variant % 2
        slow = dict(enumerate(self.chosen, 2))

        class Strategy((FedAvg, FedAvg, FedAvgM, FedMedian)[self.variant // 15]):
            def configure_train(self, server_round, arrays, config, grid):
                messages = list(super().configure_train(server_round, arrays, config, grid))
                for message in messages if sets_steps else ():
                    node = message.metadata.dst_node_id
                    less = slow[node] and (not varies or server_round > 3 + node % 9)
                    own = ConfigRecord({**message.content["config"], "passes": 1 if less else 4})
                    message.content = RecordDict({"arrays": arrays, "config": own})
                return messages

        momentum = {"server_momentum": 0.7} if issubclass(Strategy, FedAvgM) else {}
        return Strategy(fraction_train=float(self.sampled), fraction_evaluate=0, **momentum)

    def _validation(self):
        x, y = self.x[self.held_out], self.y[self.held_out]

        def predict(arrays):
            return network.predict(arrays.to_numpy_ndarrays(), x)

        def loss(arrays):
            if self.outputs == 1:
                return float(np.mean((predict(arrays)[:, 0] - y) ** 2))
            return float(-np.log(softmax(predict(arrays))[np.arange(len(y)), y] + 1e-30).mean())

        by_labels = None if self.outputs == 1 else Validation(predict=predict, labels=y)
        return (None, None, by_labels, by_labels, Validation(loss=loss))[self.seed % 5]

    def run(self, mechanism=None):
        """Run the project under a mechanism. Its rounds collect in `self.entries`."""
        self.names = [f"silo-{index:03}" for index in range(self.silos)]
        self.entries = []
        strategy = IncentiveStrategy(
            self._strategy(),
            self._validation(),
            mechanism,
            seed=self.seed,
            names=lambda grid: dict(zip(grid.get_node_ids(), self.names, strict=True)),
            on_round=self.entries.append,
        )
        random.seed(self.seed)  # Flower samples from the global generator
        grid = LocalGrid(self._client_app(), [{"silo": silo} for silo in range(self.silos)])
        strategy.start(grid, ArrayRecord(self.start), self.rounds)
        return self

    def tally(self):
        return tally(self.entries, dict.fromkeys(self.names, "honest"))
