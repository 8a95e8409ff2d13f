"""What the wrapped strategy is, and what it must be told when screening thins its sample."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from flwr.server.strategy import Bulyan as LegacyBulyan
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Bulyan

from fmfl_flower.federation.replies import Needs


class Forwarding:
    """Lets a project reach its strategy's own methods and attributes through the wrapper."""

    strategy: Any

    def __getattr__(self, name: str) -> Any:
        if name == "strategy" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.strategy, name)


def layers(strategy: Any) -> Iterator[Any]:
    """Yield a strategy and those inside it. Flower's wrappers keep theirs in `.strategy`."""
    seen = set()
    while hasattr(strategy, "configure_evaluate") and id(strategy) not in seen:
        seen.add(id(strategy))
        yield strategy
        strategy = getattr(strategy, "strategy", None)


def setting(strategy: Any, name: str) -> Any:
    """Return the outermost layer's attribute of that name, or None."""
    return next((getattr(layer, name) for layer in layers(strategy) if hasattr(layer, name)), None)


def needs_of(strategy: Any, hook: str) -> Needs:
    """Return what Flower's own rule needs of replies. A project's rule gets them as they come."""
    modules = (getattr(getattr(layer, hook, None), "__module__", "") for layer in layers(strategy))
    if not all(module.startswith("flwr.") for module in modules):
        return Needs.NOTHING
    needs = Needs.COUNT | Needs.SAME_ARRAYS
    return needs | Needs.SAME_METRICS if hasattr(strategy, "configure_train") else needs


def registered_names(grid: Grid) -> dict[int, str]:
    """Name each node by its registered name, or by its id if it has none of its own."""
    registered = {node.node_id: node.name for node in grid.get_nodes()}
    uses = Counter(registered.values())
    return {
        node: name if name and uses[name] == 1 else str(node) for node, name in registered.items()
    }


@contextmanager
def attributes_set(target: Any, values: Mapping[str, Any]) -> Iterator[None]:
    """Give an object these attributes, and afterwards the ones that it had."""
    own = {name: value for name, value in vars(target).items() if name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        for name in values:
            vars(target).pop(name, None)
        vars(target).update(own)


@contextmanager
def expecting(strategy: Any, *, replies: int, kept_out: int) -> Iterator[None]:
    """Fit Flower's rules to the replies that get through.

    Its privacy wrappers divide their noise by the number of clients that they expect. Bulyan needs
    4f + 3 replies, and a silo that was kept out is one of the f that it no longer has to allow for.
    """
    with ExitStack() as changes:
        for layer in layers(strategy):
            own, fitted = vars(layer), {}
            if "num_sampled_clients" in own:
                fitted["num_sampled_clients"] = max(1, min(replies, own["num_sampled_clients"]))
            if isinstance(layer, Bulyan | LegacyBulyan):
                key = (
                    "num_malicious_nodes" if isinstance(layer, Bulyan) else "num_malicious_clients"
                )
                fitted[key] = min(own[key], max(own[key] - kept_out, (replies - 3) // 4, 0))
            changes.enter_context(attributes_set(layer, fitted))
        yield
