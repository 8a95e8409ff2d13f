"""Runs many silos' handlers, unchanged, and makes one batch of their calls to the trainer."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from queue import SimpleQueue
from threading import Thread, local
from typing import Any

from fmfl_flower.training.jobs import Job, Score, Trained, Vector, Worker
from fmfl_flower.training.whitening import Whitening


class _Cancelled(BaseException):
    """Unwinds a parked handler. No `except Exception` on the way takes it for a silo's fault."""


@dataclass
class _Handler:
    """One message's handler, parked in a thread of its own."""

    waits_for: str | None = None
    work: Sequence[Any] = ()
    result: Any = None
    failure: BaseException | None = None
    to_thread: SimpleQueue = field(default_factory=SimpleQueue)
    from_thread: SimpleQueue = field(default_factory=SimpleQueue)

    def resume(self, answers: list[Any] | None) -> None:
        """Let it run until it calls the trainer again or ends. None cancels it."""
        self.to_thread.put(answers)
        self.from_thread.get()


class Lockstep:
    """Stands in for the trainer inside `map`.

    The threads serve only to park a handler in mid-call. One runs at a time, in the order of the
    messages, and the trainer runs on the caller's thread: no result depends on scheduling.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._current = local()

    def train(self, jobs: Sequence[Job]) -> list[Trained]:
        return self._wait_for("train", jobs)

    def score(self, pairs: Sequence[Any]) -> list[Score]:
        return self._wait_for("score", pairs)

    def whitening(self, adapter: Vector, shard: Any) -> Whitening | None:
        return self._worker.whitening(adapter, shard)

    def map(self, handle: Callable[[Any], Any], messages: Iterable[Any]) -> list[Any]:
        handlers: list[_Handler] = []
        try:
            for message in messages:
                handlers.append(handler := _Handler())
                Thread(target=self._run, args=(handler, handle, message), daemon=True).start()
                handler.from_thread.get()
            # Scoring goes first, so that training waits until every silo has arrived.
            while calls := {handler.waits_for for handler in handlers if handler.waits_for}:
                call = "score" if "score" in calls else "train"
                self._answer(call, [handler for handler in handlers if handler.waits_for == call])
        finally:
            for handler in handlers:
                handler.to_thread.put(None)
        for handler in handlers:
            if handler.failure:
                raise handler.failure
        return [handler.result for handler in handlers]

    def _answer(self, call: str, waiting: list[_Handler]) -> None:
        batch = [item for handler in waiting for item in handler.work]
        answers = iter(getattr(self._worker, call)(batch))
        for handler in waiting:
            handler.resume(list(islice(answers, len(handler.work))))

    def _run(self, handler: _Handler, handle: Callable[[Any], Any], message: Any) -> None:
        self._current.handler = handler
        try:
            handler.result = handle(message)
        except BaseException as error:
            handler.failure = error
        handler.waits_for = None
        handler.from_thread.put(None)

    def _wait_for(self, call: str, work: Sequence[Any]) -> list[Any]:
        handler: _Handler = self._current.handler
        handler.waits_for, handler.work = call, work
        handler.from_thread.put(None)
        if (answers := handler.to_thread.get()) is None:
            raise _Cancelled
        return answers
