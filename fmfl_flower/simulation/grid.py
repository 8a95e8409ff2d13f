"""A Flower grid whose nodes are calls in this process."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord, Context, Error, Message, RecordDict
from flwr.app.message.message import make_message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

from fmfl_flower.errors import FmflError

RUN_ID = 1
FIRST_NODE_ID = 2  # Flower keeps 1 for the server

MessageMap = Callable[[Callable[[Message], Message], list[Message]], Iterable[Message]]


class LocalGrid(Grid):
    """Hands each message to one ClientApp, with the context of the node that it is for.

    As under Flower's own engines, an app that raises gives an error reply; only an `FmflError`,
    which the user has to put right, ends the run. `map_messages` may handle a round's messages
    side by side.
    """

    def __init__(
        self,
        client_app: ClientApp,
        node_configs: Sequence[Mapping[str, Any]],
        run_config: Mapping[str, Any] | None = None,
        map_messages: MessageMap = map,
    ) -> None:
        # Messages take their sender from these, which Flower sets only inside a run.
        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, RUN_ID, 1
        self._app = client_app
        self._map = map_messages
        self._replies: dict[str, Message] = {}
        self._sent = 0
        self.contexts = {
            node: Context(RUN_ID, node, dict(config), RecordDict(), dict(run_config or {}))
            for node, config in enumerate(node_configs, FIRST_NODE_ID)
        }

    @property
    def run(self) -> Any:
        return self._run

    def set_run(self, run: Any) -> None:
        self._run = run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return list(self.contexts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        replies = {str(self._sent + i): r for i, r in enumerate(self.send_and_receive(messages))}
        self._sent += len(replies)
        self._replies |= replies
        return list(replies)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(key) for key in message_ids if key in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return list(self._map(self._deliver, list(messages)))

    def _deliver(self, message: Message) -> Message:
        try:
            return self._app(_copy(message), self.contexts[message.metadata.dst_node_id])
        except FmflError:
            raise
        except Exception as error:
            logging.getLogger("flwr").exception("A ClientApp raised")
            failure = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, repr(error))
            return Message(failure, reply_to=message)


def _copy(message: Message) -> Message:
    """Give a node records of its own, as a network would. The arrays' bytes are immutable."""
    content = RecordDict()
    for name, record in message.content.items():
        own: Any = dict(record)
        content[name] = ArrayRecord(own) if isinstance(record, ArrayRecord) else type(record)(own)
    return make_message(message.metadata, content)
