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
from fmfl_flower.federation.replies import RawReply, SoundReply, check_replies
from fmfl_flower.federation.returners import returners, share_a_key
from fmfl_flower.federation.turns import (
    MOST_CLAIMS,
    Turn,
    after_screening,
    before_screening,
    finite,
)
from fmfl_flower.ledger.records import Event, Line, Offer, Reply
from fmfl_flower.mechanism.evidence import Evidence, Silo, Update
from fmfl_flower.mechanism.protocol import Admission, Quote
from fmfl_flower.mechanism.terms import to_minor

LARGEST_COST = 1e12


@dataclass(frozen=True)
class Dispatch:
    """What one silo is sent. With the starting checkpoint come its `model` and `configs`."""

    notice: Notice
    model: Model | None = None
    configs: Configs | None = None


class OpenRound:
    """Create it, send `dispatches`, `review` the replies, aggregate what it returns, `settle`.

    If there are `audits`, send those first, in an exchange of their own, and `take_audits`.

    `chosen` holds the silos that the inner strategy sampled, with the configs it meant for each.
    `unnamed` are the connected silos that are known only by a node id.
    """

    def __init__(
        self,
        federation: Federation,
        number: int,
        model: Model,
        *,
        connected: Set[str],
        unnamed: Set[str],
        chosen: Mapping[str, Configs],
    ) -> None:
        federation.require_known(connected)
        self.number = number
        self._federation = federation
        self._mechanism = federation.mechanism
        self._tariff = federation.tariff
        self._model = model
        self._rng = federation.rng(number)
        self._starting = federation.memory.starting
        self._starting.note_configs(chosen.values())

        newcomers = sorted(connected - federation.accounts.keys())
        self._newcomers, self._unnamed = newcomers, unnamed
        for name in newcomers:
            federation.open_account(name)
        federation.follow_operator()
        self.turns = self._screen(connected, chosen.keys())
        if federation.gated and number > 1:
            self._charge(newcomers)
        self._offer()
        self.dispatches = {
            name: self._dispatch(turn, chosen.get(name, {}))
            for name, turn in self.turns.items()
            if turn.cargo is not Cargo.NOTHING
            # A client that knows nothing of offers would fail on a message without arrays.
            or (federation.gated and turn.account.answers_offers and name in connected)
        }
        self.audits = {
            name: self._audit(turn) for name, turn in self.turns.items() if turn.audited_too
        }
        self._answers: dict[str, Update] = {}
        self._audit_faults: dict[str, str] = {}

    def take_audits(self, replies: Mapping[str, RawReply]) -> None:
        """Measure the answers to `audits`. They go to the mechanism, and never into the model."""
        asked = {name: replies[name] for name in self.audits if name in replies}
        sound, self._audit_faults = check_replies(asked, self._federation.layout.shapes)
        for name, reply in sound.items():
            self._answers[name] = self._update(reply, self._perturbed_start)
        self.audits = {}

    def review(self, replies: Mapping[str, RawReply]) -> dict[str, SoundReply]:
        """Measure the replies, and return those to aggregate, bounded and sorted by name."""
        self._take_answers(replies)
        trainers = [n for n, turn in self.turns.items() if turn.cargo is not Cargo.NOTHING]
        sound, faults = check_replies(
            {name: replies[name] for name in trainers if name in replies},
            self._federation.layout.shapes,
        )
        for name in trainers:
            self.turns[name].receive(sound.get(name), faults.get(name))
        self._place_standing_orders()
        evidence = self._evidence(sound, faults)
        for name, assessment in self._mechanism.review(evidence, self._rng).items():
            self.turns[name].assess(assessment)
        admitted = {
            name: self._bound(self.turns[name], sound[name], update, evidence.silos[name])
            for name, update in evidence.live.items()
        }
        return {name: reply for name, reply in admitted.items() if reply}

    def settle(self, model: Model | None, note: str = "") -> None:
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
        federation.commit(self.number, model, lines, cost=cost, note=note)
        # The face keeps this round for its evaluation, which needs none of the models in it.
        self.dispatches, self._answers, self._model = {}, {}, model
        self.__dict__.pop("_perturbed_start", None)

    def may_evaluate(self, name: str) -> bool:
        """Whether a silo may see this round's model: it bought the round and is still admitted."""
        turn = self.turns.get(name)
        if turn is None or not self._federation.gated:
            return not self._federation.gated
        # Round 1 costs nothing, so there it is enough to have taken part and accepted round 2.
        # Under a tariff it is always the next round's offer that covers this model.
        ahead = self._tariff is not None or self.number == 1
        bought = turn.account.accepted if ahead else turn.event is Event.SERVED
        return bought and turn.reply is Reply.AGGREGATED and not turn.account.suspended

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
        candidates = [silos[name] for name, outcome in outcomes.items() if outcome is None]
        admissions = (
            self._mechanism.screen(self.number, candidates, self._rng) if candidates else {}
        )
        turns = {}
        for name, outcome in outcomes.items():
            account, admission = accounts[name], admissions.get(name, Admission())
            event, reason = outcome or after_screening(account, admission)
            audited = admission.audit and event is Event.SERVED
            turns[name] = Turn(name, account, event, [reason], audited_too=audited)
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
            if self._mechanism.gated and self.turns[silo.name].may_be_quoted
        ]
        quotes = self._mechanism.quote(self.number + 1, eligible, self._rng) if eligible else {}
        for name, turn in self.turns.items():
            account, quote = turn.account, quotes.get(name)
            account.offer = account.answer = None
            if quote:
                account.offer = self._offer_for(account, quote, members=len(quotes))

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

    def _dispatch(self, turn: Turn, configs: Configs) -> Dispatch:
        notice = self._federation.notice(turn.name, self.number, turn.cargo, bought=turn.bought)
        if turn.event is Event.FIRST_CONTACT:
            turn.account.first_configs = self._starting.own_part(configs)
        if turn.cargo is not Cargo.START or self.number == 1:
            return Dispatch(notice)
        own = turn.account.first_configs
        return Dispatch(notice, self._sent(turn), own and self._starting.configs_for(own))

    def _audit(self, turn: Turn) -> Dispatch:
        """The offer and the receipt go with the round's own message."""
        notice = self._federation.notice(turn.name, self.number, Cargo.START)
        notice = notice.model_copy(update={"offer": None, "receipt": None})
        own = turn.account.first_configs
        return Dispatch(notice, self._perturbed_start, own and self._starting.configs_for(own))

    def _update(self, reply: SoundReply, sent: Model) -> Update:
        vector = self._federation.layout.difference(reply.model, sent)
        claims = finite(reply.metrics, MOST_CLAIMS)
        return Update(vector=vector, norm=length(vector), claims=claims, examples=reply.examples)

    def _sent(self, turn: Turn) -> Model:
        if turn.event is Event.AUDITED:
            return self._perturbed_start
        return self._federation.start if turn.event is Event.FIRST_CONTACT else self._model

    @cached_property
    def _perturbed_start(self) -> Model:
        return self._starting.perturb(self._federation.start, self._federation.layout, self._rng)

    def _is_due_to_answer(self, turn: Turn) -> bool:
        return turn.name in self.dispatches or turn.event is Event.ABSENT

    def _take_answers(self, replies: Mapping[str, RawReply]) -> None:
        for name, turn in self.turns.items():
            account, reply = turn.account, replies.get(name)
            if self._is_due_to_answer(turn):
                account.silent = reply is None
            if reply is None or (reply.response is None and not account.answers_offers):
                continue
            account.answers_offers = True
            response = read_response(reply.response)
            account.bid |= {k: v for k, v in response.bid.items() if k in self._mechanism.asks}
            if account.offer is None:
                continue
            account.answer = vetted(
                response.answer,
                account.offer,
                run=self._federation.ledger.run_id,
                silo=name,
                known_key=account.key,
            )
            account.key = account.key or account.answer.key

    def _place_standing_orders(self) -> None:
        for account in self._federation.accounts.values():
            if account.offer and account.contacted and not account.answers_offers:
                account.answer = STANDING_ORDER

    def _evidence(self, sound: Mapping[str, SoundReply], faults: Mapping[str, str]) -> Evidence:
        layout, live, audits = self._federation.layout, {}, dict(self._answers)
        for name, reply in sound.items():
            turn = self.turns[name]
            update = self._update(reply, self._sent(turn))
            turn.claims = update.claims
            if not math.isfinite(update.norm):
                continue  # only when observing, which lets a bad reply spoil the model
            # In round 1 the starting checkpoint is the current model.
            if turn.cargo is Cargo.CURRENT or self.number == 1:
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

    def _bound(
        self, turn: Turn, reply: SoundReply, update: Update, silo: Silo
    ) -> SoundReply | None:
        scale = turn.assessment.scale if turn.assessment else 1.0
        if self._federation.setup.observe:
            turn.admit(reply.examples, claimed=reply.examples)
            return reply
        if not scale > 0:
            return None
        if scale != 1:
            moved = self._federation.layout.move(self._model, scale * update.vector)
            reply = replace(reply, model=moved, encoded=None)
        weight = min(reply.examples, silo.weight or reply.examples)
        turn.admit(weight, claimed=reply.examples)
        return replace(reply, examples=weight)
