"""Fair federations on Flower: screen silos, measure what each gives, price the model to match."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fmfl_flower.federation.validation import Validation
    from fmfl_flower.strategy.legacy import LegacyIncentiveStrategy
    from fmfl_flower.strategy.message import IncentiveStrategy
    from fmfl_flower.strategy.mod import participation_mod

__all__ = ["IncentiveStrategy", "LegacyIncentiveStrategy", "Validation", "participation_mod"]

# Loaded on first use: a deployed silo starts a new process for every message.
_HOMES = {
    "IncentiveStrategy": "strategy.message",
    "LegacyIncentiveStrategy": "strategy.legacy",
    "Validation": "federation.validation",
    "participation_mod": "strategy.mod",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
