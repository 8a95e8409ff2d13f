"""Reading the state that version 1 of the mechanism saved with a run."""

import math
from typing import Any

KEPT = ("suspensions", "verdict", "excused", "away", "benefit", "missed")


def upgraded(saved: dict[str, Any]) -> dict[str, Any]:
    """Suspensions, first answers and prices carry over. Suspicion starts afresh."""
    state = {key: saved[key] for key in saved.keys() - {"witnesses", "honest_copies"}}
    return state | {"dossiers": {name: _dossier(old) for name, old in saved["dossiers"].items()}}


def _dossier(old: dict[str, Any]) -> dict[str, Any]:
    new = {key: old[key] for key in KEPT}
    new["quality"] = {key: old["quality"][key] for key in ("mean", "count")}
    # The next offer must follow from the last line in the books.
    new["doubt"] = 1 / old["capability"] if old["capability"] else math.inf
    if first := old["baseline"]:
        new["baseline"] = {"norm": first["norm"], "sketch": first["sketch"]}
    if old["stage"] == "suspended":
        new["suspension"] = {k: old[k] for k in ("last_audit", "wait", "passes", "passes_needed")}
    elif old["stage"] == "retest":
        new["verdict"] = ""
    return new
