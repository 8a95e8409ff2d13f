"""CSV and JSON Lines as people save them. Every value stays the text that it is.

The readers inside `datasets` guess types, which turns the class `NA` into nothing, `01` into 1
and a date into a timestamp.
"""

import csv
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from fmfl_flower.errors import FmflError

Record = dict[str, str]

LINE = "(line)"
"""The column that says where in its file a record stands."""
DELIMITERS = ",;\t|"
LINES_SEARCHED_FOR_HEADER = 50
LONGEST_CELL = 16 << 20


def plain(name: str) -> str:
    """A column's name without the case and spacing in which it was typed."""
    return "_".join(name.casefold().replace("-", " ").split())


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise FmflError(f"{path} is not UTF-8 text. Save it again with that encoding.") from None


def read_csv(path: Path, known: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_CELL)
    with _opened(path) as file:
        skipped, delimiter = _find_header(
            path, list(islice(file, LINES_SEARCHED_FOR_HEADER)), known
        )
        file.seek(0)
        reader = csv.reader(
            islice(file, skipped, None), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        line, found = skipped + 1, False
        try:
            header = [cell.strip() for cell in next(reader)]
            names = _distinct([name for name in header if name], f"{path}, line {line}")
            columns = {name: header.index(name) for name in names}
            width = max(columns.values()) + 1
            line = skipped + reader.line_num + 1
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells[width:]):
                    raise FmflError(
                        f"{path}, line {line} has more cells than the header. "
                        f"Put quotes around text that holds {delimiter!r}."
                    )
                if any(cells) and cells != header:
                    cells += [""] * width
                    yield {LINE: f"line {line}"} | {name: cells[at] for name, at in columns.items()}
                    found = True
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise FmflError(f"{path}, line {line}: {error}. Check its quotes.") from None
    if not found:
        raise FmflError(f"{path} has a header but no rows.")


def _find_header(path: Path, lines: list[str], known: Collection[str]) -> tuple[int, str]:
    """The first line, split by the best delimiter, that names a known column and is no title."""
    candidates = []
    for number, line in enumerate(lines):
        for delimiter in DELIMITERS:
            cells = [plain(cell.strip().strip('"')) for cell in line.split(delimiter)]
            if any(cell in known for cell in cells):
                candidates.append((sum(map(bool, cells)) < 2, number, delimiter))
    if not candidates:
        first = next((line.strip()[:80] for line in lines if line.strip()), "")
        raise FmflError(
            f"{path} has no header row with a known column; it begins {first!r}. Name the columns "
            "text and label, or set data.input_column and data.target_column."
        )
    _, number, delimiter = min(candidates, key=lambda candidate: candidate[:2])
    return number, delimiter


def _distinct(names: list[str], where: str) -> list[str]:
    seen: set[str] = set()
    for name in names:
        if plain(name) in seen:
            raise FmflError(f"{where} has two columns called {name!r}. Rename one.")
        seen.add(plain(name))
    return names


def read_json(path: Path, known: Collection[str]) -> Iterator[Record]:
    """One object a line, or one list of objects. The columns are those of the first object."""
    names: list[str] = []
    for place, value in _json_values(path):
        if not isinstance(value, dict):
            raise FmflError(f'{path}, {place} is no object like {{"text": ..., "label": ...}}.')
        names = names or _distinct(list(value), f"{path}, {place}")
        cells = {plain(name): cell for name, cell in value.items()}
        yield {LINE: place} | {name: as_text(cells.get(plain(name))) for name in names}
    if not names:
        raise FmflError(f"{path} has no rows.")


def _json_values(path: Path) -> Iterator[tuple[str, Any]]:
    number = 0
    with _opened(path) as file:
        try:
            is_list = file.read(4096).lstrip().startswith("[")
            file.seek(0)
            if is_list:
                yield from ((f"row {at}", row) for at, row in enumerate(json.load(file), 1))
            for number, line in enumerate(file):
                if line.strip():
                    yield f"line {number + 1}", json.loads(line.strip())
        except json.JSONDecodeError as error:
            raise FmflError(
                f"{path}, line {number + error.lineno} is not one whole JSON object: {error.msg}."
            ) from None


def as_text(value: Any) -> str:
    if isinstance(value, float) and (value.is_integer() or value != value):
        # A column of whole numbers becomes 1.0, 2.0, NaN in pandas once a cell is empty.
        value = int(value) if value.is_integer() else None
    if isinstance(value, list | dict | bool):
        return json.dumps(value)
    return "" if value is None else str(value).strip()
