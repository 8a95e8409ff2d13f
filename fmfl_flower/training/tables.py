"""One file or sheet as an Arrow table, which is mapped from disk if it is large."""

import json
import mmap
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa

from fmfl_flower.errors import FmflError, gist
from fmfl_flower.training.inventory import Unused
from fmfl_flower.training.records import (
    DECOMPRESSORS,
    LINE,
    UNNAMED,
    NoHeaderError,
    Record,
    plain,
    read_csv,
    read_json,
    read_sheet,
)

DELIMITED = (".csv", ".tsv")
JSON = (".jsonl", ".ndjson", ".json")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (
    *(text + packed for text in (*DELIMITED, *JSON) for packed in ("", *DECOMPRESSORS)),
    *WORKBOOKS,
    ".parquet",
)
FORMATS = "CSV, JSON Lines, Excel or Parquet"
ROWS_A_BATCH = 2048
CHARACTERS_A_BATCH = 1 << 24
BYTES_IN_MEMORY = 1 << 20


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    data: pa.Table
    folder: Path | None
    """What the image paths in it are relative to. None on the hub, whose text is never a path."""
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The names behind the numbers in a column, where the source declares them."""
    skipped: Sequence[str] = ()
    """Its lines that are no rows, in words such as "2 above the header"."""
    delimiter: str | None = None
    """What parts its cells, if a quote may have joined several of its lines."""
    sheet: str = ""

    def __len__(self) -> int:
        return self.data.num_rows

    @property
    def columns(self) -> list[str]:
        return [column for column in self.data.column_names if column != LINE]

    def cells(self, column: str, rows: Sequence[int]) -> list[Any]:
        cells = self.data.column(column)
        if len(rows) and list(rows) == list(range(rows[0], rows[0] + len(rows))):
            return cells.slice(rows[0], len(rows)).to_pylist()
        # Arrow's `take` would first copy the whole column into memory.
        return [cells[row].as_py() for row in rows]

    def first(self, column: str) -> Any:
        """The column's first cell that is not empty."""
        cells = self.data.column(column)
        starts = range(0, len(self), 64)
        values = (cell for start in starts for cell in cells.slice(start, 64).to_pylist())
        return next((cell for cell in values if cell not in (None, "")), None)

    def places(self, rows: Sequence[int]) -> list[str]:
        if LINE in self.data.column_names:
            return [f"{self.name}, {line}" for line in self.cells(LINE, rows)]
        return [f"{self.name}, row {row + 1}" for row in rows]


def suffix_of(path: Path) -> str:
    """Such as `.csv`, or `.csv.gz`."""
    count = 2 if path.suffix.lower() in DECOMPRESSORS else 1
    return "".join(path.suffixes[-count:]).lower()


def stem_of(path: Path) -> str:
    """A table's name without its suffix."""
    suffix = suffix_of(path)
    return path.name[: -len(suffix)] if suffix in TABLE_SUFFIXES else path.stem


def open_file(path: Path, known: Collection[str], unused: list[Unused]) -> list[Table]:
    """Return its table, or a workbook's sheets. `known` are names that mark a header row."""
    suffix = suffix_of(path)
    if suffix not in TABLE_SUFFIXES:
        fix = "Unpack it" if suffix.endswith((*DECOMPRESSORS, "tar", "tgz")) else "Save it as one"
        raise FmflError(f"{path} is not a {FORMATS} file. {fix}.")
    if suffix in WORKBOOKS:
        return _open_workbook(path, known, unused)
    if suffix == ".parquet":
        return [_open_parquet(path)]
    skipped: list[str] = []
    is_json = suffix.startswith(JSON)
    records, delimiter = (read_json(path), None) if is_json else read_csv(path, known, skipped)
    data = _from_records(str(path), records)
    return [Table(str(path), data, path.parent, skipped=skipped, delimiter=delimiter)]


