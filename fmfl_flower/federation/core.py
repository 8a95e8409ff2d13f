"""A federation's lasting state and its books. `rounds.py` takes it through one round."""

import hashlib
import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, JsonValue, ValidationError

from fmfl_flower.errors import FmflError
from fmfl_flower.federation.accounts import Account
from fmfl_flower.federation.checkpoint import StartingConditions
from fmfl_flower.federation.models import Layout, Model, serialise
from fmfl_flower.federation.notices import Cargo, Notice
from fmfl_flower.federation.setup import Setup
from fmfl_flower.federation.turns import finite
from fmfl_flower.federation.validation import ValidationReferee
from fmfl_flower.ledger.book import Ledger
from fmfl_flower.ledger.chain import digest
from fmfl_flower.ledger.outcome import Outcome
from fmfl_flower.ledger.records import Closing, Enrolment, Line, Offer, Opening, Round
from fmfl_flower.mechanism import progress
from fmfl_flower.mechanism.protocol import Mechanism
from fmfl_flower.mechanism.registry import BUILT_IN
from fmfl_flower.mechanism.verified import Verified

UNENROLLED = Enrolment()


class Memory(BaseModel, ser_json_inf_nan="constants", defer_build=True):
    """All that is saved with a round, besides the model and the mechanism's own state."""

    version: Literal[1] = 1
    completed: int = 0
    accounts: dict[str, Account] = Field(default_factory=dict)
    starting: StartingConditions = Field(default_factory=StartingConditions)
    adjustments_read: int = 0
    # On the validation data: of the starting model, then after each round.
    losses: list[float] = Field(default_factory=list)
    best_loss: float = math.inf
    best_round: int | None = None  # None while the latest model is the one to keep
    starting_loss: float = math.nan  # from which progress counts
    steps: int = 0  # the rounds in which the model moved


