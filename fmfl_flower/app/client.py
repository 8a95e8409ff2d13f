"""A silo's answer to a train message."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import Message, MetricRecord, RecordDict

from fmfl_flower.app.alone import WHITENING_ROWS, train_alone
from fmfl_flower.app.wire import (
    ALONE,
    CORRECTION,
    PLAN,
    RATE_SCALE,
    ROUND,
    WHITENING,
    Plan,
    pack,
    unpack,
)
from fmfl_flower.training.jobs import Job, Worker
from fmfl_flower.training.whitening import Whitening

if TYPE_CHECKING:
    from fmfl_flower.training.corpus import Rows
    from fmfl_flower.training.trainer import Trainer

HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 48


@dataclass(frozen=True)
class Site:
    """One silo's data, decoded once. It judges the federation's model by `held_out`."""

    name: str
    training: Any
    held_out: Any
    sample: Any  # some of `training`, on which a model of its own is whitened


def training_size(rows: int) -> int:
    """Return how many of a silo's rows it trains on. The others are held out."""
    return rows - min(int(HELD_OUT_SHARE * rows), MOST_HELD_OUT)


def prepare_site(name: str, rows: "Rows", trainer: "Trainer", *, seed: int) -> Site:
    order = np.random.default_rng(seed_from(seed, name, "held out")).permutation(len(rows))
    kept, held = (np.sort(part) for part in np.split(order, [training_size(len(rows))]))
    training = trainer.prepare(rows.select(kept))
    # With under ten rows there is none to spare.
    held_out = trainer.prepare(rows.select(held)) if len(held) else training
    sample = trainer.prepare(rows.select(order[: min(len(kept), WHITENING_ROWS)]))
    return Site(name, training, held_out, sample)


@lru_cache(maxsize=1)
def planned_trainer(plan: Plan, *, device: str | None = None) -> "Trainer":
    """Return the trainer that the server's plan describes. A process loads its model once."""
    from fmfl_flower.training.trainer import Trainer

    return Trainer(plan.model, plan.train.model_copy(update={"device": device}), plan.task)


def plan_of(message: Message) -> Plan:
    return _parse_plan(str(message.content.config_records["config"][PLAN]))


def train(message: Message, *, site: Site, worker: Worker, forecasts: bool = True) -> Message:
    """Train the adapter in `message` on the silo's data, and reply with the result.

    `forecasts` is for a silo under the participation rule, which needs the held-out loss of each
    model that it buys. Scores that neither that rule nor the mechanism reads are not computed.
    """
    plan, records = plan_of(message), message.content.array_records
    config: Any = message.content.config_records["config"]
    received = unpack(records["arrays"])
    metrics = MetricRecord({"num-examples": len(site.training)})

    if forecasts or plan.claims:
        [before] = worker.score([(received, site.held_out)])
    job = Job(
        received,
        site.training,
        seed=seed_from(plan.seed, site.name, config[ROUND]),
        effort=config.get("fmfl-effort", 1.0),
        rate_scale=config[RATE_SCALE],
        balance=plan.train.balance or 0.0,
        flip_labels=config.get("fmfl-flip-labels", False),
        proximal=plan.proximal,
        correction=unpack(records[CORRECTION]) if CORRECTION in records else None,
        whitening=Whitening.from_text(config[WHITENING]) if WHITENING in config else None,
    )
    [trained] = worker.train([job])

    if forecasts:
        metrics["held-out-loss"] = before.loss
    if plan.claims:
        [after] = worker.score([(trained.adapter, site.held_out)])
        metrics["loss-gain"] = before.loss - after.loss
        if after.accuracy is not None:
            metrics["accuracy"] = after.accuracy
    if plan.scaffold:
        metrics["steps"] = trained.steps
    content = RecordDict({"arrays": pack(trained.adapter), "metrics": metrics})
    return Message(content, reply_to=message)


def rounds_alone(message: Message) -> float | None:
    """Return how many rounds' work the message asks a silo to do alone, if it does."""
    config: Any = message.content.config_records.get("config", {})
    return config.get(ALONE)


def answer_alone(message: Message, *, site: Site, worker: Worker) -> Message:
    """Reply with the model that the silo trains by itself from the adapter in `message`."""
    plan, rounds = plan_of(message), rounds_alone(message)
    assert rounds is not None
    adapter = train_alone(
        unpack(message.content.array_records["arrays"]),
        site.training,
        sample=site.sample,
        worker=worker,
        settings=plan.train,
        rounds=rounds,
        seed=seed_from(plan.seed, site.name, "alone"),
    )
    metrics = MetricRecord({"num-examples": len(site.training)})
    return Message(RecordDict({"arrays": pack(adapter), "metrics": metrics}), reply_to=message)


def seed_from(*parts: object) -> int:
    """Return a seed that depends on `parts` alone, and so on no node id or process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


@lru_cache(maxsize=4)
def _parse_plan(text: str) -> Plan:
    return Plan.model_validate_json(text)
