"""What a resumed run takes over from its folder."""

from pathlib import Path

SPLIT = "split.json"


def stored_split(folder: Path) -> str | None:
    """Return the rows that the run set apart for the server, if it has got that far."""
    file = folder / SPLIT
    return file.read_text(encoding="utf-8") if file.exists() else None
