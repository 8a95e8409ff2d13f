"""The wrapped strategy's own state, such as FedAdam's moments, for a resumed run."""

from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash
from flwr.app import ArrayRecord
from flwr.common import Parameters
from flwr.server.strategy import FedAvgM

from fmfl_flower.federation.models import Model
from fmfl_flower.federation.replies import Malformed
from fmfl_flower.strategy.arrays import (
    encoded_arrays,
    encoded_tensors,
    to_model,
    to_parameters,
    to_record,
)
from fmfl_flower.strategy.inner import layers
from fmfl_flower.strategy.packing import Unpackable, pack, unpack

Saved = dict[str, dict[str, bytes | None]]
"""By holder and name, each packed value that has changed, or None if it could not be packed."""


class StrategyState:
    """The attributes of each layer of a strategy, and the entries of its train config.

    Only what has changed since the run began is saved, so a setting that the user alters before a
    resume holds. An attribute with `state_dict` and `load_state_dict` is saved through those.
    """

    def __init__(self, strategy: Any, config: MutableMapping[str, Any] | None) -> None:
        self._layers = list(layers(strategy))
        self._holders = {f"{type(x).__name__} {n}": vars(x) for n, x in enumerate(self._layers)}
        self._holders |= {} if config is None else {"config": config}
        self._first = {
            holder: {name: _mark(value, _packed(value)) for name, value in values.items()}
            for holder, values in self._holders.items()
        }

    def changes(self) -> Saved:
        saved: Saved = {holder: {} for holder in self._holders}
        for holder, values in self._holders.items():
            for name, value in values.items():
                packed = _packed(value)
                if _mark(value, packed) != self._first[holder].get(name):
                    saved[holder][name] = packed
        return saved

    def restore(self, saved: Saved, *, model: Model, initial: Model) -> list[str]:
        """Put the state back, and return the names of what had changed and could not be saved.

        `initial` is the model that the strategy was made with, and `model` the run's latest.
        """
        # A strategy that steps from its own copy of the model must not go back to the start.
        for layer, holder in zip(self._layers, self._holders, strict=False):
            if holder not in saved:
                _bring_up_to_date(layer, model=model, initial=initial)
        lost = []
        for holder in self._holders.keys() & saved.keys():
            for name, packed in saved[holder].items():
                if packed is None:
                    lost.append(name)
                else:
                    _put(self._holders[holder], name, unpack(packed))
        return sorted(lost)


def _has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _packed(value: Any) -> bytes | None:
    if _has_state_dict(value):
        value = value.state_dict()
    with suppress(Unpackable):
        return pack(dict(value) if isinstance(value, dict) else value, limited=True)
    return None


def _mark(value: Any, packed: bytes | None) -> object:
    """Return something that differs once the value has changed, as far as that can be seen."""
    if packed is not None:
        return xxhash.xxh128_digest(packed)
    return id(value), len(value) if isinstance(value, list | set | Mapping) else None


def _put(values: MutableMapping[str, Any], name: str, saved: Any) -> None:
    present = values.get(name)
    if _has_state_dict(present) and isinstance(saved, dict):
        present.load_state_dict(saved)  # type: ignore[union-attr]
    elif isinstance(present, dict) and isinstance(saved, dict):
        present.clear()  # a defaultdict stays one
        present.update(saved)
    else:
        values[name] = saved


def _bring_up_to_date(layer: Any, *, model: Model, initial: Model) -> None:
    """Put the latest model in the place of each copy of the initial one."""
    for name, value in vars(layer).items():
        with suppress(Malformed):
            if (arrays := _arrays_in(value)) and _are_equal(arrays, list(initial.values())):
                vars(layer)[name] = _in_the_form_of(value, model)
    if isinstance(layer, FedAvgM) and layer.momentum_vector is None:
        # After round 1 it raises if it has none.
        layer.momentum_vector = [np.zeros_like(array) for array in model.values()]


def _arrays_in(value: Any) -> list[Any]:
    match value:
        case ArrayRecord():
            return list(to_model(encoded_arrays(value)).values())
        case Parameters():
            return list(to_model(encoded_tensors(value)).values())
        case dict():
            return list(value.values())
    return value if isinstance(value, list) else []


def _are_equal(arrays: list[Any], others: list[Any]) -> bool:
    return len(arrays) == len(others) and all(
        isinstance(array, np.ndarray) and np.array_equal(array, other)
        for array, other in zip(arrays, others, strict=True)
    )


def _in_the_form_of(value: Any, model: Model) -> Any:
    if isinstance(value, ArrayRecord | Parameters):
        return to_record(model) if isinstance(value, ArrayRecord) else to_parameters(model)
    copies = [array.copy() for array in model.values()]
    return dict(zip(value, copies, strict=False)) if isinstance(value, dict) else copies
