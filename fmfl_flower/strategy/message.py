"""The face for Flower's Message API."""

from collections.abc import Callable, Iterable, Mapping, Set
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fmfl_flower.errors import FmflError
from fmfl_flower.federation.core import Federation
from fmfl_flower.federation.notices import Cargo, Notice
from fmfl_flower.federation.rounds import Dispatch, Instruction
from fmfl_flower.federation.setup import Setup
from fmfl_flower.federation.validation import Validation
from fmfl_flower.mechanism.protocol import Mechanism
from fmfl_flower.strategy import refusals
from fmfl_flower.strategy.arrays import encoded_arrays, to_record
from fmfl_flower.strategy.contents import (
    Inbox,
    configs_of,
    model_record,
    notice_content,
    outgoing_content,
    with_model,
)
from fmfl_flower.strategy.driver import SECOND_RUN, Driver, Sound
from fmfl_flower.strategy.inner import Forwarding, registered_names, setting
from fmfl_flower.strategy.internals import DEFAULT_TTL
from fmfl_flower.strategy.own_start import hooks_routed, start_arguments, start_of
from fmfl_flower.strategy.round_log import log, log_failure

TIMEOUT = 3600  # Flower's own default
SENDING_SECONDS = 600  # a message's life starts when it is made, and the timeout once it is sent


