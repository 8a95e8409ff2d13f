"""The projects that cannot be wrapped. Each is refused with its cause, and is not left to idle."""

import traceback
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from flwr.server.workflow import SecAggPlusWorkflow

from fmfl_flower.errors import FmflError
from fmfl_flower.federation.models import Layout, Model
from fmfl_flower.federation.replies import Malformed
from fmfl_flower.strategy.arrays import to_model
from fmfl_flower.strategy.inner import layers

MEASURES = "fmfl-flower measures each update as the change in a fixed set of floating-point arrays"


def require_no_secure_aggregation() -> None:
    """Flower tells a strategy nothing of its workflow, so this looks at who is calling."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    if any(isinstance(caller, SecAggPlusWorkflow) for caller in callers):
        raise FmflError(
            "Secure aggregation cannot be used with fmfl-flower. It hides each client's update "
            "from the server, and screening and pricing have to see them. Leave out one of the two."
        )


def require_no_trees(strategy: Any) -> None:
    for layer in layers(strategy):
        if any(kind.__name__.startswith("FedXgb") for kind in type(layer).__mro__):
            raise FmflError(f"{type(layer).__name__} grows trees, and {MEASURES}.")


def readable_model(encoded: Mapping[str, bytes]) -> Model:
    try:
        return to_model(encoded)
    except Malformed as error:
        raise FmflError(
            f"The model is in a serialisation of the project's own, and {MEASURES}. Send it as "
            "NumPy arrays, by ArrayRecord(...) or ndarrays_to_parameters(...)."
        ) from error


def require_weights(model: Model) -> None:
    for key, array in model.items():
        if array.dtype.kind not in "biuf":
            raise FmflError(f"The model's array {key!r} holds {array.dtype}, and {MEASURES}.")
    if not any(array.dtype.kind == "f" and array.size for array in model.values()):
        raise FmflError(
            f"The starting model holds no floating-point arrays, and {MEASURES}. Trees, such as "
            "XGBoost's and CatBoost's, and models packed as bytes by a serialisation of their own "
            "cannot be wrapped. Any other model needs its starting weights."
        )


def require_one_message_each(names: Iterable[str]) -> None:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise FmflError(
                f"The strategy asks {name!r} to train {count} times in one round. fmfl-flower "
                "books one update a round for each silo."
            )


def require_part_of_model(arrays: Model, layout: Layout) -> None:
    """Check what the strategy sends to a node. It may add arrays, and may leave some out."""
    shared = [key for key in arrays if key in layout.shapes]
    if not shared:
        raise FmflError(f"The strategy sends a node none of the model's arrays, and {MEASURES}.")
    for key in shared:
        if arrays[key].shape != layout.shapes[key]:
            raise FmflError(
                f"The strategy sends the array {key!r} with the shape {arrays[key].shape}, where "
                f"the starting model has {layout.shapes[key]}, and {MEASURES}. Models that differ "
                "in size from node to node, or from round to round, cannot be wrapped."
            )


def unreadable_replies(fault: str) -> FmflError:
    return FmflError(
        f"No client's reply fits the model: {fault}. {MEASURES}, so clients must send back NumPy "
        "arrays with the names and shapes of those that they got, and an example count. A "
        "serialisation of their own, or secure aggregation, cannot be wrapped."
    )
