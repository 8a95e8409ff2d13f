"""All that this package takes from outside Flower's public API."""

from flwr.app.constants import DEFAULT_TTL
from flwr.app.message.message import make_message
from flwr.compat.common.recorddict_compat import fitres_to_recorddict
from flwr.supercore.differential_privacy import KEY_CLIPPING_NORM

# The records in which the legacy API carries a call.
LEGACY_CONFIG = "fitins.config"
LEGACY_METRICS = ("fitres.metrics", "evaluateres.metrics")

__all__ = [
    "DEFAULT_TTL",
    "KEY_CLIPPING_NORM",
    "LEGACY_CONFIG",
    "LEGACY_METRICS",
    "fitres_to_recorddict",
    "make_message",
]
