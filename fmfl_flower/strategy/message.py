"""The face for Flower's Message API."""

from collections.abc import Callable, Iterable, Mapping, Set
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.app.constants import DEFAULT_TTL
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fmfl_flower.errors import FmflError
from fmfl_flower.federation.core import Federation
from fmfl_flower.federation.notices import Cargo, Notice
from fmfl_flower.federation.replies import check_replies
from fmfl_flower.federation.rounds import OpenRound
from fmfl_flower.federation.setup import Setup
from fmfl_flower.federation.validation import Validation
from fmfl_flower.mechanism.protocol import Mechanism
from fmfl_flower.strategy.arrays import encoded_arrays, to_model, to_record
from fmfl_flower.strategy.contents import (
    Inbox,
    configs_of,
    notice_content,
    outgoing_content,
    with_model,
)
from fmfl_flower.strategy.inner import (
    aggregate_safely,
    layers,
    log,
    noise_scaled_to,
    registered_names,
)

SENDING_SECONDS = 600  # a message's life starts when it is made, and the timeout once it is sent


class IncentiveStrategy(Strategy):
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
        self.strategy = strategy
        setup = Setup(validation=validation, mechanism=mechanism, out=out, **options)
        self.federation = Federation(setup, present=to_record)
        self._find_names = names or registered_names
        self._weight_key: str | None = next(
            (s.weighted_by_key for s in layers(strategy) if hasattr(s, "weighted_by_key")), None
        )
        self._names: Mapping[int, str] = {}
        self._round: OpenRound | None = None
        self._train_type: str = MessageType.TRAIN
        self._evaluation: Message | None = None  # one of the latest round's, as a pattern
        self._timeout: float | None = None

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Run Flower's own loop, then deliver the final model and close the books."""

        def evaluate(number: int, arrays: ArrayRecord) -> MetricRecord | None:
            # The loop idles through the rounds that a resumed or ended run does not hold.
            ran = self._round is not None or number == self.federation.memory.completed == 0
            return evaluate_fn(number, arrays) if evaluate_fn and ran else None

        self.federation.planned_rounds, self._timeout = num_rounds, timeout
        with self.federation.ledger:
            self._begin(initial_arrays)
            configs = train_config, evaluate_config
            result = super().start(
                grid, initial_arrays, num_rounds, timeout, *configs, evaluate_fn and evaluate
            )
            self.finish(grid, timeout)
        result.arrays = to_record(self.federation.final_model)
        return result

    def summary(self) -> None:
        mode = "observing" if self.federation.setup.observe else "in force"
        log.info("\t├──> Incentive mechanism: %s, %s", self.federation.mechanism.name, mode)
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._begin(arrays)
        self._round = None
        if not self.federation.runs(server_round):
            return []
        messages = list(self.strategy.configure_train(server_round, arrays, config, grid))
        nodes = self._connected(grid, also=[m.metadata.dst_node_id for m in messages])
        chosen = {self._names[message.metadata.dst_node_id]: message for message in messages}
        self._round = OpenRound(
            self.federation,
            server_round,
            to_model(encoded_arrays(arrays)),
            connected=nodes.keys(),
            unnamed={name for name, node in nodes.items() if name == str(node)},
            chosen={name: configs_of(message.content) for name, message in chosen.items()},
        )
        if self.federation.setup.observe:
            return self._lasting(messages)
        if messages:
            self._train_type = messages[0].metadata.message_type
        if self._round.audits:
            self._audit(self._round, chosen, grid)
        outgoing = []
        for name, dispatch in self._round.dispatches.items():
            if dispatch.notice.cargo is Cargo.NOTHING:
                content = notice_content(dispatch.notice)
                outgoing.append(Message(content, nodes[name], self._train_type))
            else:
                chosen[name].content = outgoing_content(chosen[name].content, dispatch)
                outgoing.append(chosen[name])
        return self._lasting(outgoing)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self._round is None:
            return to_record(self.federation.model), None
        replies = list(replies)
        inbox = Inbox(replies, self._names, self._weight_key, with_arrays=True)
        admitted = self._round.review(inbox.raw)
        if self.federation.setup.observe:
            arrays, metrics = self.strategy.aggregate_train(server_round, replies)
            self._round.settle(to_model(encoded_arrays(arrays)) if arrays else None)
            return arrays, metrics
        if not admitted:
            self._round.settle(None)
            return None, None

        def aggregate() -> tuple[dict[str, bytes] | None, MetricRecord | None]:
            with noise_scaled_to(self.strategy, len(admitted)):
                arrays, metrics = self.strategy.aggregate_train(server_round, inbox.tidy(admitted))
            return encoded_arrays(arrays) if arrays else None, metrics

        model, metrics, note = aggregate_safely(aggregate, self.federation.layout.shapes)
        self._round.settle(model, note)
        return to_record(model) if model else None, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if self._round is None:
            return []
        messages = list(self.strategy.configure_evaluate(server_round, arrays, config, grid))
        self._evaluation = next(iter(messages), None)
        may_evaluate = self._round.may_evaluate
        allowed = [m for m in messages if may_evaluate(self._names.get(m.metadata.dst_node_id, ""))]
        return self._lasting(allowed)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if self._round is None:
            return None
        replies = list(replies)
        self.federation.evaluated = self._senders(replies)
        if self.federation.setup.observe:
            return self.strategy.aggregate_evaluate(server_round, replies)
        inbox = Inbox(replies, self._names, self._weight_key, with_arrays=False)
        sound, _ = check_replies(inbox.raw, {})
        return self.strategy.aggregate_evaluate(server_round, inbox.tidy(sound)) if sound else None

    def finish(self, grid: Grid, timeout: float = 3600) -> None:
        """Deliver the final model and close the run. `start` calls this; so must a custom loop."""
        federation, self._timeout = self.federation, timeout
        holders = federation.evaluated if federation.keeps_latest else set()
        with federation.ledger:
            federation.finish(holders | self._deliver(grid, federation.last_notices(), holders))
        self._deliver(grid, federation.bills(), holders)

    def _audit(self, held: OpenRound, meant: Mapping[str, Message], grid: Grid) -> None:
        """Audits go first, so that a client which keeps state ends the round on the live model."""
        messages = [
            Message(
                outgoing_content(meant[name].content, dispatch),
                meant[name].metadata.dst_node_id,
                meant[name].metadata.message_type,
            )
            for name, dispatch in held.audits.items()
        ]
        replies = grid.send_and_receive(self._lasting(messages), timeout=self._timeout)
        held.take_audits(Inbox(replies, self._names, self._weight_key, with_arrays=True).raw)

    def _deliver(self, grid: Grid, notices: Mapping[str, Notice], holders: Set[str]) -> Set[str]:
        """Send closing messages, and return who answered. `holders` have the final model."""
        if not notices:
            return set()
        final, messages = to_record(self.federation.final_model), []
        for name, node in self._connected(grid).items():
            if (notice := notices.get(name)) is None:
                continue
            entitled = notice.cargo is Cargo.FINAL
            if self.federation.accounts[name].answers_offers:
                content = notice_content(notice)
                content = RecordDict({"arrays": final, **content}) if entitled else content
                messages.append(Message(content, node, self._train_type))
            elif entitled and self._evaluation and name not in holders:
                # An unmodified client can be handed a model only by asking it to evaluate one.
                content = with_model(self._evaluation.content, self.federation.final_model)
                messages.append(Message(content, node, self._evaluation.metadata.message_type))
        if not messages:
            return set()
        replies = grid.send_and_receive(self._lasting(messages), timeout=self._timeout)
        return self._senders(replies)

    def _senders(self, replies: Iterable[Message]) -> set[str]:
        nodes = {reply.metadata.src_node_id for reply in replies if reply.has_content()}
        return {name for node, name in self._names.items() if node in nodes}

    def _lasting(self, messages: list[Message]) -> list[Message]:
        """Keep messages alive for as long as replies are awaited, unless they have their own TTL.

        Flower drops a message, and its reply, 12 hours after it was made, whatever the timeout.
        """
        for message in messages:
            if self._timeout and message.metadata.ttl == DEFAULT_TTL:
                message.metadata.ttl = max(DEFAULT_TTL, self._timeout + SENDING_SECONDS)
        return messages

    def _begin(self, arrays: ArrayRecord) -> None:
        if not self.federation.begun:
            self.federation.begin(to_model(encoded_arrays(arrays)))

    def _connected(self, grid: Grid, also: Iterable[int] = ()) -> dict[str, int]:
        names = self._find_names(grid)
        self._names = {node: names.get(node, str(node)) for node in (*grid.get_node_ids(), *also)}
        return {name: node for node, name in self._names.items()}