class Federation:
    """`present` gives a model the form in which the project's own callables expect it."""

    start: Model
    model: Model
    final_model: Model  # the one to deliver if the run ends now
    layout: Layout

    def __init__(self, setup: Setup, present: Callable[[Model], Any]) -> None:
        self.setup = setup
        self.present = present
        self.mechanism = setup.mechanism or Verified()
        if not isinstance(self.mechanism, Mechanism):
            raise FmflError(
                f"mechanism= takes an object such as Verified(), not {self.mechanism!r}"
            )
        self.mechanism.start_run()
        self.gated = self.mechanism.gated and not setup.observe
        self.memory = Memory()
        self.ledger = Ledger(setup.out, resume=setup.resume)
        if self.ledger.opening:
            self.mechanism.resume_under(self.ledger.opening.terms)
        self.tariff = self.mechanism.tariff
        self.evaluated: Set[str] = set()  # the silos that have shown they hold the latest model
        self.planned_rounds: int | None = None
        self.begun = False
        self.strategy_state = b""  # saved with each round, and not read here
        self._resumed = False  # and has held no round since
        self._referee: ValidationReferee | None = None
        self._outcome: Outcome | None = None

    def begin(self, model: Model) -> None:
        """Put the terms on record, or take up an earlier run after its last whole round."""
        self.start = self.model = self.final_model = model
        self.layout = Layout(model)
        self.start_referee = self.referee(model)
        if self.start_referee:
            # A faulty `Validation` fails here, before it can use up the folder.
            self.memory.losses = [self._loss_of(model, self.start_referee)]
            if self.tariff:
                self.memory.starting_loss = progress.starting_loss(self.start_referee)
        stored = serialise(model)
        opening = Opening(
            mechanism=_recorded_name(self.mechanism),
            terms=_recorded_terms(self.mechanism, self.ledger.opening),
            tariff=self.tariff,
            observe=self.setup.observe,
            start_hash=digest(stored),
            enrolments=dict(self.setup.enrolments),
            settings=dict(self.setup.settings),
        )
        self.ledger.begin(opening, stored)
        if checkpoint := self.ledger.checkpoint():
            self.start = self.layout.restore(checkpoint.start)
            self.start_referee = self.referee(self.start)
            self.model = self.final_model = self.layout.restore(checkpoint.model)
            memory, state, *rest = checkpoint.state.split(b"\n", 2)
            self.strategy_state = b"".join(rest)
            self.memory = Memory.model_validate_json(memory)
            self.mechanism.state = self.mechanism.state.model_validate_json(state)
            if checkpoint.best and self.memory.best_round:
                self.final_model = self.layout.restore(checkpoint.best)
            self._resumed = True
        if self.planned_rounds is not None and self.planned_rounds < self.memory.completed:
            raise FmflError(
                f"cannot resume with {self.planned_rounds} rounds: "
                f"the run already has {self.memory.completed}"
            )
        self.begun = True

    @property
    def accounts(self) -> dict[str, Account]:
        return self.memory.accounts

    @property
    def losses(self) -> list[float]:
        """The validation losses so far. A run that an earlier release began lacks its first."""
        return self.memory.losses

    @property
    def final_round(self) -> int:
        return self.memory.best_round or self.memory.completed

    @property
    def keeps_latest(self) -> bool:
        return self.memory.best_round is None

    @property
    def early_end(self) -> str:
        """Why no further round can be held, or nothing."""
        if self.setup.stop and (reason := self.setup.stop()):
            return reason
        if not self.gated:
            return ""
        buyers = [a for a in self.accounts.values() if not a.suspended and not a.silent]
        if buyers and all(account.declined for account in buyers):
            return f"no silo gains any more: all declined round {self.memory.completed + 1}"
        return self.mechanism.conclusion()

    def is_last(self, round_number: int) -> bool:
        return round_number == self.planned_rounds or bool(self.early_end)

    def runs(self, round_number: int) -> bool:
        """Whether this round is still to be run: it is not in the ledger, and the run goes on."""
        return round_number > self.memory.completed and not self.early_end

    @property
    def enrolments(self) -> Mapping[str, Enrolment]:
        """Those on record hold in a resumed run, even if it was not given them again."""
        recorded = self.ledger.opening
        given: Any = self.setup.enrolments
        return ChainMap(given, recorded.enrolments if recorded else {})

    def require_known(self, connected: Set[str]) -> None:
        """Refuse to resume among strangers: they would be the same silos, charged again."""
        if not (self._resumed and self.gated and connected and self.accounts):
            return
        if connected.isdisjoint({*self.accounts, *self.enrolments}):
            raise FmflError(
                f"Cannot resume the run in {self.setup.out}: its books know silos such as "
                f"{min(self.accounts)!r}, and the nodes now have other names, such as "
                f"{min(connected)!r}. Each would pay again. Pass `names=` to give every node the "
                "name that it has in the books, or start a new run."
            )
        self._resumed = False

    def open_account(self, name: str) -> None:
        enrolment = self.enrolments.get(name, UNENROLLED)
        self.accounts[name] = Account(
            size=enrolment.size,
            key=enrolment.key,
            answers_offers=not self.setup.standing_orders or enrolment.key is not None,
        )
        if enrolment.suspended_because:
            self.set_standing(name, suspended=True, reason=enrolment.suspended_because)

    def follow_operator(self) -> None:
        """Act on the reinstatements that the operator has entered since the last round."""
        for adjustment in self.ledger.adjustments(self.memory.adjustments_read):
            self.memory.adjustments_read += 1
            if adjustment.kind == "reinstatement" and adjustment.silo in self.accounts:
                reason = f"reinstated by the operator: {adjustment.reason}"
                self.set_standing(adjustment.silo, suspended=False, reason=reason)

    def rng(self, round_number: int) -> np.random.Generator:
        """Return a round's own generator, so that a resumed run draws what an unbroken one does."""
        seed = self.setup.seed
        secret = self.ledger.secret if seed is None else str(seed).encode()
        entropy = hashlib.sha256(b"%b/%d" % (secret, round_number)).digest()
        return np.random.default_rng(int.from_bytes(entropy))

    def referee(self, model: Model) -> ValidationReferee | None:
        validation = self.setup.validation
        if validation is None:
            return None
        if self._referee is None or not self._referee.judges(model):
            self._referee = ValidationReferee(validation, model, self.layout, self.present)
        return self._referee

    def notice(
        self, name: str, round_number: int, cargo: Cargo, *, bought: Offer | None = None
    ) -> Notice:
        account = self.accounts[name]
        return Notice(
            run=self.ledger.run_id,
            operator_key=self.ledger.public_key,
            silo=name,
            round=round_number,
            cargo=cargo,
            bought=bought,
            offer=account.offer,
            asks=self.mechanism.asks,
            receipt=self.ledger.receipt(name) if account.answers_offers else None,
        )

    def commit(
        self, round_number: int, model: Model, lines: list[Line], *, cost: int, note: str
    ) -> Round:
        """Write the round, the standings and the new model in one atomic step."""
        stored = serialise(model)
        set_aside = self._judge(model, round_number)
        entry = Round(
            round=round_number,
            model_hash=digest(stored),
            cost=cost,
            revenue=sum(p.amount for line in lines for p in line.postings if not p.held),
            metrics=self._score(model, round_number),
            note=note,
            progress=self._progress(model, round_number) if self.tariff else None,
            best_hash=digest(set_aside) if set_aside else None,
            lines=tuple(lines),
        )
        self.model, self.evaluated = model, set()
        self.memory.completed = round_number
        state = b""
        if self.setup.out is not None:
            parts = [p.model_dump_json().encode() for p in (self.memory, self.mechanism.state)]
            state = b"\n".join(filter(None, [*parts, self.strategy_state]))
        self.ledger.commit(entry, state=state, model=stored, best=set_aside)
        if self.setup.on_round:
            self.setup.on_round(entry)
        return entry

    def entitled(self) -> list[str]:
        """Return the silos to which the final model is due: paid up, and in good standing.

        Under a tariff it is charged for, and so due to those that agreed to the last offer.
        """
        if self.tariff and self.gated:
            return sorted(n for n, a in self.accounts.items() if a.takes_final)
        return [
            name
            for name, account in sorted(self.accounts.items())
            if not self.gated or account.deserves_final_model(self.memory.completed)
        ]

    def last_notices(self) -> dict[str, Notice]:
        """Return each silo's closing notice, with its receipt."""
        if self.setup.outcome:
            self._outcome = self.setup.outcome()
        # Under a tariff the others get their receipt with their bill.
        cargoes = dict.fromkeys(() if self.tariff else self.accounts, Cargo.NOTHING)
        cargoes |= dict.fromkeys(self.entitled(), Cargo.FINAL)
        return self._closing_notices(cargoes, last=self.tariff is None)

    def bills(self) -> dict[str, Notice]:
        """Return, once the books are settled, the notices whose receipts hold the bills."""
        readers = [name for name, account in self.accounts.items() if account.answers_offers]
        cargoes = dict.fromkeys(readers if self.tariff else (), Cargo.NOTHING)
        return self._closing_notices(cargoes, last=True)

    def finish(self, reached: Set[str]) -> None:
        """Close the run. `reached` are the silos that answered the last message to them."""
        completed = self.memory.completed
        reason = f"reached the last round, {completed}"
        if self.early_end and completed != self.planned_rounds:
            reason = self.early_end
        # A finished run is resumed to deliver again, and what was delivered before stays so.
        served = {*reached, *(self.ledger.closing.delivered_to if self.ledger.closing else ())}
        entitled = self.entitled()
        self.ledger.finish(
            Closing(
                stopped_because=reason,
                delivered_to=tuple(name for name in entitled if name in served),
                undelivered=tuple(name for name in entitled if name not in served),
                final_round=self.memory.best_round,
                progress=self.ledger.progress(self.final_round) if self.tariff else None,
                outcome=self._outcome,
            )
        )

    def _closing_notices(self, cargoes: Mapping[str, Cargo], *, last: bool) -> dict[str, Notice]:
        closing = {"offer": None, "closing": last}
        return {
            name: self.notice(name, self.memory.completed, cargo).model_copy(update=closing)
            for name, cargo in cargoes.items()
            if not self.setup.observe and not self.accounts[name].silent
        }

    def _judge(self, model: Model, round_number: int) -> bytes:
        """Note a round's model. If it displaces a better one, return that one for the ledger."""
        memory, referee = self.memory, self.referee(model)
        loss = self._loss_of(model, referee) if referee else math.inf
        if referee:
            memory.losses.append(loss)
        lowest = memory.best_loss = min(memory.best_loss, loss)
        if not self.setup.keep_best or loss <= lowest + self.setup.selection_noise(lowest):
            self.final_model, memory.best_round = model, None
        elif memory.best_round is None:
            memory.best_round = round_number - 1
            return serialise(self.final_model)
        return b""

    def _progress(self, model: Model, round_number: int) -> float:
        if all(np.array_equal(model[key], self.model[key]) for key in model):
            return self.ledger.progress(round_number - 1)
        self.memory.steps += 1
        if (referee := self.referee(model)) is None:
            return progress.assumed_progress(self.memory.steps)
        loss = progress.calibrated_loss(referee)
        return progress.progress(loss, starting=self.memory.starting_loss)

    def _loss_of(self, model: Model, referee: ValidationReferee) -> float:
        own = self.setup.selection_loss
        loss = own(self.present(model)) if own else referee.loss()
        return loss if math.isfinite(loss) else math.inf

    def _score(self, model: Model, round_number: int) -> dict[str, float]:
        if self.setup.test:
            last = self.is_last(round_number)
            return finite(self.setup.test(self.present(model), round_number, last))
        referee = self.referee(model)
        return finite(referee.metrics()) if referee else {}

    def set_standing(self, name: str, *, suspended: bool, reason: str) -> None:
        self.accounts[name].suspended = suspended
        self.accounts[name].verdict = reason
        self.mechanism.set_standing(name, suspended=suspended, reason=reason)


def _recorded_terms(mechanism: Mechanism, earlier: Opening | None) -> dict[str, JsonValue]:
    """An earlier release's record lacks later terms. It stands if it reads as the same terms."""
    terms = mechanism.terms.model_dump(mode="json")
    if earlier:
        with suppress(ValidationError):
            if mechanism.terms.model_validate(earlier.terms).model_dump(mode="json") == terms:
                return earlier.terms
    return terms


def _recorded_name(mechanism: Mechanism) -> str:
    """A subclass may price otherwise, so it must not be verified by its parent's rule."""
    own_rule = BUILT_IN.get(mechanism.name, type(mechanism)) is type(mechanism)
    return mechanism.name if own_rule else f"{mechanism.name} (modified)"
