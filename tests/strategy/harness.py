"""One small federation that runs under either face, with real Flower apps, strategies and loops."""

import random
from collections import defaultdict

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server, SimpleClientManager
from flwr.server import strategy as legacy_strategies
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp import strategy as message_strategies

from fmfl_flower import IncentiveStrategy, LegacyIncentiveStrategy, Validation
from fmfl_flower.mechanism.verified import Verified
from fmfl_flower.simulation.behaviours import behaviour_mod
from fmfl_flower.simulation.grid import LocalGrid
from fmfl_flower.strategy.arrays import encoded_arrays, to_model
from fmfl_flower.strategy.mod import notice_in

FACES = ("message", "legacy")
FEATURES, CLASSES = 24, 4
CENTRES = np.random.default_rng(0).normal(size=(CLASSES, FEATURES)) / 2


def examples(seed, count):
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=count)
    return (CENTRES[labels] + rng.normal(size=(count, FEATURES))).astype(np.float32), labels


def start_model():
    return [np.zeros((FEATURES, CLASSES), np.float32), np.zeros(CLASSES, np.float32)]


def as_list(model):
    return model.to_numpy_ndarrays() if isinstance(model, ArrayRecord) else model


def logits(model, x):
    weights, bias = as_list(model)[:2]
    return x @ weights + bias


def loss(model, x, y):
    scores = logits(model, x)
    return float(np.mean(np.logaddexp.reduce(scores, axis=1) - scores[np.arange(len(y)), y]))


def validation():
    x, y = examples(999, 200)
    return Validation(predict=lambda model: logits(model, x), labels=y)


def train(silo, model, config):
    x, y = examples(silo, 60 + 10 * silo)
    y = (y + config.get("fmfl-flip-labels", False)) % CLASSES
    weights, bias, *buffers = (array.copy() for array in model)
    rng = np.random.default_rng([silo, config["server-round"]])
    for _ in range(round(10 * config.get("fmfl-effort", 1))):
        rows = rng.choice(len(y), 16)
        scores = x[rows] @ weights + bias
        errors = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
        errors[np.arange(16), y[rows]] -= 1
        weights -= 0.05 * x[rows].T @ errors / 16
        bias -= 0.05 * errors.mean(axis=0)
    return [weights, bias, *(np.asarray(buffer + 1) for buffer in buffers)], len(y)


class LegacyClient(NumPyClient):
    def __init__(self, silo):
        self.silo = silo

    def fit(self, parameters, config):
        return *train(self.silo, parameters, config), {}

    def evaluate(self, parameters, config):
        return loss(parameters, *examples(100 + self.silo, 40)), 40, {}


def client_app(face, mod):
    if face == "legacy":

        def client_fn(context):
            return LegacyClient(context.node_config["silo"]).to_client()

        return ClientApp(client_fn=client_fn, mods=[mod])
    app = ClientApp(mods=[mod])

    @app.train()
    def _train(message, context):
        content = message.content
        model, count = train(
            context.node_config["silo"], as_list(content["arrays"]), content["config"]
        )
        records = {"arrays": ArrayRecord(model), "metrics": MetricRecord({"num-examples": count})}
        return Message(RecordDict(records), reply_to=message)

    @app.evaluate()
    def _evaluate(message, context):
        score = loss(message.content["arrays"], *examples(100 + context.node_config["silo"], 40))
        metrics = MetricRecord({"eval_loss": score, "num-examples": 40})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def inner(face, name="FedAvg", start=None, **options):
    """Return one of Flower's own strategies."""
    if face == "message":
        return getattr(message_strategies, name)(**options)
    return getattr(legacy_strategies, name)(
        initial_parameters=ndarrays_to_parameters(start or start_model()),
        on_fit_config_fn=lambda number: {"server-round": number},
        **options,
    )


def train_hook(face):
    return "aggregate_train" if face == "message" else "aggregate_fit"


def subclass(face, **overrides):
    """Return a project's own FedAvg. Each override gets FedAvg's method, then its arguments."""
    strategy = inner(face)

    def method(name):
        parent = getattr(type(strategy), name)
        return lambda self, *args, **kw: overrides[name](parent.__get__(self), *args, **kw)

    strategy.__class__ = type("Own", (type(strategy),), {name: method(name) for name in overrides})
    return strategy


