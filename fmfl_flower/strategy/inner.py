"""Calling the wrapped strategy safely, under either API."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from flwr.serverapp import Grid

from fmfl_flower.federation.models import Model
from fmfl_flower.federation.replies import RawReply, check_replies

log = logging.getLogger("flwr")
Metrics = TypeVar("Metrics")


def layers(strategy: Any) -> Iterator[Any]:
    """Yield a strategy and those inside it. Flower's wrappers keep theirs in `.strategy`."""
    while strategy is not None:
        yield strategy
        strategy = getattr(strategy, "strategy", None)


def registered_names(grid: Grid) -> dict[int, str]:
    """Name each node by its registered name, or by its id if it has none of its own."""
    registered = {node.node_id: node.name for node in grid.get_nodes()}
    uses = Counter(registered.values())
    return {
        node: name if name and uses[name] == 1 else str(node) for node, name in registered.items()
    }


@contextmanager
def noise_scaled_to(strategy: Any, replies: int) -> Iterator[None]:
    """Keep differential privacy whole when screening lets fewer replies through.

    Flower's wrappers divide their noise by the number of clients that they were told to expect.
    """
    private = [layer for layer in layers(strategy) if hasattr(layer, "num_sampled_clients")]
    expected = [layer.num_sampled_clients for layer in private]
    for layer in private:
        layer.num_sampled_clients = min(replies, layer.num_sampled_clients)
    try:
        yield
    finally:
        for layer, count in zip(private, expected, strict=True):
            layer.num_sampled_clients = count


def aggregate_safely(
    aggregate: Callable[[], tuple[Mapping[str, bytes] | None, Metrics]],
    shapes: Mapping[str, tuple[int, ...]],
) -> tuple[Model | None, Metrics | None, str]:
    """Return the new model, the metrics, and a note if the aggregate had to be given up.

    Sound replies can still upset a rule that acts on their metrics, and must not stop the run.
    """
    try:
        encoded, metrics = aggregate()
    except Exception as error:
        log.exception("The wrapped strategy could not aggregate; the model stays")
        return None, None, f"the model stays: the wrapped strategy raised {error!r}"
    if not encoded:
        return None, metrics, ""
    sound, faults = check_replies({"": RawReply(arrays=encoded, examples=1)}, shapes)
    if faults:
        log.warning("The model stays, as the aggregate is unusable: %s", faults[""])
        return None, metrics, f"the model stays, as the aggregate is unusable: {faults['']}"
    return sound[""].model, metrics, ""
