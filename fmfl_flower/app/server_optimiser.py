"""How the server turns the mean of the silos' adapters into its next adapter."""

from typing import Any, Protocol

from flwr.app import Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAdam

from fmfl_flower.app.wire import pack, unpack
from fmfl_flower.settings.model import ServerSettings
from fmfl_flower.training.jobs import Vector


class ServerOptimiser(Protocol):
    state: dict[str, Vector]
    """All that it remembers. It is saved with each round, and put back on a resume."""

    def step(self, adapter: Vector, mean: Vector, round_number: int) -> Vector: ...


class Mean:
    """w ← w + rate · Δ, where Δ is the mean update. At a rate of 1 this is FedAvg."""

    def __init__(self, *, rate: float) -> None:
        self._rate = rate
        self.state: dict[str, Vector] = {}

    def step(self, adapter: Vector, mean: Vector, round_number: int) -> Vector:
        return mean if self._rate == 1 else adapter + self._rate * (mean - adapter)


class Nesterov:
    """v ← β v + Δ, then w ← w + rate · (Δ + β v). Flower's FedAvgM has no such look-ahead."""

    def __init__(self, *, rate: float, momentum: float) -> None:
        self._rate, self._momentum = rate, momentum
        self.state: dict[str, Vector] = {}

    def step(self, adapter: Vector, mean: Vector, round_number: int) -> Vector:
        update = mean - adapter
        velocity: Any = self._momentum * self.state.get("velocity", 0.0) + update
        self.state = {"velocity": velocity}
        return adapter + self._rate * (update + self._momentum * velocity)


class Adam:
    """Flower's FedAdam, which is handed the mean as a round's only reply."""

    def __init__(self, *, rate: float, momentum: float) -> None:
        self._strategy = FedAdam(eta=rate, beta_1=momentum)
        self.state: dict[str, Vector] = {}

    def step(self, adapter: Vector, mean: Vector, round_number: int) -> Vector:
        strategy = self._strategy
        strategy.current_arrays = {"adapter": adapter}
        if self.state:
            strategy.m_t, strategy.v_t = ({"adapter": self.state[moment]} for moment in "mv")
        content = RecordDict({"arrays": pack(mean), "metrics": MetricRecord({"num-examples": 1})})
        reply = Message(content, dst_node_id=0, message_type=MessageType.TRAIN)
        arrays, _ = strategy.aggregate_train(round_number, [reply])
        assert arrays and strategy.m_t and strategy.v_t
        self.state = {"m": strategy.m_t["adapter"], "v": strategy.v_t["adapter"]}
        return unpack(arrays)


def server_optimiser(settings: ServerSettings) -> ServerOptimiser:
    assert settings.rate is not None, "the recipe fills it in"
    if settings.optimiser == "mean":
        return Mean(rate=settings.rate)
    kind = Adam if settings.optimiser == "adam" else Nesterov
    return kind(rate=settings.rate, momentum=settings.momentum)
