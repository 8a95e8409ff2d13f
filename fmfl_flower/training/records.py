"""CSV, JSON and spreadsheets as people save them. Every value stays the text that it is.

The readers of pandas and Arrow guess types, which turns the class `NA` into nothing, `01` into 1
and a date into a timestamp.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from fmfl_flower.errors import FmflError, gist

Record = dict[str, str]

LINE = "(line)"
"""The column that says where in its file a record stands."""
UNNAMED = "(column "
"""How the name begins that a column without one gets."""
DELIMITERS = ",;\t|"
LINES_SEARCHED_FOR_HEADER = 50
LONGEST_LINE = 16_000_000
MOST_FIELDS = 2_000
QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class NoHeaderError(FmflError):
    pass


def plain(name: str) -> str:
    """A column's name without the case and spacing in which it was typed."""
    return "_".join(re.sub("[\u200b\ufeff]", "", name).casefold().replace("-", " ").split())


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float) and (value.is_integer() or value != value):
        # A column of whole numbers becomes 1.0, 2.0, NaN in pandas once a cell is empty.
        value = int(value) if value.is_integer() else None
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _open_zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not re.search("^__MACOSX|/$", name)]
        if len(members) != 1:
            raise FmflError(f"{path} holds {len(members)} files. Unpack it, and name the folder.")
        return archive.open(members[0])


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path, compression="zstd"),
    ".zip": _open_zip,
}
_DAMAGED = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@contextmanager
def _opened(path: Path) -> Iterator[IO[str]]:
    open_bytes = DECOMPRESSORS.get(path.suffix.lower(), lambda path: path.open("rb"))
    try:
        with open_bytes(path) as start:
            encoding = json.detect_encoding(start.read(4))  # UTF-8, -16 or -32
        with io.TextIOWrapper(open_bytes(path), encoding) as file:
            yield file
    except UnicodeError:
        raise FmflError(f"{path} is not UTF-8 text. Save it again with that encoding.") from None
    except _DAMAGED as error:
        raise FmflError(f"Cannot read {path}: {gist(error)}.") from None


def _lines(path: Path) -> Iterator[str]:
    with _opened(path) as file:
        for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE + 1), ""), 1):
            if len(line) > LONGEST_LINE:
                raise FmflError(
                    f"{path}, line {number} has over {LONGEST_LINE:,} characters, the most that "
                    "one row may have. Shorten or remove it."
                )
            yield line


def read_csv(
    path: Path, known: Collection[str], notes: list[str]
) -> tuple[Iterator[Record], str | None]:
    """Return the records, and their delimiter if quotes may join several lines into one."""
    start = [line.rstrip("\n") for line in islice(_lines(path), LINES_SEARCHED_FOR_HEADER)]
    grids = {mark: [line.split(mark) for line in start] for mark in DELIMITERS}
    skipped, delimiter = _find_header(str(path), grids, known, notes)

    def body() -> Iterator[str]:
        return islice(_lines(path), skipped, None)

    # Most programs write tab-separated text without quoting, so a quote in it is only a quote.
    tabs = start[skipped].count("\t")
    if delimiter == "\t" and all(line.count("\t") == tabs for line in body() if line.strip()):
        cells = ([_unquoted(cell) for cell in line.rstrip("\n").split("\t")] for line in body())
        return _records(str(path), enumerate(cells, skipped + 1), "line", notes), None
    padded = f"{delimiter} " in start[skipped]
    rows = _parse(path, body(), first=skipped + 1, delimiter=delimiter, skipinitialspace=padded)
    return _records(str(path), rows, "line", notes, delimiter=delimiter), delimiter


def _unquoted(cell: str) -> str:
    quoted = QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted else cell


