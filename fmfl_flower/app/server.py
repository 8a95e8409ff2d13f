"""One run from the server's side: it builds the strategy, runs it, and fills the run's folder."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import xxhash
from flwr.app import ArrayRecord
from flwr.serverapp import Grid

from fmfl_flower import IncentiveStrategy
from fmfl_flower.app import convergence, earlier
from fmfl_flower.app.aggregator import Aggregator, Names
from fmfl_flower.app.comparison import Comparison
from fmfl_flower.app.folder import SETTINGS
from fmfl_flower.app.progress import Progress
from fmfl_flower.app.recipe import with_balance, with_recipe
from fmfl_flower.app.resuming import require_same_inputs
from fmfl_flower.app.scoring import Scorer, examples_a_round, rounds_between_tests
from fmfl_flower.app.stash import Stash
from fmfl_flower.app.tracking import require_tracker, tracking
from fmfl_flower.app.wire import Plan, pack, unpack
from fmfl_flower.federation.core import Federation
from fmfl_flower.ledger.files import replace_file
from fmfl_flower.ledger.outcome import Outcome
from fmfl_flower.ledger.records import Enrolment, Round
from fmfl_flower.ledger.summary import Summary
from fmfl_flower.mechanism.evidence import Vector
from fmfl_flower.reputation import lasting_reputation
from fmfl_flower.settings import Settings, to_toml
from fmfl_flower.training.saving import library_versions
from fmfl_flower.training.task import TaskSpec

if TYPE_CHECKING:
    from fmfl_flower.training.corpus import Rows
    from fmfl_flower.training.trainer import Trainer

# What a resumed run may change. The mechanism's terms have a place of their own in the ledger.
OFF_THE_RECORD: Any = {
    **dict.fromkeys(("rounds", "silos", "mechanism", "reputation"), True),
    **dict.fromkeys(("patience", "track", "compare"), True),
    "train": {"device", "compile", "fast_path"},
}
SILOS = "silo"


class SiloMemory(Protocol):
    """Simulated silos die with the server, so their memory is saved with its own."""

    def save(self) -> dict[str, bytes]: ...

    def restore(self, states: Mapping[str, bytes]) -> None: ...


@dataclass(frozen=True, kw_only=True)
class ServerData:
    task: TaskSpec
    validation: "Rows"
    test: "Rows | None"  # without it, the model is reported on the validation data
    digests: Mapping[str, str]  # of each part of the data, by its name in a message
    notes: Sequence[str] = ()  # what a reader of the scores should know about these rows
    files: Mapping[str, str] = field(default_factory=dict)  # texts for the run's folder, by name
    pooled: "Rows | None" = None  # all the silos' rows, which only a simulation has


def load_trainer(settings: Settings, task: TaskSpec) -> "Trainer":
    from fmfl_flower.training.trainer import Trainer

    require_tracker(settings.track)
    model, train = earlier.model_settings(settings, task), with_recipe(settings, task).train
    return Trainer(model, train, task, rounds=settings.rounds)


@dataclass(kw_only=True)
class Server:
    """Without `artefacts` it writes only the books and the settings, and compares no models."""

    grid: Grid
    settings: Settings
    out: Path
    trainer: "Trainer"
    data: ServerData
    names: Names
    enrolments: Mapping[str, Enrolment]
    resume: bool
    # Times the audits. None keeps that secret, as a deployment must.
    seed: int | None
    standing_orders: bool = True
    timeout: float = 3600
    artefacts: bool = True
    on_note: Callable[[str], None] = lambda note: None
    on_round: Callable[[Round], None] | None = None
    silo_memory: SiloMemory | None = None

    def __post_init__(self) -> None:
        data, trainer = self.data, self.trainer
        settings = _resolved(with_recipe(self.settings, data.task), trainer)
        self.settings = settings = with_balance(settings, data.validation.labels)
        self._plan = plan_for(settings, data.task)
        self._validation = Scorer(data.validation, trainer)
        self._test = self._validation if data.test is None else Scorer(data.test, trainer)
        self._untuned = trainer.initial_adapter(settings.seed)
        self._earlier, self._notes = None, list(data.notes)
        if settings.start_from:
            self._earlier, notes = earlier.earlier_adapter(Path(settings.start_from), trainer)
            self._notes += notes
        self._aggregator = Aggregator(
            settings,
            self._plan,
            trainer,
            self.names,
            validation=self._validation,
            untuned=self._untuned,
            earlier=self._earlier,
        )
        self._stash = Stash(self.out)
        self._strategy = IncentiveStrategy(
            self._aggregator,
            validation=self._validation.as_validation(),
            mechanism=settings.mechanism.build(),
            out=self.out,
            names=self.names,
            enrolments=self.enrolments,
            resume=self.resume,
            seed=self.seed,
            standing_orders=self.standing_orders,
            settings=self._record(),
            shield=True,
            keep_state=False,  # the stash has it
            keep_best=settings.keep == "best",
            selection_loss=lambda model: self._validation.selection_loss(unpack(model)),
            selection_noise=self._validation.selection_noise,
            stop=lambda: convergence.reason_to_stop(self._federation.losses, settings),
            test=self._before_commit,
            on_round=self._after_commit,
            outcome=self._outcome if self.artefacts else None,
        )
        self._federation: Federation = self._strategy.federation

    def run(self) -> Summary:
        """Run the federation on the grid, and write its books, adapter and report."""
        settings, federation = self.settings, self._federation
        with federation.ledger, lasting_reputation(settings.reputation, federation.mechanism):
            require_same_inputs(self._inputs(), self.out)
            # Beginning refuses a resume with other settings, so nothing is written before it.
            federation.planned_rounds = settings.rounds
            federation.begin({"adapter": self._untuned})
            for name, text in {SETTINGS: to_toml(_shareable(settings)), **self.data.files}.items():
                replace_file(self.out / name, text)
            if completed := federation.memory.completed:
                self._restore(completed)
            if quote := settings.mechanism.quote(len(self.enrolments)):
                self.on_note(quote)
            self._progress = Progress(settings.rounds)
            with tracking(settings.track, self.out) as self._log:
                start = pack(self._untuned)
                result = self._strategy.start(self.grid, start, settings.rounds, self.timeout)
        if self.artefacts:
            _write_artefacts(self.out, self.trainer, unpack(result.arrays))
        return federation.ledger.summary()

    def _inputs(self) -> dict[str, str]:
        if self._earlier is None:
            return dict(self.data.digests)
        return {**self.data.digests, "start_from": xxhash.xxh128_hexdigest(self._earlier.data)}

    def _record(self) -> dict[str, Any]:
        record = self.settings.model_dump(mode="json", exclude=OFF_THE_RECORD)
        if self.settings.data.silos:
            del record["data"]["path"]  # the demo's, and unused
        task = self.data.task.model_dump(mode="json")
        return record | {"task": task, "inputs": self._inputs(), "libraries": library_versions()}

    def _before_commit(self, model: ArrayRecord, round_number: int, last: bool) -> dict[str, float]:
        """Save the round's state, and return its test scores if they are due."""
        memories = self.silo_memory.save() if self.silo_memory else {}
        if self.artefacts:
            silos = {name: np.frombuffer(memory, np.uint8) for name, memory in memories.items()}
            self._stash.save(round_number, {**self._aggregator.state(), SILOS: silos})
        due = last or (round_number - 1) % self._rounds_between_tests() == 0
        return self._test.figures(unpack(model)) if due else {}

    def _after_commit(self, entry: Round) -> None:
        self._stash.keep_only(entry.round)
        validation = self._validation.figures(self._federation.model["adapter"])
        self.on_note(self._progress.line(entry, validation))
        for rows, figures in (("validation", validation), ("test", entry.metrics)):
            self._log({f"{rows}/{name}": value for name, value in figures.items()}, entry.round)
        if self.on_round:
            self.on_round(entry)

    def _restore(self, round_number: int) -> None:
        state = self._stash.load(round_number)
        self._aggregator.restore(state)
        if self.silo_memory:
            self.silo_memory.restore({name: part.tobytes() for name, part in state[SILOS].items()})

    def _rounds_between_tests(self) -> int:
        rows, silos = len(self._test.shard), self.enrolments.values()
        held = sum(silo.size or rows for silo in silos)
        examples = examples_a_round(self.settings, silos=len(silos), rows=held)
        return rounds_between_tests(self.settings, rows=rows, examples=examples)

    def _outcome(self) -> Outcome:
        federation, wanted = self._federation, self.settings.compare
        halvings = self._aggregator.halvings
        comparison = Comparison(self._test, self.trainer, self._plan, untuned=self._untuned)
        comparison.add_final(federation.final_model["adapter"])
        if self._earlier is not None:
            comparison.add_earlier(self._earlier)
        if wanted.alone:
            self.on_note("Each silo now trains a model alone, to show what it gained.")
            # A real silo that declined the run, or has left it, is not asked for more work.
            asked = federation.accounts if self.silo_memory else federation.entitled()
            silos = {node: name for node, name in self.names(self.grid).items() if name in asked}
            comparison.add_alone(self.grid, silos, federation, timeout=self.timeout)
        if wanted.pooled and self.data.pooled is not None:
            self.on_note("One model now trains on all the silos' data.")
            comparison.add_pooled(self.data.pooled, federation)
        notes = [*convergence.remarks(federation.losses, halvings=halvings), *self._notes]
        if self.settings.keep == "best":
            notes += convergence.choice(federation.losses, kept=federation.final_round)
        return comparison.outcome(round_number=federation.final_round, notes=notes)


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


def _shareable(settings: Settings) -> Settings:
    """A run's folder gets handed to others, and an RPC address may hold a token."""
    reputation = settings.reputation.model_copy(update={"rpc": None})
    return settings.model_copy(update={"reputation": reputation})


def _write_artefacts(out: Path, trainer: "Trainer", adapter: Vector) -> None:
    from fmfl_flower.report import write_report

    # Under its final name an adapter is always whole.
    draft, final = out / ".adapter", out / "adapter"
    trainer.save(adapter, draft)
    shutil.rmtree(final, ignore_errors=True)
    draft.rename(final)
    write_report(out)
