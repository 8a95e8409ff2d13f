"""Taking a wrapped strategy through the federation's rounds. The two faces only translate."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Set
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from fmfl_flower.errors import FmflError
from fmfl_flower.federation.core import Federation
from fmfl_flower.federation.models import Model, deserialise, length
from fmfl_flower.federation.notices import Notice
from fmfl_flower.federation.replies import FormCheck, Needs, RawReply, SoundReply, conform
from fmfl_flower.federation.rounds import Dispatch, Instruction, OpenRound
from fmfl_flower.strategy import refusals
from fmfl_flower.strategy.inner import expecting, needs_of
from fmfl_flower.strategy.packing import pack, unpack
from fmfl_flower.strategy.round_log import log, log_round
from fmfl_flower.strategy.state import StrategyState

Encoded = Mapping[str, bytes]
Sound = Mapping[str, SoundReply]
Outcome = TypeVar("Outcome")
# Sends closing notices, given who holds the final model, and returns who answered.
Deliver = Callable[[Mapping[str, Notice], Set[str]], Set[str]]
STATE_VERSION = 1
SECOND_RUN = (
    "This strategy object has held a run already, and its books belong to that run. Make a new "
    "one, with resume=True if it is to go on from there."
)


class Driver:
    """`train_hook` names the strategy's method that aggregates updates."""

    def __init__(self, strategy: Any, federation: Federation, *, train_hook: str) -> None:
        self._strategy, self._federation, self._setup = strategy, federation, federation.setup
        self._needs, evaluation_needs = (
            Needs.ALL if self._setup.shield else needs_of(strategy, hook)
            for hook in (train_hook, "aggregate_evaluate")
        )
        self._train_hook = train_hook
        self._check_evaluations = FormCheck({}, evaluation_needs)
        self.round: OpenRound | None = None
        self.finished = False
        # The model as the strategy's loop holds it, which may lack arrays or have further ones.
        self.latest: Model = {}
        self._number = 0
        self._resumes = federation.ledger.checkpoint() is not None
        self._state: StrategyState | None = None
        self._saved: dict[str, Any] | None = None  # by an earlier process, and not yet restored
        self._initial: Model = {}
        self._suspended: Set[str] = set()
        self._reviewed = self._booked = False
        self._result: tuple[Model | None, str] | None = None  # until the round is booked

    @property
    def current(self) -> Model:
        """The latest model, with the starting model's arrays and no others."""
        return _whole(self.latest, self._federation.model)

    @property
    def final_model(self) -> Model:
        """The model to deliver, with the arrays that the loop's has."""
        final = self._federation.final_model
        return {key: final.get(key, array) for key, array in self.latest.items()}

    @property
    def idles(self) -> bool:
        """The loop idles through the rounds that a resumed or ended run does not hold."""
        return self.round is None and (self._number > 0 or self._resumes)

    def require_first_run(self) -> None:
        if self._number:
            raise FmflError(SECOND_RUN)

    def resume(self, initial: Encoded) -> Model | None:
        """Take up the run that the books hold, if any, and return its latest model."""
        if checkpoint := self._federation.ledger.checkpoint():
            saved = deserialise(checkpoint.model)
            self._begin({key: saved[key] for key in sorted(saved, key=int)})
            self._initial = refusals.readable_model(initial)
            return self.latest
        return None

    def begin(self, arrays: Encoded) -> None:
        if not self.latest:
            self._initial = refusals.readable_model(arrays)
            self._begin(self._initial)

    def runs(self, number: int, arrays: Encoded, config: MutableMapping[str, Any] | None) -> bool:
        """Move on to a round, and return whether it is to be held. If not, the loop idles."""
        self.begin(arrays)
        self.book()
        self._require_in_turn(number)
        self.round, self._number = None, number
        if self._state is None and self._setup.keep_state and self._setup.out is not None:
            self._state = StrategyState(self._strategy, config)
        if not self._federation.runs(number):
            return False
        if self._state and self._saved is not None:
            if lost := self._state.restore(self._saved, model=self.latest, initial=self._initial):
                log.warning("fmfl: the strategy's %s could not be restored", ", ".join(lost))
            self._saved = None
        return True

    def open(
        self,
        arrays: Encoded,
        *,
        connected: Set[str],
        unnamed: Set[str],
        chosen: Mapping[str, Instruction],
    ) -> OpenRound:
        federation, layout = self._federation, self._federation.layout
        self.latest = refusals.readable_model(arrays)
        for sent in (self.latest, *(i.arrays for i in chosen.values() if i.arrays is not None)):
            refusals.require_part_of_model(sent, layout)
        if self.latest.keys() != layout.shapes.keys():
            chosen = {n: Instruction(i.configs, i.arrays or self.latest) for n, i in chosen.items()}
        self._suspended = {name for name, a in federation.accounts.items() if a.suspended}
        self._reviewed = self._booked = False
        self._model, self._sample = self.current, len(chosen)
        self.round = OpenRound(
            federation,
            self._number,
            self._model,
            connected=connected,
            unnamed=unnamed,
            chosen=chosen,
            check=self._check,
        )
        return self.round

    def aggregate(
        self,
        replies: Mapping[str, RawReply],
        *,
        failures: int,
        rule: Callable[[Sound | None], Outcome],
        arrays_of: Callable[[Outcome], Encoded | None],
    ) -> tuple[Outcome | None, bool]:
        """Return what the strategy makes of the replies, and whether the model may become that.

        `rule` calls the strategy, with the replies to use or with None for all as they came.
        """
        assert self.round is not None
        admitted = self.round.review(replies)
        self._reviewed = True
        self._require_a_fit(admitted)
        outcome, note = None, ""
        try:
            outcome = self._apply(rule, admitted, failures=failures, arrays_of=arrays_of)
        except Exception as error:
            if not self._setup.shield:
                raise
            log.exception("The wrapped strategy could not aggregate; the model stays")
            note = f"the model stays: the wrapped strategy raised {error!r}"
        model = None
        if outcome is not None and (encoded := arrays_of(outcome)):
            model, note = self._usable(encoded)
        self._result, self.latest = (model, note), model or self.latest
        # A stranger's answer to its offer belongs in this round, and comes with the evaluation.
        if not self.round.strangers():
            self.book()
        return outcome, model is not None or self._setup.observe

    def introductions(self, evaluators: Set[str]) -> dict[str, Dispatch]:
        return self.round.introductions(evaluators) if self.round and self._result else {}

    def book(self) -> None:
        """Put the open round on record, unless it is there already."""
        if self.round is None or self._booked:
            return
        if not self._reviewed:
            if self.round.dispatches():
                raise FmflError(
                    f"Round {self._number} was configured, and {self._train_hook} was not called "
                    "for it. A loop or a server that aggregates by other means cannot be wrapped."
                )
            self.round.review({})
        (model, note), self._result, self._booked = self._result or (None, ""), None, True
        if self._state:
            self._federation.strategy_state = self._packed_state(self._state)
        entry = self.round.settle(model and _whole(model, self._model), note)
        self._model = self.current  # frees the model that the round set out from
        log_round(entry, suspended_before=self._suspended, observing=self._setup.observe)

    def aggregate_evaluations(
        self,
        replies: Mapping[str, RawReply],
        *,
        failures: int,
        rule: Callable[[Sound | None], Outcome],
    ) -> Outcome | None:
        self._federation.evaluated = set(replies)
        if self._setup.observe:
            return rule(None)
        sound, faults = self._check_evaluations(replies)
        return _patiently(rule, sound)[0] if sound or (failures and not faults) else None

    def finish(self, deliver: Deliver, *, evaluators: Set[str]) -> None:
        """Close the run. `evaluators` hold its latest model, and so may need no delivery."""
        federation, self.finished = self._federation, True
        with federation.ledger:
            self.book()
            holders = evaluators if federation.keeps_latest else set()
            federation.finish({*holders, *deliver(federation.last_notices(), holders)})
        if bills := federation.bills():
            deliver(bills, holders)

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """Leave a run that an exception stops with whole books, which another may take up."""
        try:
            yield
        except BaseException:
            with self._federation.ledger:
                if self._result:
                    self.book()
            if self._setup.out and self._federation.memory.completed and not self.finished:
                log.info("fmfl: resume the run, or close it with `fmfl settle %s`", self._setup.out)
            raise

    def _begin(self, model: Model) -> None:
        federation = self._federation
        if not federation.begun:
            refusals.require_weights(model)
            federation.begin(model)
        self._check = FormCheck(federation.layout.shapes, self._needs, federation.layout.masks)
        self.latest = federation.model
        if federation.memory.completed:
            stored = unpack(federation.strategy_state) if federation.strategy_state else {}
            if stored.get("version", STATE_VERSION) != STATE_VERSION:
                raise FmflError("cannot resume: a later fmfl-flower saved the strategy's state")
            self._saved = stored.get("changes", {})
            arrays = {**federation.model, **stored.get("further", {})}
            self.latest = {key: arrays[key] for key in stored.get("keys", arrays)}

    def _packed_state(self, state: StrategyState) -> bytes:
        further = {k: a for k, a in self.latest.items() if k not in self._federation.layout.shapes}
        model = {"keys": list(self.latest), "further": further}
        return pack({"version": STATE_VERSION, "changes": state.changes(), **model})

    def _require_in_turn(self, number: int) -> None:
        federation = self._federation
        if number == 1:
            self.require_first_run()
        if number <= self._number or (number > federation.memory.completed + 1 and self._is_on()):
            raise FmflError(
                f"The loop asks for round {number}, and the books for round "
                f"{federation.memory.completed + 1}. Rounds must count up from 1."
            )
        if self.finished and self._is_on():
            raise FmflError(
                f"The loop asks for round {number}, but the books were closed after round "
                f"{federation.memory.completed}. Give the wrapper the server's number of rounds."
            )

    def _is_on(self) -> bool:
        return not self._federation.early_end

    def _require_a_fit(self, admitted: Sound) -> None:
        """Look at the first replies for signs that the project cannot be measured."""
        assert self.round is not None
        if self._setup.shield or self._setup.observe:
            return
        faults = self.round.faults
        if faults and not self._check.has_seen_a_fit and self._number == 1:
            raise refusals.unreadable_replies(next(iter(faults.values())))
        if self._number == 2 and self._setup.replies == "models" and admitted:
            near_zero = [_is_nearer_zero(reply.model, self._model) for reply in admitted.values()]
            if all(near_zero):
                log.warning(
                    "fmfl: the replies look like updates, not models. If they are, the silos are "
                    'valued wrongly until you pass replies="updates" or replies="gradients".'
                )

    def _apply(
        self,
        rule: Callable[[Sound | None], Outcome],
        admitted: Sound,
        *,
        failures: int,
        arrays_of: Callable[[Outcome], Encoded | None],
    ) -> Outcome | None:
        held = self.round
        assert held is not None
        if self._setup.observe:
            return rule(None)
        if not admitted and (held.faults or held.withheld or not failures):
            return None  # it would see a round that it never could without the wrapper

        def fitted(replies: Sound) -> Outcome:
            kept_out = self._sample - failures - len(replies)
            with expecting(self._strategy, replies=len(replies), kept_out=kept_out):
                return rule(replies)

        outcome, dropped = _patiently(fitted, admitted)
        for name, fault in dropped.items():
            held.turns[name].drop(fault)
        if held.withheld and not (arrays_of(outcome) or failures or dropped):
            # It may lack a quorum, so the silos whose updates are withheld count as unchanged.
            return fitted(dict(sorted({**admitted, **held.withheld}.items())))
        return outcome

    def _usable(self, encoded: Encoded) -> tuple[Model | None, str]:
        """Return the aggregate, or why the model stays."""
        layout = self._federation.layout
        if self._setup.observe:
            model = refusals.readable_model(encoded)
            refusals.require_part_of_model(model, layout)
            return model, ""
        # It may gain arrays at any time, and lose those that clients keep only on its first move.
        start = self._federation.start
        unmoved = all(np.array_equal(self._model[key], start[key]) for key in start)
        keys = encoded.keys() | (() if unmoved else self.latest.keys() & layout.shapes.keys())
        keys = keys if keys & layout.shapes.keys() and not self._setup.shield else set(start)
        check = FormCheck(layout.shapes, masks=layout.masks)
        sound, faults = check({"": RawReply(arrays=encoded, examples=1)}, {"": keys})
        if faults:
            log.warning("The model stays, as the aggregate is unusable: %s", faults[""])
            return None, f"the model stays, as the aggregate is unusable: {faults['']}"
        return sound[""].model, ""


def _whole(arrays: Model, earlier: Model) -> Model:
    """Return a model with the arrays of `earlier`. Those that `arrays` lacks stay as they were."""
    return {key: arrays.get(key, array) for key, array in earlier.items()}


def _patiently(rule: Callable[[Sound], Outcome], replies: Sound) -> tuple[Outcome, dict[str, str]]:
    """Apply a rule. If it raises on replies that differ in form, give it those that are alike.

    So no odd reply stops the run, and an exception that the strategy means still does.
    """
    try:
        return rule(replies), {}
    except Exception:
        alike, faults = conform(replies, Needs.ALL)
        if not alike or not (faults or any(alike[n].metrics != replies[n].metrics for n in alike)):
            raise
    return rule(alike), faults


def _is_nearer_zero(reply: Model, model: Model) -> bool:
    keys = [key for key in model if key in reply and model[key].dtype.kind == "f"]
    from_zero = np.linalg.norm([length(reply[key]) for key in keys])
    return bool(2 * from_zero < np.linalg.norm([length(reply[key] - model[key]) for key in keys]))