def _parse(
    path: Path, lines: Iterable[str], *, first: int, **dialect: Any
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(LONGEST_LINE)
    reader, line = csv.reader(lines, strict=True, **dialect), first
    try:
        for row in reader:
            yield line, row
            line = first + reader.line_num
    except csv.Error as error:
        raise FmflError(f"{path}, line {line}: {error}. Check its quotes.") from None


def read_sheet(
    name: str, cells: Iterable[Sequence[Any]], known: Collection[str], notes: list[str]
) -> Iterator[Record]:
    rows = ([as_text(cell).replace("\r\n", "\n") for cell in row] for row in cells)
    start = list(islice(rows, LINES_SEARCHED_FOR_HEADER))
    skipped, _ = _find_header(name, {"": start}, known, notes)
    return _records(name, enumerate(chain(start[skipped:], rows), skipped + 1), "row", notes)


def _find_header(
    name: str, grids: dict[str, list[list[str]]], known: Collection[str], notes: list[str]
) -> tuple[int, str]:
    """The first row, under the best delimiter, that names a known column and is no title."""
    candidates = []
    for delimiter, rows in grids.items():
        widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
        for number, (row, width) in enumerate(zip(rows, widths, strict=True)):
            names = sum(plain(cell.strip().strip('"')) in known for cell in row)
            rows_above = widths[:number].count(width) if width > 1 else 0
            # A label such as `topic` among rows that lack a header is no header.
            if names > 1 or (names and rows_above < 3):
                stands_out = names > 1 and (not number or widths[number - 1] != width)
                candidates.append((width < 2, not stands_out, number, delimiter))
    if not candidates:
        delimiter, rows = next(iter(grids.items()))
        lines = ((delimiter or ",").join(row).strip(", ") for row in rows)
        raise NoHeaderError(
            f"{name} has no header row with a known column; it begins "
            f"{next(filter(None, lines), '')[:80]!r}. Name the columns text and label, or set "
            "data.input_column and data.target_column."
        )
    *_, number, delimiter = min(candidates, key=lambda candidate: candidate[:3])
    if titles := sum(any(cell.strip() for cell in row) for row in grids[delimiter][:number]):
        notes.append(f"{titles} above the header")
    return number, delimiter


def _records(
    name: str,
    rows: Iterator[tuple[int, list[str]]],
    unit: str,
    notes: list[str],
    *,
    delimiter: str = "",
) -> Iterator[Record]:
    """Turn numbered rows, of which the first is the header, into records."""
    number, typed = next(rows)
    header = [cell.strip() for cell in typed]
    while len(header) > 1 and not header[-1] and delimiter:
        header.pop()
    columns = [cell or f"{UNNAMED}{at})" for at, cell in enumerate(header, 1)]
    _require_distinct(columns, f"{name}, {unit} {number}")
    keys, width, repeats = [LINE, *columns], len(columns), 0
    for number, row in rows:
        if len(row) > width and "".join(row[width:]).strip():
            raise FmflError(
                f"{name}, {unit} {number} has more cells than the header. "
                f"Put quotes around text that holds {delimiter!r}."
            )
        if not "".join(row).strip():
            continue
        if [cell.strip(" \ufeff") for cell in row[:width]] == header:
            repeats += 1
            continue
        cells = [f"{unit} {number}", *row[:width], *[""] * (width - len(row))]
        yield dict(zip(keys, cells, strict=True))
    if repeats:
        notes.append(f"{repeats:,} repeating the header")


def _require_distinct(names: Iterable[str], where: str) -> None:
    seen: set[str] = set()
    for name in names:
        if plain(name) in seen:
            raise FmflError(f"{where} has two columns called {name!r}. Rename one.")
        seen.add(plain(name))


def read_json(path: Path) -> Iterator[Record]:
    """One object a line, or one list of objects. A field of any object is a column."""
    columns: dict[str, str] = {}

    @cache
    def column(field: str) -> str:
        return columns.setdefault(plain(field), field)

    for place, value in _json_values(path):
        if not isinstance(value, dict):
            raise FmflError(f'{path}, {place} is no object like {{"text": ..., "label": ...}}.')
        record = {column(field): as_text(cell) for field, cell in value.items()}
        if len(record) < len(value):
            _require_distinct(value, f"{path}, {place}")
        if len(columns) > MOST_FIELDS:
            raise FmflError(
                f"{path} has over {MOST_FIELDS:,} different fields. Write one object for each "
                'row, like {"text": ..., "label": ...}.'
            )
        yield record | {LINE: place}


def _json_values(path: Path) -> Iterator[tuple[str, Any]]:
    number = 1
    try:
        with _opened(path) as file:
            start = file.read(4096)
            if start.lstrip().startswith("["):
                rows = json.loads(start + file.read())
                yield from ((f"row {at}", row) for at, row in enumerate(rows, 1))
                return
        for number, line in enumerate(_lines(path), 1):
            if text := line.strip().lstrip("\ufeff"):
                yield f"line {number}", json.loads(text)
    except json.JSONDecodeError as error:
        raise FmflError(
            f"{path}, line {number + error.lineno - 1} is not one whole JSON object: {error.msg}."
        ) from None
    except RecursionError:
        raise FmflError(f"{path}, line {number} is nested too deeply.") from None
