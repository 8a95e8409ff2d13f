"""A small real federation: softmax regression through IncentiveStrategy and the client mod."""

import logging

import numpy as np
from flwr.app import ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from fmfl_flower import IncentiveStrategy, Validation, participation_mod
from fmfl_flower.ledger.records import Enrolment
from fmfl_flower.simulation.grid import LocalGrid

CLASSES, FEATURES, EXAMPLES = 5, 24, 200
CENTRES = np.random.default_rng(0).normal(size=(CLASSES, FEATURES)) * 0.55
SILOS = {
    "alder": "honest",
    "birch": "honest",
    "cedar": "honest",
    "elm": "honest",
    "free": "rider",  # returns the model as it came
    "gone": "outage",  # is down in rounds 3 and 4
    "thrifty": "budget",  # cannot meet the list price, and at a price per round soon runs out
}


def sample(seed, count=EXAMPLES):
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=count)
    return CENTRES[labels] + rng.normal(size=(count, FEATURES)), labels


def weights_in(record):
    return record.to_numpy_ndarrays()[0]


def train(message, context):
    weights = weights_in(message.content["arrays"])
    x, y = sample(context.node_id)
    rng = np.random.default_rng([context.node_id, message.content["config"]["server-round"]])
    for _ in range(0 if context.node_config["kind"] == "rider" else 3):
        batch = rng.choice(EXAMPLES, 16)
        odds = np.exp(x[batch] @ weights)
        error = odds / odds.sum(axis=1, keepdims=True) - np.eye(CLASSES)[y[batch]]
        weights = weights - 0.002 * x[batch].T @ error
    accuracy = float(np.mean((x @ weights).argmax(axis=1) == y))
    metrics = MetricRecord({"num-examples": EXAMPLES, "accuracy": accuracy, "loss-gain": 0.001})
    content = RecordDict({"arrays": ArrayRecord([weights]), "metrics": metrics})
    return Message(content, reply_to=message)


def federate(out, *, silos=SILOS, rounds=8, boxes=None, validation=True, on_round=None, **options):
    """Run it into `out`. With `boxes`, each silo signs and keeps its receipts under that folder."""
    finished = [0]

    def note(entry):
        finished[0] = entry.round
        if on_round:
            on_round(entry)

    def outage(message, context, call_next):
        if context.node_config["kind"] == "outage" and finished[0] in (2, 3):
            return Message(Error(0, "down"), reply_to=message)
        return call_next(message, context)

    app = ClientApp(mods=[outage, participation_mod])
    app.train()(train)
    configs = [
        {"kind": kind}
        | ({"fmfl-budget": 8.0} if kind == "budget" else {})
        | ({"fmfl-folder": str(boxes / str(place))} if boxes else {})
        for place, kind in enumerate(silos.values())
    ]
    grid = LocalGrid(app, configs)
    x, y = sample(1, 400)
    strategy = IncentiveStrategy(
        FedAvg(fraction_evaluate=0),
        Validation(predict=lambda model: x @ weights_in(model), labels=y) if validation else None,
        out=out,
        names=lambda _: dict(zip(grid.get_node_ids(), silos, strict=True)),
        enrolments={
            name: Enrolment(declared={"efficiency": 0.3 + 0.6 * place / len(silos)})
            for place, name in enumerate(silos)
        },
        seed=0,
        on_round=note,
        **options,
    )
    start = np.random.default_rng(0).normal(size=(FEATURES, CLASSES)) * 0.08
    logging.disable(logging.WARNING)
    try:
        strategy.start(grid, ArrayRecord([start]), rounds)
    finally:
        logging.disable(logging.NOTSET)
    return out
