"""A silo's SuperNode: Flower's own, made to look for its next message promptly.

Flower looks once as its reply leaves, when no next round can be ready, and then sleeps for 3 s.
That wait has no setting, so the function that looks is replaced by one that waits by itself.
"""

import time
from collections.abc import Callable
from typing import Any

from flwr.supernode import start_client_internal as flowers_loop
from flwr.supernode.cli import flower_supernode

from fmfl_flower.deploy.polling import pause

# Every silo asks the one SuperLink, so they slow down soon: to Flower's pace after 9 s.
PAUSE_SHARE = 1 / 3


def promptly(pull: Callable[..., int | None]) -> Callable[..., int]:
    def pull_when_there(**options: Any) -> int:
        start = time.monotonic()
        while (run_id := pull(**options)) is None:
            pause(since=start, share=PAUSE_SHARE)
        return run_id

    return pull_when_there


if __name__ == "__main__":
    flowers_loop._pull_and_store_message = promptly(flowers_loop._pull_and_store_message)
    flower_supernode()
