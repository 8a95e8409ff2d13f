"""What a simulated silo can do with one message."""

import zlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode

from fmfl_flower.federation.models import Layout
from fmfl_flower.federation.notices import EFFORT_KEY, Cargo, Notice, Response
from fmfl_flower.ledger.records import Answer
from fmfl_flower.mechanism.evidence import Vector
from fmfl_flower.strategy.arrays import OUR_RECORD, encoded_arrays, to_model, to_record
from fmfl_flower.strategy.mod import respond_in

FLIP_KEY = "fmfl-flip-labels"
MEMORY = "conduct"


class Conduct:
    def __init__(
        self,
        message: Message,
        context: Context,
        call_next: ClientAppCallable,
        notice: Notice | None,
        *,
        rounds: int,
        seed: int,
    ) -> None:
        self._message = message
        self._context = context
        self._call_next = call_next
        self._notice = notice
        self._seed = seed
        self._reply: Message | None = None
        self.rounds = rounds
        # Under plain Flower there are no notices, and no audits.
        self.round = notice.round if notice else int(self._config["server-round"])
        self.sees_current_model = self.round > 1 and (not notice or notice.cargo is Cargo.CURRENT)
        self.claims: dict[str, Any] = {}

    @property
    def progress(self) -> float:
        return (self.round - 1) / max(1, self.rounds - 1)

    @cached_property
    def model(self) -> Vector:
        zero = {key: np.zeros_like(array) for key, array in self._arrays.items()}
        return Layout(self._arrays).difference(self._arrays, zero)

    def train(self, effort: float = 1.0, *, flip_labels: bool = False) -> Vector:
        """Run the real handler, and return its update."""
        config = self._config
        config[EFFORT_KEY] = effort * config.get(EFFORT_KEY, 1.0)
        if flip_labels:
            config[FLIP_KEY] = True
        arrays = self._arrays
        self._reply = reply = self._call_next(self._message, self._context)
        self.claims = dict(next(iter(reply.content.metric_records.values())))
        trained = to_model(encoded_arrays(next(iter(reply.content.array_records.values()))))
        return Layout(arrays).difference(trained, arrays)

    def noise(self, *, like: Vector) -> Vector:
        who = self._notice.silo if self._notice else str(self._context.node_config)
        rng = np.random.default_rng([self._seed, zlib.crc32(who.encode()), self.round])
        noise = rng.standard_normal(like.size, dtype=np.float32)
        return noise * (np.linalg.norm(like) / np.linalg.norm(noise))

    def recall(self, key: str, make: Callable[[], Vector]) -> Vector:
        """Return the vector kept under `key`, making it the first time."""
        if key not in self._memory:
            self.swap(key, make())
        return self._memory[key].numpy()

    def swap(self, key: str, vector: Vector) -> Vector | None:
        """Keep a vector under `key`, and return the one that it replaces."""
        previous = self._memory.get(key)
        self._memory[key] = Array(vector)
        return previous.numpy() if previous else None

    def reply(self, update: Vector) -> Message:
        if self._reply is None:
            # The least work that still gives a well-formed reply and answers the offer.
            self.train(0.0)
        assert self._reply is not None
        content = self._reply.content
        moved = Layout(self._arrays).move(self._arrays, update)
        content[next(iter(content.array_records))] = to_record(moved)
        next(iter(content.metric_records.values())).update(self.claims)
        return self._reply

    def silence(self) -> Message:
        """An error reply, which spares the round its timeout and counts as none."""
        return Message(Error(ErrorCode.NODE_UNAVAILABLE, "away"), reply_to=self._message)

    def decline(self, reply: Message) -> Message:
        if self._notice and self._notice.offer and reply.has_content():
            respond_in(reply, Response(answer=Answer(accept=False, reason="it chose to wait")))
        return reply

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        record = next(iter(self._message.content.array_records.values()))
        return dict(to_model(encoded_arrays(record)))

    @property
    def _config(self) -> Any:
        records = self._message.content.config_records
        return next((r for name, r in records.items() if name != OUR_RECORD), ConfigRecord())

    @property
    def _memory(self) -> ArrayRecord:
        if MEMORY not in self._context.state:
            self._context.state[MEMORY] = ArrayRecord()
        return self._context.state.array_records[MEMORY]
