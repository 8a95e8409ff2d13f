"""How often to ask the SuperLink. Flower's own 3 s would be most of a warm round."""

import time

SHORTEST_PAUSE, LONGEST_PAUSE = 0.2, 3.0


def pause(*, since: float, share: float) -> None:
    """Sleep for a `share` of the wait so far: a long round gains nothing from frequent asking."""
    waited = time.monotonic() - since
    time.sleep(min(max(SHORTEST_PAUSE, share * waited), LONGEST_PAUSE))
