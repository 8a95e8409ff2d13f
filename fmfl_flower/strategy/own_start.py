"""Running the wrapped strategy's `start`, overridden or not, with the wrapper inside its loop."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from flwr.serverapp.strategy import Strategy

from fmfl_flower.strategy.inner import attributes_set

HOOKS = (
    "summary",
    "configure_train",
    "aggregate_train",
    "configure_evaluate",
    "aggregate_evaluate",
)


def start_of(strategy: Any) -> Callable[..., Any]:
    return getattr(strategy, "start", None) or partial(Strategy.start, strategy)


def start_arguments(
    strategy: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments by name. An override that takes `*args` has its parent's names."""
    named: dict[str, Any] = {}
    for kind in reversed((*type(strategy).__mro__, Strategy)):
        if start := vars(kind).get("start"):
            with suppress(TypeError):
                bound = inspect.signature(start).bind_partial(strategy, *args, **kwargs)
                bound.apply_defaults()
                named |= bound.arguments
    return {**named, **kwargs}


@contextmanager
def hooks_routed(strategy: Any, wrapper: Any) -> Iterator[None]:
    """Send the calls that `strategy` makes to its own hooks to `wrapper`, which calls them back."""
    routes = ExitStack()

    def install() -> None:
        routes.enter_context(attributes_set(strategy, {n: partial(call, n) for n in HOOKS}))

    def call(hook: str, /, *args: Any, **kwargs: Any) -> Any:
        routes.close()
        try:
            return getattr(wrapper, hook)(*args, **kwargs)
        finally:
            install()

    with routes:
        install()
        yield
