"""Running the wrapped strategy's `start`, overridden or not, with the wrapper inside its loop."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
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
    """Return the arguments by name. What an override takes as `*args`, its parent names."""
    named, rest = dict(kwargs), list(args)
    for kind in (*type(strategy).__mro__, Strategy):
        if (start := vars(kind).get("start")) is None:
            continue
        _, *parameters = inspect.signature(start).parameters.values()
        fixed = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        for parameter in fixed:
            if parameter.name in named:
                continue
            if rest and parameter.kind is not parameter.KEYWORD_ONLY:
                named[parameter.name] = rest.pop(0)
            elif parameter.default is not parameter.empty:
                named[parameter.name] = parameter.default
        if fixed == parameters:
            break
    return named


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
