"""One run from the server's side: it builds the strategy, runs it, and fills the run's folder."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import Grid

from fmfl_flower import IncentiveStrategy
from fmfl_flower.app.aggregator import Aggregator, Names
from fmfl_flower.app.folder import SETTINGS, Stash
from fmfl_flower.app.scoring import Tester, examples_a_round, rounds_between_tests, validation_on
from fmfl_flower.app.wire import Plan, pack, unpack
from fmfl_flower.ledger.files import replace_file
from fmfl_flower.ledger.records import Enrolment, Round
from fmfl_flower.ledger.summary import Summary
from fmfl_flower.mechanism.evidence import Vector
from fmfl_flower.reputation import lasting_reputation
from fmfl_flower.settings import Settings, to_toml
from fmfl_flower.training.task import TaskSpec

if TYPE_CHECKING:
    from fmfl_flower.training.corpus import Rows
    from fmfl_flower.training.trainer import Trainer

# What a resumed run may change. The mechanism's terms have a place of their own in the ledger.
OFF_THE_RECORD: Any = {
    "rounds": True,
    "silos": True,
    "mechanism": True,
    "reputation": True,
    "train": {"device", "compile"},
}
CONTROL_PART = "control"
SILO_PART = "silo/"


class SiloMemory(Protocol):
    """Simulated silos die with the server, so their memory is saved with its own."""

    def save(self) -> dict[str, bytes]: ...

    def restore(self, states: Mapping[str, bytes]) -> None: ...


def load_trainer(settings: Settings, task: TaskSpec) -> "Trainer":
    from fmfl_flower.training.trainer import Trainer

    return Trainer(settings.model, settings.train, task, rounds=settings.rounds)


def serve(
    grid: Grid,
    settings: Settings,
    out: Path,
    *,
    trainer: "Trainer",
    task: TaskSpec,
    validation: "Rows",
    names: Names,
    enrolments: Mapping[str, Enrolment],
    test: "Rows | None" = None,
    timeout: float = 3600,
    artefacts: bool = True,
    on_round: Callable[[Round], None] | None = None,
    silo_memory: SiloMemory | None = None,
    files: Mapping[str, str] | None = None,
    **options: Any,
) -> Summary:
    """Run the federation on `grid`, and write its books, adapter and report to `out`.

    Without `test`, the model is reported on the validation data. `files` are further texts for
    the folder, by name. `options` go to `IncentiveStrategy`: resume, seed, standing_orders.
    """
    settings = _resolved(settings, trainer)
    mechanism = settings.mechanism.build()
    inner = Aggregator(
        plan_for(settings, task),
        trainer.aggregate,
        names,
        sampled=settings.sampled,
        rate_decay=settings.rate_decay,
    )
    tester = _tester(settings, validation if test is None else test, trainer, enrolments)
    stash = Stash(out)
    recorded = settings.model_dump(mode="json", exclude=OFF_THE_RECORD)
    if settings.data.silos:
        del recorded["data"]["path"]  # the demo's, and unused
    recorded["task"] = task.model_dump(mode="json")

    def before_commit(model: ArrayRecord, round_number: int, last: bool) -> dict[str, float]:
        parts = _lasting_state(inner, silo_memory)
        if artefacts:
            stash.save(round_number, parts)
        return tester(model, round_number, last)

    def after_commit(entry: Round) -> None:
        stash.keep_only(entry.round)
        if on_round:
            on_round(entry)

    strategy = IncentiveStrategy(
        inner,
        validation=validation_on(validation, trainer),
        mechanism=mechanism,
        out=out,
        names=names,
        enrolments=enrolments,
        test=before_commit,
        on_round=after_commit,
        settings=recorded,
        **options,
    )
    start = pack(trainer.initial_adapter(settings.seed))
    federation = strategy.federation
    with federation.ledger, lasting_reputation(settings.reputation, mechanism):
        # Beginning refuses a resume with other settings, so nothing is written before it.
        federation.planned_rounds = settings.rounds
        federation.begin({"adapter": unpack(start)})
        for name, text in {SETTINGS: to_toml(_shareable(settings)), **(files or {})}.items():
            replace_file(out / name, text)
        if completed := federation.memory.completed:
            _restore(stash.load(completed), inner, silo_memory)
        final = strategy.start(grid, start, settings.rounds, timeout).arrays
    if artefacts:
        _write_artefacts(out, trainer, unpack(final))
    return federation.ledger.summary()


def plan_for(settings: Settings, task: TaskSpec) -> Plan:
    return Plan(
        task=task,
        model=settings.model,
        # Each machine picks its own device.
        train=settings.train.model_copy(update={"device": None, "compile": None}),
        seed=settings.seed,
        proximal=settings.proximal if settings.aggregator == "fedprox" else 0.0,
        scaffold=settings.aggregator == "scaffold",
        claims=settings.mechanism.kind.reads_claims,
    )


def _resolved(settings: Settings, trainer: "Trainer") -> Settings:
    """Fill in what the trainer chose, except for what depends on the machine."""
    machine = settings.train.model_dump(include={"device", "compile"})
    train = trainer.train_settings.model_copy(update=machine)
    return settings.model_copy(update={"model": trainer.model_settings, "train": train})


def _tester(
    settings: Settings, rows: "Rows", trainer: "Trainer", enrolments: Mapping[str, Enrolment]
) -> Tester:
    held = sum(enrolment.size or len(rows) for enrolment in enrolments.values())
    examples = examples_a_round(settings, silos=len(enrolments), rows=held)
    every = rounds_between_tests(settings, rows=len(rows), examples=examples)
    return Tester(rows, trainer, every=every)


def _shareable(settings: Settings) -> Settings:
    """A run's folder gets handed to others, and an RPC address may hold a token."""
    reputation = settings.reputation.model_copy(update={"rpc": None})
    return settings.model_copy(update={"reputation": reputation})


def _lasting_state(inner: Aggregator, silos: SiloMemory | None) -> dict[str, bytes]:
    parts = {SILO_PART + name: state for name, state in silos.save().items()} if silos else {}
    return parts if inner.control is None else parts | {CONTROL_PART: inner.control.tobytes()}


def _restore(parts: dict[str, bytes], inner: Aggregator, silos: SiloMemory | None) -> None:
    if CONTROL_PART in parts:
        inner.control = np.frombuffer(parts.pop(CONTROL_PART), dtype=np.float32)
    if silos:
        silos.restore({name.removeprefix(SILO_PART): state for name, state in parts.items()})


def _write_artefacts(out: Path, trainer: "Trainer", adapter: Vector) -> None:
    from fmfl_flower.report import write_report

    # Under its final name an adapter is always whole.
    draft, final = out / ".adapter", out / "adapter"
    trainer.save(adapter, draft)
    shutil.rmtree(final, ignore_errors=True)
    draft.rename(final)
    write_report(out)