def _open_parquet(path: Path) -> Table:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            schema = file.schema_arrow
            data = _spilled(file.iter_batches(ROWS_A_BATCH // 8))
    except (pa.ArrowException, OSError) as error:
        raise FmflError(f"Cannot read {path}: {gist(error)}.") from None
    # This is where `datasets` stores the names of classes.
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return Table(str(path), data, path.parent, class_names(stored.get("info", {}).get("features")))


def class_names(features: Mapping[str, Any] | None) -> dict[str, list[str]]:
    return {
        column: feature["names"]
        for column, feature in (features or {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _open_workbook(path: Path, known: Collection[str], unused: list[Unused]) -> list[Table]:
    """Return the visible sheets that have the same known columns as the longest."""
    import python_calamine as calamine

    tables: list[Table] = []
    faults: list[FmflError] = []
    try:
        with calamine.load_workbook(path) as book:
            for sheet in book.sheets_metadata:
                name = f"{path} (sheet {sheet.name})"
                if sheet.visible != calamine.SheetVisibleEnum.Visible:
                    unused.append(Unused(name, "hidden"))
                    continue
                cells = book.get_sheet_by_name(sheet.name, load_merged_cells=False)
                if not (rows := cells.to_python(skip_empty_area=False)):
                    continue
                skipped: list[str] = []
                try:
                    data = _from_records(name, read_sheet(name, rows, known, skipped))
                    tables.append(Table(name, data, path.parent, skipped=skipped, sheet=sheet.name))
                except NoHeaderError as fault:
                    faults.append(fault)
                    unused.append(Unused(name, "no header row with a known column"))
    except calamine.CalamineError as error:
        raise FmflError(f"Cannot read {path}: {gist(error)}.") from None
    if not any(tables):
        raise faults[0] if faults and not tables else FmflError(f"{path} has no rows.")

    def layout(table: Table) -> set[str]:
        return {plain(column) for column in table.columns} & set(known)

    wanted = layout(max(tables, key=len))
    unused += [
        Unused(table.name, "without the columns of the workbook's longest sheet")
        for table in tables
        if not layout(table) >= wanted
    ]
    return [table for table in tables if layout(table) >= wanted]


def _from_records(name: str, records: Iterable[Record]) -> pa.Table:
    try:
        data = _spilled(map(_as_batch, _batches(records)))
    except UnicodeEncodeError as error:
        broken = ascii(error.object[max(0, error.start - 30) : error.end])
        raise FmflError(f"{name} holds half of a character, after {broken}. Remove it.") from None
    unnamed = (column for column in data.column_names if column.startswith(UNNAMED))
    return data.drop_columns([c for c in unnamed if data.column(c).unique().to_pylist() == [""]])


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, characters = [], 0
    for record in records:
        batch.append(record)
        characters += sum(map(len, record.values()))
        if len(batch) == ROWS_A_BATCH or characters > CHARACTERS_A_BATCH:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _as_batch(records: list[Record]) -> pa.RecordBatch:
    names = dict.fromkeys(name for record in records for name in record)
    return pa.RecordBatch.from_pylist(records, pa.schema((name, pa.string()) for name in names))


def _spilled(batches: Iterable[pa.RecordBatch]) -> pa.Table:
    """Join batches, whose columns may differ. The file has no name, so no data is left behind."""
    with tempfile.SpooledTemporaryFile(max_size=BYTES_IN_MEMORY) as file:
        ends = [0]
        for batch in batches:
            with pa.ipc.new_stream(file, batch.schema) as writer:
                writer.write_batch(batch)
            ends.append(file.tell())
        file.seek(0)
        large = ends[-1] > BYTES_IN_MEMORY
        stored = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if large else file.read()
    buffer = pa.py_buffer(stored)
    parts = [pa.ipc.open_stream(buffer[start:end]).read_all() for start, end in pairwise(ends)]
    return pa.concat_tables(parts, promote_options="default") if parts else pa.table({})