class Run:
    """`mods` maps a silo's number to the mods around its app, or to the name of a behaviour."""

    def __init__(self, face, silos=6, mods=None, *, start=None, order=None):
        self.face, self.start, self.mods = face, start or start_model(), mods or {}
        self.received = defaultdict(list)  # silo -> (message type, notice, model or None)
        self.configs = defaultdict(list)
        self.rounds = []
        nodes = [{"silo": silo} for silo in order or range(silos)]
        self.grid = LocalGrid(client_app(face, self._mod), nodes)

    def _mod(self, message, context, call_next):
        silo = context.node_config["silo"]
        records = message.content.array_records
        arrays = records.get("arrays") or next(iter(records.values()), {})
        blobs = {key: blob for key, blob in encoded_arrays(arrays).items() if blob}
        model = list(to_model(blobs).values()) or None
        self.received[silo].append((message.metadata.message_type, notice_in(message), model))
        self.configs[silo].append(dict(next(iter(message.content.config_records.values()), {})))
        mods = self.mods.get(silo, [])
        for mod in reversed(mods if isinstance(mods, list) else [mods]):
            if isinstance(mod, str):
                mod = behaviour_mod(mod, rounds=self.planned, seed=0)
            call_next = _bind(mod, call_next)
        return call_next(message, context)

    def wrapped(self, rounds, strategy=None, **options):
        """Run under our strategy, and return self."""
        contexts = self.grid.contexts
        options = {
            "validation": validation(),
            "seed": 0,
            "names": lambda _: {n: f"silo-{c.node_config['silo']}" for n, c in contexts.items()},
            "on_round": self.rounds.append,
        } | options
        strategy = strategy or inner(self.face, start=self.start)
        if self.face == "message":
            self.strategy = IncentiveStrategy(strategy, **options)
        else:
            self.strategy = LegacyIncentiveStrategy(strategy, num_rounds=rounds, **options)
        return self.plain(rounds, self.strategy)

    def per_round(self, rounds, strategy=None, **options):
        """Run under our strategy at a price per round."""
        return self.wrapped(rounds, strategy, **{"mechanism": Verified(p_max=20)} | options)

    def plain(self, rounds, strategy=None):
        strategy = strategy or inner(self.face, start=self.start)
        self.planned = rounds
        random.seed(0)
        if self.face == "message":
            self.result = strategy.start(
                self.grid, ArrayRecord(self.start), rounds, train_config=ConfigRecord()
            )
            self.model = self.result.arrays.to_numpy_ndarrays()
            return self
        self.manager = SimpleClientManager()
        self.connect()
        server = Server(client_manager=self.manager, strategy=strategy)
        server.set_max_workers(1)
        self.result, _ = server.fit(rounds, timeout=None)
        self.model = parameters_to_ndarrays(server.parameters)
        return self

    def connect(self):
        """Tell the legacy server which nodes the grid has now."""
        if self.face == "legacy":
            self.manager.clients = {
                str(node): GridClientProxy(node, self.grid, 1) for node in self.grid.get_node_ids()
            }

    def lines(self, silo):
        return [line for r in self.rounds for line in r.lines if line.silo == f"silo-{silo}"]

    def evaluations(self):
        """Return the federated loss by round."""
        if self.face == "legacy":
            return dict(self.result.losses_distributed)
        return {n: m["eval_loss"] for n, m in self.result.evaluate_metrics_clientapp.items()}

    def paid(self, silo):
        return sum(p.amount for line in self.lines(silo) for p in line.postings if not p.held)

    def bill(self, silo):
        return self.strategy.federation.ledger.account(f"silo-{silo}").bill

    def last_model(self, silo):
        return [model for *_, model in self.received[silo] if model][-1]

    def saw_progress(self, silo):
        """Count the models that a silo was sent, other than the starting checkpoint."""
        models = [model for *_, model in self.received[silo] if model]
        return sum(np.linalg.norm(model[0] - self.start[0]) > 0.1 for model in models)


def _bind(mod, call_next):
    return lambda message, context: mod(message, context, call_next)


def on_training(mod):
    def only_then(message, context, call_next):
        training = message.metadata.message_type == "train"
        return mod(message, context, call_next) if training else call_next(message, context)

    return only_then


def tampering(change, rounds=None):
    """Return a mod that lets `change(content, arrays, metrics)` spoil the train replies."""

    def mod(message, context, call_next):
        reply, notice = call_next(message, context), notice_in(message)
        if message.metadata.message_type == "train" and (not rounds or notice.round in rounds):
            content = reply.content
            arrays = next(iter(content.array_records.values()))
            change(content, arrays, next(iter(content.metric_records.values())))
        return reply

    return mod


def silent_in(rounds):
    def mod(message, context, call_next):
        notice = notice_in(message)
        if notice and notice.round in rounds:
            raise TimeoutError
        return call_next(message, context)

    return mod


def claim(count):
    def change(content, arrays, metrics):
        metrics[next(iter(metrics))] = count

    return change


def same_model(first, second):
    return all(np.allclose(a, b, atol=1e-5) for a, b in zip(first, second, strict=True))
