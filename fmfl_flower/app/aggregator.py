"""The strategy inside the mechanism: it samples silos and averages their adapters."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fmfl_flower.app import scaffold
from fmfl_flower.app.client import seed_from
from fmfl_flower.app.wire import CONTROL, PLAN, RATE_SCALE, ROUND, Plan, pack, unpack
from fmfl_flower.mechanism.evidence import Vector

Names = Callable[[Grid], Mapping[int, str]]


class Aggregator(Strategy):
    """FedAvg, FedProx or SCAFFOLD, as the plan says.

    Unlike Flower's FedAvg it samples by seed and silo name, so node ids never change a result.
    Round 1 takes in every silo, because that is where each one's baseline is set.
    """

    def __init__(
        self,
        plan: Plan,
        average: Callable[[Sequence[Vector], Sequence[float]], Vector],
        names: Names,
        *,
        sampled: float = 1.0,
        rate_decay: float = 1.0,
    ) -> None:
        self._plan = plan
        self._average = average
        self._names = names
        self._sampled = sampled
        self._rate_decay = rate_decay
        self.control: Vector | None = None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        names = self._names(grid)
        self._sent, self._population = arrays, len(names)
        settings: dict[str, Any] = {
            PLAN: self._plan.model_dump_json(),
            ROUND: server_round,
            RATE_SCALE: self._rate_scale(server_round),
        }
        content = RecordDict({"arrays": arrays, "config": ConfigRecord({**config, **settings})})
        if self._plan.scaffold and server_round > 1:
            if self.control is None:
                self.control = np.zeros_like(unpack(arrays))
            content[CONTROL] = pack(self.control)
        return [
            Message(content, dst_node_id=node, message_type=MessageType.TRAIN)
            for node in self._sample(server_round, names)
        ]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        contents = [reply.content for reply in replies if reply.has_content()]
        if not contents:
            return None, None
        adapters = [unpack(next(iter(content.array_records.values()))) for content in contents]
        metrics: list[Any] = [next(iter(content.metric_records.values())) for content in contents]
        if self.control is not None:
            sent, control = unpack(self._sent), self.control
            rate = scaffold.round_rate(self._plan, self._rate_scale(server_round))
            for adapter, metric in zip(adapters, metrics, strict=True):
                steps = metric.get("steps", 0)
                change = scaffold.change(control, sent, adapter, steps=steps, rate=rate)
                self.control = self.control + change / self._population
        return pack(self._average(adapters, [metric["num-examples"] for metric in metrics])), None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return []  # the server tests on its own data

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        """Log nothing: the run's settings are in its ledger."""

    def _rate_scale(self, server_round: int) -> float:
        return self._rate_decay ** (server_round - 1)

    def _sample(self, server_round: int, names: Mapping[int, str]) -> list[int]:
        if server_round == 1:
            return sorted(names, key=names.__getitem__)
        # A silo's lot depends on its own name alone, not on who else is connected.
        lots = sorted(names, key=lambda node: seed_from(self._plan.seed, server_round, names[node]))
        return lots[: max(1, round(self._sampled * len(names)))]