class IncentiveStrategy(Forwarding, Strategy):
    """Adds screening, pricing and a ledger to any Message API strategy.

    The wrapped strategy goes on sampling nodes, configuring them and aggregating. `options` are
    the other fields of `Setup`; `names` maps a grid's node ids to the silos' names.
    """

    def __init__(
        self,
        strategy: Strategy,
        validation: Validation | None = None,
        mechanism: Mechanism | None = None,
        out: str | Path | None = None,
        *,
        names: Callable[[Grid], Mapping[int, str]] | None = None,
        **options: Any,
    ) -> None:
        if not hasattr(strategy, "configure_train"):
            raise FmflError(
                f"{type(strategy).__name__} is not a Message API strategy. For one from "
                "flwr.server.strategy, use LegacyIncentiveStrategy."
            )
        refusals.require_no_trees(strategy)
        self.strategy = strategy
        setup = Setup(validation=validation, mechanism=mechanism, out=out, **options)
        self.federation = Federation(setup, present=to_record)
        self._driver = Driver(strategy, self.federation, train_hook="aggregate_train")
        self._find_names = names or registered_names
        self._names: Mapping[int, str] = {}
        self._started = False
        self._grid: Grid | None = None
        self._timeout: float | None = TIMEOUT
        self._arrays: ArrayRecord | None = None  # the model that the strategy was last given
        self._record: str | None = setting(strategy, "arrayrecord_key")  # in which it sends that
        self._train_type: str = MessageType.TRAIN
        self._evaluation: tuple[Message, str] | None = None  # a pattern, and its model's record
        self._early_errors: list[Message] = []  # of the exchange before the round's own

    def start(self, *args: Any, **kwargs: Any) -> Result:
        """Run the wrapped strategy's `start`, then deliver the final model and close the books.

        It takes that method's arguments, which for Flower's own strategies are `grid`,
        `initial_arrays`, `num_rounds`, `timeout`, the two configs and `evaluate_fn`.
        """
        if self._started:
            raise FmflError(f"start was called a second time. {SECOND_RUN}")
        self._started, federation = True, self.federation
        given = start_arguments(self.strategy, args, kwargs)
        federation.planned_rounds = given.get("num_rounds")
        self._timeout = given.get("timeout", TIMEOUT)
        if evaluate_fn := given.get("evaluate_fn"):
            swap = {id(evaluate_fn): self._unless_idle(evaluate_fn)}
            args = tuple(swap.get(id(value), value) for value in args)
            kwargs = {name: swap.get(id(value), value) for name, value in kwargs.items()}
        with federation.ledger, self._driver.closing_on_error():
            with hooks_routed(self.strategy, self):
                result = start_of(self.strategy)(*args, **kwargs)
            if self._grid is None and federation.planned_rounds == 0:
                self._grid = given["grid"]
                self._driver.begin(encoded_arrays(given["initial_arrays"]))
            if self._grid is None:
                raise FmflError(
                    f"{type(self.strategy).__name__}.start never called self.configure_train, so "
                    "nothing was screened or booked."
                )
            self.finish(self._grid, self._timeout)
        if isinstance(result, Result) and not (federation.keeps_latest and result.arrays):
            result.arrays = to_record(self._driver.final_model)
        return result

    def summary(self) -> None:
        mode = "observing" if self.federation.setup.observe else "in force"
        log.info("\t├──> Incentive mechanism: %s, %s", self.federation.mechanism.name, mode)
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._grid, self._arrays, encoded = grid, arrays, encoded_arrays(arrays)
        if not self._driver.runs(server_round, encoded, config):
            return []
        messages = list(self.strategy.configure_train(server_round, arrays, config, grid))
        nodes, meant = self._connected(grid, also=messages), self._by_name(messages)
        refusals.require_one_message_each(self._names[m.metadata.dst_node_id] for m in messages)
        held = self._driver.open(
            encoded,
            connected=nodes.keys(),
            unnamed={name for name, node in nodes.items() if name == str(node)},
            chosen={name: self._instruction(m.content, encoded) for name, m in meant.items()},
        )
        if messages:
            self._train_type = messages[0].metadata.message_type
            self._record = self._model_record(messages[0].content)
        if self.federation.setup.observe:
            return self._lasting(messages)
        # These go first, so that a client which keeps state ends the round on the live model.
        inbox = self._exchange(held.audits, meant, grid, with_arrays=True)
        held.take_audits(inbox.raw)
        self._early_errors = self._passed_on(inbox.errors, held.failed_to_join)
        outgoing = []
        for name, dispatch in held.dispatches().items():
            if dispatch.notice.cargo is Cargo.NOTHING:
                content = notice_content(dispatch.notice)
                outgoing.append(Message(content, nodes[name], self._train_type))
            else:
                meant[name].content = self._content(meant[name], dispatch)
                outgoing.append(meant[name])
        return self._lasting(outgoing)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if (held := self._driver.round) is None:
            return to_record(self._driver.latest), None
        replies = list(replies)
        inbox = self._inbox(replies, with_arrays=True)
        errors = self._early_errors + self._passed_on(inbox.errors, held.is_working)

        def rule(sound: Sound | None) -> tuple[ArrayRecord | None, MetricRecord | None]:
            shown = replies if sound is None else inbox.tidy(sound) + errors
            return self.strategy.aggregate_train(server_round, shown)

        outcome, usable = self._driver.aggregate(
            inbox.raw,
            failures=len(errors),
            rule=rule,
            arrays_of=lambda outcome: encoded_arrays(outcome[0]) if outcome[0] else None,
        )
        arrays, metrics = outcome or (None, None)
        return arrays if usable else None, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if self._driver.idles:
            return []
        messages = list(self.strategy.configure_evaluate(server_round, arrays, config, grid))
        if (held := self._driver.round) is None:
            return messages  # the starting model is free
        self._arrays, self._evaluation, meant = arrays, None, self._by_name(messages)
        if messages and (name := self._model_record(messages[0].content)):
            self._evaluation = messages[0], name
        inbox = self._exchange(self._driver.introductions(meant.keys()), meant, grid)
        held.take_introductions(inbox.raw)
        self._early_errors = self._passed_on(inbox.errors, meant.__contains__)
        self._driver.book()
        may_evaluate = held.may_evaluate
        allowed = [m for m in messages if may_evaluate(self._names.get(m.metadata.dst_node_id, ""))]
        return self._lasting(allowed)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if self._driver.round is None:
            idles = self._driver.idles
            return None if idles else self.strategy.aggregate_evaluate(server_round, replies)
        replies = list(replies)
        inbox = self._inbox(replies)
        errors = self._early_errors + self._passed_on(inbox.errors, lambda name: True)

        def rule(sound: Sound | None) -> MetricRecord | None:
            shown = replies if sound is None else inbox.tidy(sound) + errors
            return self.strategy.aggregate_evaluate(server_round, shown)

        return self._driver.aggregate_evaluations(inbox.raw, failures=len(errors), rule=rule)

    def finish(self, grid: Grid, timeout: float | None = TIMEOUT) -> None:
        """Deliver the final model and close the run. `start` calls this; so must a custom loop."""
        self._timeout = timeout
        self._driver.finish(
            lambda notices, holders: self._deliver(grid, notices, holders),
            evaluators=self.federation.evaluated,
        )

    def _unless_idle(self, evaluate_fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: None if self._driver.idles else evaluate_fn(*args, **kwargs)

    def _model_record(self, content: RecordDict) -> str | None:
        return model_record(content, self._arrays, self._record)

    def _instruction(self, content: RecordDict, model: Mapping[str, bytes]) -> Instruction:
        name = self._model_record(content)
        sent = {} if name is None else encoded_arrays(content.array_records[name])
        own = None if sent == model else refusals.readable_model(sent)
        return Instruction(configs_of(content), own)

    def _content(self, meant: Message, dispatch: Dispatch) -> RecordDict:
        name = self._model_record(meant.content)
        return outgoing_content(meant.content, name, dispatch, self._driver.current)

    def _inbox(self, replies: Iterable[Message], *, with_arrays: bool = False) -> Inbox:
        weight_key = setting(self.strategy, "weighted_by_key")
        known: Any = {"model": self._arrays, "usual": self._record}
        return Inbox(replies, self._names, weight_key, with_arrays=with_arrays, **known)

    def _exchange(
        self,
        dispatches: Mapping[str, Dispatch],
        meant: Mapping[str, Message],
        grid: Grid,
        *,
        with_arrays: bool = False,
    ) -> Inbox:
        """Send messages of the wrapper's own, on the pattern of those that the strategy meant."""
        messages = [
            _like(meant[name], self._content(meant[name], dispatch))
            for name, dispatch in dispatches.items()
        ]
        return self._inbox(self._send(messages, grid), with_arrays=with_arrays)

    def _send(self, messages: list[Message], grid: Grid) -> Iterable[Message]:
        if not messages:
            return []
        return grid.send_and_receive(self._lasting(messages), timeout=self._timeout)

    def _passed_on(self, errors: list[Message], expected: Callable[[str], bool]) -> list[Message]:
        """Return the errors that the strategy would have got alone, and log the others."""
        shown = []
        for error in errors:
            # The SuperLink reports a node that has gone under its own id.
            name = self._names.get(error.metadata.src_node_id)
            if not self.federation.setup.shield and (name is None or expected(name)):
                shown.append(error)
            elif name is not None:
                log_failure(name, error.error.reason)
        return shown

    def _deliver(self, grid: Grid, notices: Mapping[str, Notice], holders: Set[str]) -> Set[str]:
        """Send closing messages, and return who answered. `holders` have the final model."""
        final, messages = self._driver.final_model, []
        arrays, evaluation = to_record(final), None
        if self._evaluation:
            pattern, record = self._evaluation
            evaluation = with_model(pattern.content, record, final, self._driver.current)
        for name, node in self._connected(grid).items():
            if (notice := notices.get(name)) is None:
                continue
            entitled = notice.cargo is Cargo.FINAL
            if self.federation.accounts[name].answers_offers:
                content = notice_content(notice)
                content = RecordDict({"arrays": arrays, **content}) if entitled else content
                messages.append(Message(content, node, self._train_type))
            elif entitled and evaluation and name not in holders:
                # An unmodified client can be handed a model only by asking it to evaluate one.
                messages.append(Message(evaluation, node, pattern.metadata.message_type))
        inbox = self._inbox(self._send(messages, grid))
        self._passed_on(inbox.errors, lambda name: False)
        return inbox.raw.keys()

    def _lasting(self, messages: list[Message]) -> list[Message]:
        """Keep messages alive for as long as replies are awaited, unless they have their own TTL.

        Flower drops a message, and its reply, 12 hours after it was made, whatever the timeout.
        """
        for message in messages:
            if self._timeout and message.metadata.ttl == DEFAULT_TTL:
                message.metadata.ttl = max(DEFAULT_TTL, self._timeout + SENDING_SECONDS)
        return messages

    def _connected(self, grid: Grid, also: Iterable[Message] = ()) -> dict[str, int]:
        names, addressed = self._find_names(grid), (m.metadata.dst_node_id for m in also)
        nodes = (*grid.get_node_ids(), *addressed)
        self._names = {node: names.get(node, str(node)) for node in nodes}
        return {name: node for node, name in self._names.items()}

    def _by_name(self, messages: list[Message]) -> dict[str, Message]:
        return {self._names.get(m.metadata.dst_node_id, ""): m for m in messages}


def _like(pattern: Message, content: RecordDict) -> Message:
    known = pattern.metadata
    return Message(
        content, known.dst_node_id, known.message_type, ttl=known.ttl, group_id=known.group_id
    )
