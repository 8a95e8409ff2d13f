"""The ClientApp of a deployment. It passes each message to the silo's trainer.

Flower starts a new process for every message, so this imports nothing that Flower has not.
"""

import time
from multiprocessing.connection import Client
from pathlib import Path

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from fmfl_flower.deploy import channel

# Long enough for Docker to bring back a trainer that died.
PATIENCE_SECONDS = 60
ATTEMPTS = 2

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    return relay(message, channel.SOCKET)


def relay(message: Message, socket: Path, *, patience: float = PATIENCE_SECONDS) -> Message:
    """Return the trainer's answer. If it dies at work, its successor is asked once more."""
    attempts, deadline = 0, time.monotonic() + patience
    while attempts < ATTEMPTS and time.monotonic() < deadline:
        try:
            with Client(str(socket)) as connection:
                channel.send(connection, message)
                answer = channel.receive(connection)
        except (FileNotFoundError, ConnectionRefusedError):
            time.sleep(0.25)
        except (EOFError, OSError):
            attempts, deadline = attempts + 1, time.monotonic() + patience
            time.sleep(0.25)  # a dying process may close this connection before its listener
        else:
            if answer.has_error():
                return Message(answer.error, reply_to=message)
            return Message(answer.content, reply_to=message)
    gone = Error(ErrorCode.CLIENT_APP_CRASHED, "the silo's trainer is not running")
    return Message(gone, reply_to=message)
