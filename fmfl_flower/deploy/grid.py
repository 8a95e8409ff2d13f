"""Flower's deployment grid, with the waits that a federation of real silos calls for."""

import time
from collections.abc import Collection, Iterable
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fmfl_flower.deploy.polling import pause

PAUSE_SHARE = 1 / 30
LONGEST_REASON = 300


class PromptGrid:
    """Stands in for a grid, and collects replies as soon as they are in."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        waiting, replies = set(self._grid.push_messages(list(messages))), []
        start = time.monotonic()
        while waiting and (timeout is None or time.monotonic() - start < timeout):
            pause(since=start, share=PAUSE_SHARE)
            for reply in self._grid.pull_messages(list(waiting)):
                waiting.discard(reply.metadata.reply_to_message_id)
                replies.append(reply)
        if failed := [reply for reply in replies if reply.has_error()]:
            self._tell_why(failed)
        return replies

    def _tell_why(self, failed: list[Message]) -> None:
        """The books say only that no reply came, and the operator may be the one who can help."""
        names = {node.node_id: node.name for node in self._grid.get_nodes()}
        for reply in failed:
            if name := names.get(reply.metadata.src_node_id):
                print(f"{name} failed: {str(reply.error.reason)[:LONGEST_REASON]!r}", flush=True)


def await_silos(grid: Grid, expected: Collection[str], *, patience: float) -> dict[int, str]:
    """Return the connected silos' names by node id.

    It waits up to `patience` seconds for all of `expected`, and without limit for a first silo:
    rounds must not be used up while the operator's own network is down.
    """
    deadline = time.monotonic() + patience
    while True:
        names = {node.node_id: node.name for node in grid.get_nodes()}
        if names and (set(expected) <= set(names.values()) or time.monotonic() >= deadline):
            return names
        time.sleep(1)
