"""What a resumed run takes over from its folder, and what must not have changed since."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.reading import read_accounts
from fmfl_flower.ledger.store import holds_run
from fmfl_flower.settings import Settings

SPLIT = "split.json"
# A commit or a digest. A branch or a tag may have moved since the run began.
PINNED = re.compile(r"[0-9a-f]{40}|sha256:.*")


def stored_split(folder: Path) -> str | None:
    """Return the rows that the run set apart for the server, if it has got that far."""
    file = folder / SPLIT
    return file.read_text(encoding="utf-8") if file.exists() else None


def as_recorded(settings: Settings, folder: Path) -> Settings:
    """Hold a resumed run to its model's revision, and to the recipe that it began with."""
    if not (recorded := _recorded(folder)):
        return settings
    revision = settings.model.revision
    if not PINNED.fullmatch(revision or ""):
        revision = recorded["model"].get("revision") or revision
    changes: dict[str, Any] = {"model": settings.model.model_copy(update={"revision": revision})}
    if "recipe" not in settings.model_fields_set or "recipe" not in recorded:
        # Before there was a choice, every run followed the papers' recipe.
        changes["recipe"] = recorded.get("recipe", "paper")
    return settings.model_copy(update=changes)


def require_same_inputs(digests: Mapping[str, str], folder: Path) -> None:
    """On other rows, or on the same in another order, a run could train on its own test rows."""
    before = _recorded(folder).get("inputs")
    if before is None:
        return
    changed = sorted(part for part in {*before, *digests} if before.get(part) != digests.get(part))
    if changed:
        raise FmflError(
            f"Cannot resume, because this has changed since the run began: {', '.join(changed)}. "
            "The order of the rows counts too. Put it back as it was, or start a new run with "
            "start_from set to a finished one."
        )


def _recorded(folder: Path) -> dict[str, Any]:
    return read_accounts(folder).opening.settings if holds_run(folder) else {}
