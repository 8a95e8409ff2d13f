"""One round: screen and offer, then check and review, then settle."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property

from fmfl_flower.federation.accounts import Account, Configs
from fmfl_flower.federation.charges import charged
from fmfl_flower.federation.core import Federation
from fmfl_flower.federation.models import Model, length
from fmfl_flower.federation.notices import Cargo, Notice, read_response
from fmfl_flower.federation.offers import STANDING_ORDER, list_price_offer, make_offer, vetted
from fmfl_flower.federation.register import register
from fmfl_flower.federation.replies import Faults, FormCheck, RawReply, SoundReply
from fmfl_flower.federation.returners import returners, share_a_key
from fmfl_flower.federation.turns import (
    Turn,
    after_screening,
    before_screening,
)
from fmfl_flower.federation.updates import Updates
from fmfl_flower.ledger.records import Event, Line, Offer, Reply, Round
from fmfl_flower.mechanism.evidence import Evidence, Silo, Update
from fmfl_flower.mechanism.protocol import Action, Admission, Quote
from fmfl_flower.mechanism.terms import to_minor

LARGEST_COST = 1e12


@dataclass(frozen=True)
class Instruction:
    """What the inner strategy meant for one silo. `arrays` is None where it is the whole model."""

    configs: Configs
    arrays: Model | None = None


@dataclass(frozen=True)
class Dispatch:
    """What one silo is sent. With the starting checkpoint come its `model` and `configs`."""

    notice: Notice
    model: Model | None = None
    configs: Configs | None = None


class OpenRound:
    """A round takes these steps, in order.

    1. Send `audits`, if there are any, in an exchange of their own, and `take_audits`.
    2. Send `dispatches()`, `review` the replies, and aggregate those that it returns.
    3. Before an evaluation, send its `introductions` and `take_introductions`.
    4. `settle`.

    `chosen` holds the silos that the inner strategy sampled. `unnamed` are the connected silos
    that are known only by a node id.
    """

    def __init__(
        self,
        federation: Federation,
        number: int,
        model: Model,
        *,
        connected: Set[str],
        unnamed: Set[str],
        chosen: Mapping[str, Instruction],
        check: FormCheck,
    ) -> None:
        federation.require_known(connected)
        self.number = number
        self._federation = federation
        self._mechanism = federation.mechanism
        self._tariff = federation.tariff
        # One list price covers every model, so a silo can accept it and be served at once.
        self._joins_at_once = federation.gated and self._tariff is not None
        self._model, self._chosen, self._check = model, chosen, check
        self._updates = Updates(federation.layout, federation.setup.replies)
        self._rng = federation.rng(number)
        self._starting = federation.memory.starting
        self._starting.note_configs([instruction.configs for instruction in chosen.values()])

        newcomers = sorted(connected - federation.accounts.keys())
        self._newcomers, self._unnamed, self._connected = newcomers, unnamed, connected
        for name in newcomers:
            federation.open_account(name)
        federation.follow_operator()
        self.turns = self._screen(connected, chosen.keys())
        if federation.gated and number > 1:
            self._charge(newcomers)
        self._offer()
        for name, turn in self.turns.items():
            if turn.event is Event.FIRST_CONTACT:
                turn.account.first_configs = self._starting.own_part(chosen[name].configs)
        self.audits = {
            name: self._audit(turn)
            for name, turn in self.turns.items()
            if turn.audited_too or turn.may_join
        }
        self._answers: dict[str, Update] = {}
        self._audit_faults: dict[str, str] = {}
        self._unserved: dict[str, RawReply] = {}  # the answers of those that could have joined
        self.faults: dict[str, str] = {}
        self.withheld: dict[str, SoundReply] = {}  # each as it would be with no update in it

    def take_audits(self, replies: Mapping[str, RawReply]) -> None:
        """Measure the answers to `audits`. They go to the mechanism, and never into the model."""
        asked = {name: replies[name] for name in self.audits if name in replies}
        sound, faults = self._checked(asked)
        for name, dispatch in self.audits.items():
            turn = self.turns[name]
            if turn.may_join and name in asked:
                self._take_answer(turn, asked[name], in_good_order=name in sound)
                if not (name in sound and turn.account.accepted):
                    self._unserved[name] = asked[name]
                    continue
                turn.receive(sound[name], None)
                turn.join()
            if name in sound and dispatch.model:
                self._answers[name] = self._updates.measure(sound[name], dispatch.model)
            elif name in faults:
                self._audit_faults[name] = faults[name]
        self.audits = {}

    def dispatches(self) -> dict[str, Dispatch]:
        """Return the round's own messages."""
        return {
            name: self._dispatch(turn)
            for name, turn in self.turns.items()
            if self._gets_message(turn) and not self.failed_to_join(name)
        }

    def is_working(self, name: str) -> bool:
        """Whether the strategy may expect a silo's update, and so should hear if it fails."""
        turn = self.turns.get(name)
        return turn is not None and self._is_live(turn)

    def failed_to_join(self, name: str) -> bool:
        """Whether the strategy lacks a silo's update because it did not answer the start."""
        turn = self.turns.get(name)
        return turn is not None and turn.may_join and turn.event is not Event.SERVED

    def review(self, replies: Mapping[str, RawReply]) -> dict[str, SoundReply]:
        """Measure the replies, and return those to aggregate, bounded and sorted by name."""
        replies = {**replies, **self._unserved}
        for name, turn in self.turns.items():
            if self._is_due_to_answer(turn):
                turn.account.silent = name not in replies
            if name in replies and not turn.may_join:
                self._take_answer(turn, replies[name])
        trainers = [n for n, turn in self.turns.items() if turn.cargo is not Cargo.NOTHING]
        sound, self.faults = self._checked({n: replies[n] for n in trainers if n in replies})
        for name in trainers:
            self.turns[name].receive(sound.get(name), self.faults.get(name))
        self._place_standing_orders()
        evidence = self._evidence(sound, self.faults)
        for name, assessment in self._mechanism.review(evidence, self._rng).items():
            self.turns[name].assess(assessment)
        admitted: dict[str, SoundReply] = {}
        for name, update in evidence.live.items():
            turn = self.turns[name]
            reply = self._bound(turn, sound[name], update, evidence.silos[name])
            (admitted if turn.admitted else self.withheld)[name] = reply
        return admitted

    def strangers(self) -> list[str]:
        """Return the silos that have been made an offer, and have never had a message with one."""
        return [
            name
            for name, turn in self.turns.items()
            if self._joins_at_once and turn.event is Event.IDLE and turn.account.offer
            if not (turn.account.answer or turn.account.answers_offers)
        ]

    def introductions(self, evaluators: Set[str]) -> dict[str, Dispatch]:
        """Return the offers that strangers must accept before they may evaluate the model."""
        federation = self._federation
        return {
            name: Dispatch(federation.notice(name, self.number, Cargo.START), federation.start)
            for name in self.strangers()
            if name in evaluators
        }

    def take_introductions(self, replies: Mapping[str, RawReply]) -> None:
        for name in replies.keys() & set(self.strangers()):
            self.turns[name].account.introduced = True
            self._take_answer(self.turns[name], replies[name], in_good_order=True)

    def settle(self, model: Model | None, note: str = "") -> Round:
        """Book the round. `model` is the aggregate, or None if the model stays."""
        federation = self._federation
        if model is None:
            model = self._model
            note = note or "no update was aggregated, so the model stays"
            for turn in self.turns.values():
                turn.withhold()
        step = federation.layout.difference(model, self._model)
        xi = 0 if self._tariff else self._mechanism.terms.xi
        cost = to_minor(min(LARGEST_COST, xi * length(step) ** 2))
        self._mechanism.settle(step, cost)
        fee = self._mechanism.catch_up()
        if federation.gated and self.number > 1:
            self._recognise_returners(fee)
            for turn in self.turns.values():
                if turn.forfeits_presence:
                    turn.miss()
        lines = [self._line(turn, fee) for turn in self.turns.values()]
        # The face keeps this round for its evaluation, which needs none of the models in it.
        self._answers, self._unserved, self._chosen, self.withheld = {}, {}, {}, {}
        self._model = model
        self.__dict__.pop("_perturbed_start", None)
        return federation.commit(self.number, model, lines, cost=cost, note=note)

    def may_evaluate(self, name: str) -> bool:
        """Whether a silo may see this round's model: it has bought it and is in good standing."""
        turn = self.turns.get(name)
        if turn is None or not self._federation.gated:
            return not self._federation.gated
        account = turn.account
        if self._tariff:
            # It is the next round's offer that covers this model.
            rested = turn.event is Event.IDLE and not account.silent
            return account.accepted and (turn.admitted or rested) and not account.suspended
        # Round 1 costs nothing, so there it is enough to have taken part and accepted round 2.
        bought = account.accepted if self.number == 1 else turn.event is Event.SERVED
        return bought and turn.reply is Reply.AGGREGATED and not account.suspended

    def _line(self, turn: Turn, fee: int) -> Line:
        line, federation = turn.line(self.number, catch_up_fee=fee), self._federation
        if self._tariff is None:
            return line
        return charged(
            line,
            turn,
            federation.ledger.account(turn.name),
            tariff=self._tariff,
            progress=federation.ledger.progress(self.number - 1),
            evaluated=federation.gated and turn.name in federation.evaluated,
            round_number=self.number,
        )

    def _register(self) -> dict[str, Silo]:
        return register(self._federation.accounts, self._federation.enrolments)

    def _screen(self, connected: Set[str], chosen: Set[str]) -> dict[str, Turn]:
        silos, accounts = self._register(), self._federation.accounts
        outcomes = {
            name: before_screening(
                accounts[name],
                connected=name in connected,
                chosen=name in chosen,
                gated=self._federation.gated,
            )
            for name in silos
        }
        may_join = self._joins_at_once and self.number > 1
        candidates = [
            silos[name]
            for name, outcome in outcomes.items()
            if outcome is None or (may_join and outcome[0] is Event.FIRST_CONTACT)
        ]
        admissions = (
            self._mechanism.screen(self.number, candidates, self._rng) if candidates else {}
        )
        turns = {}
        for name, outcome in outcomes.items():
            account, admission = accounts[name], admissions.get(name, Admission())
            event, reason = outcome or after_screening(account, admission)
            audited = admission.audit and event is Event.SERVED
            welcome = may_join and admission.action is Action.SERVE and not account.suspended
            joins = welcome and event.sends_start
            turns[name] = Turn(name, account, event, [reason], audited_too=audited, may_join=joins)
        return turns

    def _charge(self, newcomers: list[str]) -> None:
        for name in newcomers:
            # Round 1 was free to all, and this one is its first contact.
            self.turns[name].miss(self.number - 2)
        for turn in self.turns.values():
            if turn.event is Event.SERVED:
                turn.buy()
            elif turn.event.misses_round:
                turn.miss()

    def _recognise_returners(self, fee: int) -> None:
        """Spare a node that is back under another name the rounds that it has had already."""
        for name, earlier in returners(self.turns, self._newcomers, self._unnamed):
            turn = self.turns[name]
            earlier.account.replaced = True
            if self._tariff:
                turn.take_over(earlier)
                self._mechanism.carry_over(earlier.name, name)
            else:
                turn.excuse(self.number - 2 - (earlier.account.missed - earlier.missed), fee=fee)
            if earlier.account.suspended and share_a_key(turn, earlier):
                self._federation.set_standing(name, suspended=True, reason=earlier.account.verdict)

    def _offer(self) -> None:
        """Make the next round's offers. They ride on this round's messages, to save a trip."""
        eligible = [
            silo
            for silo in self._register().values()
            if self._mechanism.gated and self._may_be_quoted(self.turns[silo.name])
        ]
        quotes = self._mechanism.quote(self.number + 1, eligible, self._rng) if eligible else {}
        for name, turn in self.turns.items():
            account, quote = turn.account, quotes.get(name)
            account.offer = account.answer = None
            if quote:
                account.offer = self._offer_for(account, quote, members=len(quotes))

    def _may_be_quoted(self, turn: Turn) -> bool:
        # A list price needs no measurement, and a silo that was never sampled may have to evaluate.
        waiting = self._joins_at_once and turn.event is Event.IDLE and not turn.account.suspended
        return waiting or turn.may_be_quoted

    def _offer_for(self, account: Account, quote: Quote, *, members: int) -> Offer:
        if self._tariff is None:
            return make_offer(self._mechanism, quote, account, self.number + 1)
        offer = list_price_offer(
            self._tariff,
            currency=self._mechanism.terms.currency,
            members=members,
            round_number=self.number + 1,
            planned_rounds=self._federation.planned_rounds,
        )
        return offer.model_copy(update={"missed": account.missed, "effort": quote.effort})

    def _gets_message(self, turn: Turn) -> bool:
        # A client that knows nothing of offers would fail on a message without arrays.
        reads_offers = self._federation.gated and turn.account.answers_offers
        return turn.cargo is not Cargo.NOTHING or (reads_offers and turn.name in self._connected)

    def _is_live(self, turn: Turn) -> bool:
        """In round 1 the starting checkpoint is the current model."""
        return turn.cargo is Cargo.CURRENT or (turn.cargo is Cargo.START and self.number == 1)

    def _dispatch(self, turn: Turn) -> Dispatch:
        notice = self._federation.notice(turn.name, self.number, turn.cargo, bought=turn.bought)
        if turn.may_join:
            return Dispatch(notice.model_copy(update={"offer": None}))  # it has just accepted it
        if turn.cargo is not Cargo.START or self.number == 1:
            return Dispatch(notice)
        return Dispatch(notice, self._sent(turn), self._first_configs(turn))

    def _audit(self, turn: Turn) -> Dispatch:
        notice = self._federation.notice(turn.name, self.number, Cargo.START)
        if turn.may_join:
            return Dispatch(notice, self._sent(turn), self._first_configs(turn))
        # The offer and the receipt go with the round's own message.
        notice = notice.model_copy(update={"offer": None, "receipt": None})
        return Dispatch(notice, self._perturbed_start, self._first_configs(turn))

    def _first_configs(self, turn: Turn) -> Configs | None:
        own = turn.account.first_configs
        return own and self._starting.configs_for(own)

    def _sent(self, turn: Turn) -> Model:
        if self._is_live(turn):
            return {**self._model, **(self._chosen[turn.name].arrays or {})}
        return self._perturbed_start if turn.event is Event.AUDITED else self._federation.start

    @cached_property
    def _perturbed_start(self) -> Model:
        return self._starting.perturb(self._federation.start, self._federation.layout, self._rng)

    def _checked(self, replies: Mapping[str, RawReply]) -> tuple[dict[str, SoundReply], Faults]:
        sent = {name: own.keys() for name in replies if (own := self._chosen[name].arrays)}
        return self._check(replies, sent)

    def _is_due_to_answer(self, turn: Turn) -> bool:
        return self._gets_message(turn) or turn.event is Event.ABSENT

    def _take_answer(self, turn: Turn, reply: RawReply, *, in_good_order: bool = False) -> None:
        """A reply that is `in_good_order` and ignores the offer places a standing order now."""
        account = turn.account
        if reply.response is None and not account.answers_offers:
            account.answer = STANDING_ORDER if in_good_order and account.offer else None
            return
        account.answers_offers = True
        response = read_response(reply.response)
        account.bid |= {k: v for k, v in response.bid.items() if k in self._mechanism.asks}
        if account.offer is not None:
            account.answer = vetted(
                response.answer,
                account.offer,
                run=self._federation.ledger.run_id,
                silo=turn.name,
                known_key=account.key,
            )
            account.key = account.key or account.answer.key

    def _place_standing_orders(self) -> None:
        for account in self._federation.accounts.values():
            known = account.contacted or account.introduced
            if account.offer and known and not account.answers_offers:
                account.answer = STANDING_ORDER

    def _evidence(self, sound: Mapping[str, SoundReply], faults: Mapping[str, str]) -> Evidence:
        layout, live, audits = self._federation.layout, {}, dict(self._answers)
        for name, reply in sound.items():
            turn = self.turns[name]
            update = self._updates.measure(reply, self._sent(turn))
            turn.claims = update.claims
            if not math.isfinite(update.norm):
                continue  # only when observing, which lets a bad reply spoil the model
            if self._is_live(turn):
                live[name] = update
            if turn.cargo is Cargo.START or self.number == 1:
                audits[name] = update
        self._starting.note_updates(update.norm for update in audits.values())
        turns = self.turns.items()
        return Evidence(
            round=self.number,
            silos=self._register(),
            live=live,
            audits=audits,
            bought={name: turn.bought.figures for name, turn in turns if turn.bought},
            absent={n for n, turn in turns if turn.account.silent and self._is_due_to_answer(turn)},
            malformed=faults,
            audit_faults=self._audit_faults,
            declined={name for name, turn in turns if turn.event is Event.DECLINED},
            current=self._federation.referee(self._model),
            start=self._federation.start_referee,
            rounding=layout.rounding(self._model),
            observing=self._federation.setup.observe,
        )

    def _bound(self, turn: Turn, reply: SoundReply, update: Update, silo: Silo) -> SoundReply:
        if self._federation.setup.observe:
            turn.admit(reply.examples, claimed=reply.examples)
            return reply
        scale = turn.assessment.scale if turn.assessment else 1.0
        scale = scale if scale > 0 else 0.0
        if scale != 1:
            reply = self._updates.scaled(reply, self._sent(turn), update, scale)
        weight = min(reply.examples, silo.weight or reply.examples)
        if scale:
            turn.admit(weight, claimed=reply.examples)
        return replace(reply, examples=weight, count_is_cut=weight < reply.examples)
