"""The socket between a silo's SuperNode and its trainer: one Flower message each way.

Messages travel as Flower's protobuf. Nothing is unpickled, for the SuperNode runs the operator's
code and the trainer holds the silo's data.
"""

from multiprocessing.connection import Connection
from pathlib import Path

from flwr.app import Message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as EncodedMessage

SOCKET = Path("/socket/trainer")
LARGEST_MESSAGE = 2**30


def send(connection: Connection, message: Message) -> None:
    connection.send_bytes(message_to_proto(message).SerializeToString())


def receive(connection: Connection) -> Message:
    return message_from_proto(EncodedMessage.FromString(connection.recv_bytes(LARGEST_MESSAGE)))
