"""The strategy inside the mechanism: it samples silos and turns their adapters into the next."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fmfl_flower.app.backtracking import Backtracking
from fmfl_flower.app.client import seed_from
from fmfl_flower.app.recipe import rate_scale
from fmfl_flower.app.scaffold import ControlVariates
from fmfl_flower.app.scoring import Scorer
from fmfl_flower.app.server_optimiser import server_optimiser
from fmfl_flower.app.stash import State
from fmfl_flower.app.wire import CORRECTION, PLAN, RATE_SCALE, ROUND, WHITENING, Plan, pack, unpack
from fmfl_flower.settings import Settings
from fmfl_flower.training.jobs import Vector, steps_a_round
from fmfl_flower.training.whitening import Whitening, is_refit_due

if TYPE_CHECKING:
    from fmfl_flower.training.trainer import Trainer

Names = Callable[[Grid], Mapping[int, str]]


class Aggregator(Strategy):
    """FedAvg, FedProx or SCAFFOLD, under a server optimiser.

    Unlike Flower's FedAvg it samples by seed and silo name, so node ids never change a result.
    Round 1 takes in every silo, because that is where each one's baseline is set.

    The model of an `earlier` run takes the place of the first aggregate. The starting checkpoint,
    which every newcomer and every audit gets free, therefore stays the untuned one.
    """

    def __init__(
        self,
        settings: Settings,
        plan: Plan,
        trainer: "Trainer",
        names: Names,
        *,
        validation: Scorer,
        untuned: Vector,
        earlier: Vector | None = None,
    ) -> None:
        self._settings, self._plan = settings, plan
        self._trainer, self._find_names = trainer, names
        self._validation = validation
        self._earlier = earlier
        self._optimiser = server_optimiser(settings.server)
        self._variates = ControlVariates()
        self._whitening: Whitening | None = None
        self._guard = None
        if settings.backtrack:
            self._guard = Backtracking(validation.training_loss, untuned=untuned)
        self.halvings = 0
        """How often the guard has halved the learning rates."""

    def weight_of(self, rows: float) -> float:
        """Return a silo's weight in the mean.

        A silo that takes more steps already sends a longer update, so its size would count twice
        were it not divided by them (FedNova; Wang et al., 2020).
        """
        if self._settings.recipe == "paper":
            return rows
        return rows / steps_a_round(rows, self._settings.train)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._names = names = self._find_names(grid)
        self._sent = unpack(arrays)
        self._rate_scale = rate_scale(self._settings, server_round) / 2**self.halvings
        instructions: dict[str, Any] = {
            **config,
            PLAN: self._plan.model_dump_json(),
            ROUND: server_round,
            RATE_SCALE: self._rate_scale,
        }
        if self._plan.train.head_rate and (is_refit_due(server_round) or not self._whitening):
            self._whitening = self._trainer.whitening(self._sent, self._validation.shard)
        if self._whitening:
            instructions[WHITENING] = self._whitening.to_text()
        shared: dict[str, Any] = {"arrays": arrays, "config": ConfigRecord(instructions)}
        nodes, corrections = self._sample(server_round, names), {}
        if self._plan.scaffold and server_round > 1:
            corrections = self._variates.corrections(
                [names[node] for node in nodes], population=len(names), size=len(self._sent)
            )
        messages = []
        for node in nodes:
            own = {CORRECTION: pack(corrections[names[node]])} if corrections else {}
            messages.append(Message(RecordDict({**shared, **own}), node, MessageType.TRAIN))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self._earlier is not None:
            earlier, self._earlier, self._whitening = self._earlier, None, None
            return pack(earlier), None
        adapters, weights = [], []
        for reply in replies:
            adapter = unpack(next(iter(reply.content.array_records.values())))
            metrics: Any = next(iter(reply.content.metric_records.values()))
            adapters.append(adapter)
            weights.append(self.weight_of(metrics["num-examples"]))
            if self._plan.scaffold:
                assert self._plan.train.rate is not None, "a plan holds resolved settings"
                self._variates.learn(
                    self._names.get(reply.metadata.src_node_id, ""),
                    np.subtract(adapter, self._sent),
                    steps=metrics.get("steps", 0),
                    rate=self._plan.train.rate * self._rate_scale,
                )
        mean = self._trainer.aggregate(adapters, weights)
        proposed = self._optimiser.step(self._sent, mean, server_round)
        if self._guard and self._guard.is_setback(self._sent, proposed):
            self._optimiser.state = {}
            self.halvings += 1
            proposed = self._guard.shortened(self._sent, mean)
        return pack(proposed), None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return []  # the server tests on its own data

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        """Log nothing: the run's settings are in its ledger."""

    def state(self) -> State:
        return {
            "optimiser": self._optimiser.state,
            "variates": self._variates.state,
            "whitening": asdict(self._whitening) if self._whitening else {},
            "backtracking": {"halvings": np.array([self.halvings])},
            "pending": {} if self._earlier is None else {"earlier": self._earlier},
        }

    def restore(self, state: State) -> None:
        self._optimiser.state = state.get("optimiser", {})
        self._variates.state = state.get("variates", {})
        self._whitening = Whitening(**state["whitening"]) if state.get("whitening") else None
        self.halvings = state["backtracking"]["halvings"].item() if "backtracking" in state else 0
        self._earlier = state.get("pending", {}).get("earlier")

    def _sample(self, server_round: int, names: Mapping[int, str]) -> list[int]:
        if server_round == 1:
            return sorted(names, key=names.__getitem__)
        # A silo's lot depends on its own name alone, not on who else is connected.
        lots = sorted(names, key=lambda node: seed_from(self._plan.seed, server_round, names[node]))
        return lots[: max(1, round(self._settings.sampled * len(names)))]
